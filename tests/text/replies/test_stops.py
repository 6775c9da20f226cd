import random

from openllm.text.replies.choice import ChoiceText, Detokenizer
from openllm.text.replies.stops import StopScanner
from openllm_core import GenerationConfig
from openllm_core.backend import Event


def word(generator, longest):
    return "".join(generator.choices("abc", k=generator.randint(1, longest)))


def first_stop(text, stops):
    """The definition: read on until the text ends with a stop, and cut the longest such off."""
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            hit = max(hits, key=len)
            return text[: end - len(hit)], hit
    return text, None


def test_the_outcome_is_the_same_however_the_text_is_cut():
    generator = random.Random(0)
    for _ in range(5000):
        stops = [word(generator, 6) for _ in range(generator.randint(0, 3))]
        pieces = [word(generator, 4) for _ in range(generator.randint(1, 6))]
        scanner, read, sent = StopScanner(stops), "", ""
        for piece in pieces:
            read += piece
            sent += scanner.feed(piece)
            if scanner.hit:
                break
            held = read[len(sent) :]
            assert not held or any(stop.startswith(held) for stop in stops), "text is held back for no reason"
        assert (sent + scanner.flush(), scanner.hit) == first_stop("".join(pieces), stops)


def choice(tokenizer, **settings):
    return ChoiceText(Detokenizer(tokenizer, hidden_ids=frozenset(), begins_text=False), GenerationConfig(**settings))


def test_an_event_of_several_tokens_is_cut_at_the_stop(vocabularies):
    tokenizer = vocabularies["byte-level"]
    token_ids = tokenizer.encode("one two three four", add_special_tokens=False)
    event = Event(index=0, token_ids=token_ids, logprobs=[{id_: -1.0} for id_ in token_ids], finish_reason="length")
    chunk = choice(tokenizer, stop="o th").feed(event)
    assert (chunk.text, chunk.finish_reason, chunk.stop_reason) == ("one tw", "stop", "o th")
    assert (chunk.token_ids, len(chunk.logprobs), chunk.cumulative_logprob) == (token_ids[:3], 3, -3.0)


def test_only_an_end_token_is_left_out_of_the_text(vocabularies):
    tokenizer = vocabularies["byte-level"]
    token_ids = tokenizer.encode("one two", add_special_tokens=False)
    event = Event(index=0, token_ids=token_ids, finish_reason="stop")
    assert choice(tokenizer, stop_token_ids=token_ids[-1:]).feed(event).text == "one"
    assert choice(tokenizer).feed(event).text == "one two", "a constraint ends a choice on a token of text"


def test_no_place_is_tried_twice_for_one_stop():
    class Counted(str):
        num_tries = 0

        def startswith(self, text):
            Counted.num_tries += 1
            return super().startswith(text)

    scanner = StopScanner([Counted("ab" + "x" * 1022), "a" * 1023 + "z"])
    assert sum(len(scanner.feed("a")) for _ in range(2000)) == 2000 - 1023
    assert Counted.num_tries <= 2 * 2000
