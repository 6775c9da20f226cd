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
