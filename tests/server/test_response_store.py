import random

from openllm.server.images import SentImage
from openllm.server.response_store import ResponseStore


def kept(store, caller, names):
    return "".join(name for name in names if store.get(caller, name) is not None)


def test_the_least_recently_used_go_first():
    store = ResponseStore(max_bytes=30)
    for name in "abc":
        assert store.put("ann", name, b"x" * 10)
    store.get("ann", "a")
    store.put("ann", "d", b"x" * 10)
    assert kept(store, "ann", "abcd") == "acd"


def test_one_caller_cannot_push_out_anothers():
    for store in (ResponseStore(max_bytes=30), ResponseStore(max_count=3)):
        store.put("ann", "a", b"x" * 10)
        for name in "bcdef":
            store.put("bob", name, b"x" * 10)
        assert (kept(store, "ann", "abcdef"), kept(store, "bob", "abcdef")) == ("a", "ef")


def test_what_is_too_large_is_not_kept_and_costs_nothing():
    store = ResponseStore(max_bytes=30)
    store.put("ann", "a", b"x")
    assert not store.put("ann", "b", b"x" * 31)
    assert kept(store, "ann", "ab") == "a"


def test_turns_share_their_images_and_images_push_out_no_text():
    store, photo = ResponseStore(max_image_bytes=25), SentImage("x" * 20)
    store.put("ann", "a", b"text")
    assert all(store.put("ann", name, b"text", [photo]) for name in "bcd")
    assert kept(store, "ann", "abcd") == "abcd"
    assert store.put("ann", "e", b"text", [SentImage("y" * 20)])
    assert not store.put("ann", "f", b"text", [SentImage("z" * 26)])
    assert kept(store, "ann", "abcdef") == "ae"


def test_the_images_that_are_kept_stay_within_their_cap():
    rng, store, names = random.Random(0), ResponseStore(max_bytes=60, max_count=9, max_image_bytes=100), []
    for number in range(500):
        caller = rng.choice(["ann", "bob"])
        earlier = store.get(caller, str(number - rng.randint(1, 4)))
        images = [
            *(earlier.images if earlier else ()),
            *(SentImage("x" * rng.randint(1, 40)) for _ in range(number % 3)),
        ]
        store.put(caller, str(number), b"x" * rng.randint(1, 12), images)
        names = [each for each in [*names, (caller, str(number))] if store.get(*each)]
        assert sum(image.size for image in {image for each in names for image in store.get(*each).images}) <= 100
    assert store.put("ann", "last", b"x", [SentImage("x" * 30)])
