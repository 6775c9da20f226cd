import random

import pytest

from openllm.text.replies.choice import Detokenizer

KINDS = ["byte-level", "byte-fallback", "unigram"]
WORDS = [
    "Once",
    " upon",
    " a",
    " ",
    "  ",
    "time",
    ".",
    " ,",
    "\n",
    "😀",
    "👩‍👩‍👧",
    "日本語",
    "é",
    "\ufffd",
    "\u2028",
    "</s>",
]


def pieces(tokenizer, token_ids, *, skip=True, begins_text=True):
    hidden_ids = tokenizer.special_ids if skip else frozenset()
    detokenizer = Detokenizer(tokenizer, hidden_ids=hidden_ids, begins_text=begins_text)
    return [*map(detokenizer.feed, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_of_a_text_join_to_its_decoding(vocabularies, kind, skip):
    tokenizer, generator = vocabularies[kind], random.Random(1)
    for _ in range(400):
        text = "".join(generator.choices(WORDS, k=generator.randint(1, 10)))
        token_ids = tokenizer.encode(text, add_special_tokens=True)
        assert "".join(pieces(tokenizer, token_ids, skip=skip)) == tokenizer.decode(token_ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", ["byte-level", "unigram"])
def test_any_ids_join_to_their_decoding(vocabularies, kind):
    tokenizer, generator = vocabularies[kind], random.Random(2)
    for _ in range(1000):
        # The low ids are single bytes, which seldom make valid UTF-8.
        token_ids = [generator.randrange(generator.choice([300, tokenizer.vocab_size])) for _ in range(8)]
        assert "".join(pieces(tokenizer, token_ids)) == tokenizer.decode(token_ids, skip_special_tokens=True)


def test_a_character_waits_for_its_last_token(vocabularies):
    tokenizer = vocabularies["byte-level"]
    emoji = tokenizer.decode([10813, 116, 243], skip_special_tokens=True)
    assert len(emoji) == 1
    assert pieces(tokenizer, [10813, 116, 243]) == ["", "", emoji, ""]
    assert pieces(tokenizer, [10813, 116]) == ["", "", "\ufffd"]


def test_a_cut_character_does_not_spoil_the_one_before(vocabularies):
    tokenizer = vocabularies["byte-fallback"]
    assert "".join(pieces(tokenizer, tokenizer.encode("😀😀", add_special_tokens=False)[:-1])) == "😀\ufffd"


@pytest.mark.parametrize("kind", ["byte-fallback", "unigram"])
def test_a_continuation_keeps_its_first_space(vocabularies, kind):
    tokenizer = vocabularies[kind]
    token_ids = tokenizer.encode("time is here", add_special_tokens=False)
    assert "".join(pieces(tokenizer, token_ids, begins_text=False)) == " time is here"
    assert "".join(pieces(tokenizer, token_ids, begins_text=True)) == "time is here"


@pytest.mark.parametrize("kind", KINDS)
def test_an_id_that_only_pads_the_vocabulary_adds_nothing(vocabularies, kind):
    assert vocabularies[kind].token_bytes(vocabularies[kind].vocab_size + 5) == b""
