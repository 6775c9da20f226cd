"""Whatever is shortened fits, keeps what matters most, and loses no more than it must."""

import random

import pytest

from openllm.text.infill import Surroundings
from openllm.text.truncation import prompt_room, shorten_chat, shorten_gap, shorten_tokens


def chat_size(messages):
    return sum(1 + len(message["content"]) for message in messages)


def gap_size(gap):
    return len(gap[0]) + len(gap[1].text)


def random_text(rng):
    return "".join(rng.choices("abcdef", k=rng.randint(1, 30)))


def test_a_chat_loses_its_oldest_exchanges_and_then_the_starts_of_its_texts():
    for seed in range(300):
        rng = random.Random(seed)
        roles = ["system", *rng.choices(["user", "assistant", "tool", "system"], k=rng.randint(0, 9)), "user"]
        messages = [{"role": role, "content": random_text(rng)} for role in roles]
        systems, room = [each for each in messages if each["role"] == "system"], rng.randint(1, 200)
        window, last = room + rng.randint(1, 20), [*systems, messages[-1]]
        kept = list(shorten_chat(messages, chat_size, room, window))
        if chat_size(messages) <= room:
            assert kept == messages
            continue
        if room < chat_size(last) < window or chat_size(systems) + 2 > room:
            assert kept == last
            continue
        turns, all_turns = ([each for each in whole if each["role"] != "system"] for whole in (kept, messages))
        assert chat_size(kept) <= room
        assert [each for each in kept if each["role"] == "system"] == systems
        assert turns[0]["role"] == "user"
        if turns == all_turns[-len(turns) :]:
            start = max((n for n, each in enumerate(all_turns[: -len(turns)]) if each["role"] == "user"), default=0)
            assert chat_size([*systems, *all_turns[start:]]) > room
        else:
            assert (len(turns), chat_size(kept)) == (1, room)
            assert messages[-1]["content"].endswith(turns[0]["content"])


def test_a_gap_loses_other_files_and_then_what_is_far_from_it():
    for seed in range(300):
        rng = random.Random(seed)
        files = tuple((random_text(rng), random_text(rng)) for _ in range(rng.randint(0, 3)))
        whole, room = (random_text(rng), Surroundings(random_text(rng), files)), rng.randint(4, 150)
        prefix, around = gap = shorten_gap(*whole, lambda each, room=room: gap_size(each) <= room)
        assert gap_size(gap) <= room
        assert (gap == whole) == (gap_size(whole) <= room)
        assert whole[0].endswith(prefix)
        assert whole[1].suffix.startswith(around.suffix)
        assert around.files == files[len(files) - len(around.files) :]
        if (prefix, around.suffix) != (whole[0], whole[1].suffix):
            assert (around.files, gap_size(gap) > room - 4) == ((), True)


def test_an_empty_gap_loses_a_file_that_cannot_fit():
    around = Surroundings("", (("a.py", "x" * 99),))
    assert shorten_gap("", around, lambda gap: gap_size(gap) <= 9) == ("", Surroundings(""))


@pytest.mark.parametrize(
    ("room", "num_kept", "expected"),
    [
        (9, 2, [0, 1, 2, 3, 4, 5]),
        (4, 1, [0, 3, 4, 5]),
        (4, 0, [2, 3, 4, 5]),
        (4, 99, [0, 1, 4, 5]),
        (4, -1, [0, 1, 4, 5]),
    ],
)
def test_tokens_keep_their_start_and_their_end(room, num_kept, expected):
    assert shorten_tokens(list(range(6)), room, num_kept) == expected


def test_the_reply_keeps_its_room():
    assert [prompt_room(100, limit) for limit in (None, 10, 1000)] == [75, 90, 75]
