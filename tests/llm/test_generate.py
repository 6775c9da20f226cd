import asyncio

import pytest
import torch
import transformers

from openllm import LLM, ContextLengthError, NotFoundError, UnsupportedError, ValidationError
from tests.support.library import forcing, is_idle, wait_until
from tests.support.models import DISTILGPT2, FLAN_T5, PYTHIA, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.tiny import auto_class_for, tiny_adapter

EMOJI_IDS = (10813, 116, 243)


def both_ways(llm, prompt, **settings):
    """The plain reply's one choice and the stream's texts, after checking that the two agree."""
    [plain] = llm.generate(prompt, **settings).outputs
    deltas = list(llm.generate_iterator(prompt, **settings))
    chunks = [chunk for delta in deltas for chunk in delta.outputs]
    assert "".join(chunk.text for chunk in chunks) == plain.text
    assert [token_id for chunk in chunks for token_id in chunk.token_ids] == plain.token_ids
    assert [chunk.finish_reason for chunk in chunks] == [*[None] * (len(chunks) - 1), plain.finish_reason]
    assert [delta.finished for delta in deltas] == [*[False] * (len(deltas) - 1), True]
    assert all(chunk.token_ids for chunk in chunks)
    return plain, [chunk.text for chunk in chunks]


def test_smollm_tells_its_story(smollm):
    choice, _ = both_ways(smollm, STORY_PROMPT, max_new_tokens=12)
    assert (choice.text, choice.finish_reason, len(choice.token_ids)) == (STORY_GREEDY, "length", 12)
    assert smollm(STORY_PROMPT, max_tokens=12) == STORY_GREEDY
    assert smollm.generate_one(STORY_PROMPT, [" young"]) == [{"generated_text": ", I was a"}]


@pytest.mark.parametrize("model_id", [PYTHIA, DISTILGPT2, FLAN_T5])
def test_other_architectures_equal_transformers(model_id):
    prompt, folder = "Translate to German: The house is wonderful, and", checkpoint(model_id)
    with LLM(folder, temperature=0) as llm:
        choice, texts = both_ways(llm, prompt, max_new_tokens=12)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = auto_class_for(config).from_pretrained(folder, dtype=torch.float32)
        inputs = llm.tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
        expected = output[1:] if config.is_encoder_decoder else output[inputs.input_ids.shape[1] :]
        assert choice.token_ids == expected
        assert choice.text == llm.tokenizer.decode(expected, skip_special_tokens=True)
        assert sum(text.startswith(" ") for text in texts) > 2
        assert llm.chat("Say hello.", max_new_tokens=3).usage.prompt_tokens == len(llm.tokenize_chat("Say hello."))


def test_a_character_of_three_tokens_is_never_broken(tiny):
    assert both_ways(tiny, "Hi", **forcing(*EMOJI_IDS))[1] == ["", "", tiny.detokenize(EMOJI_IDS)]
    assert both_ways(tiny, "Hi", **forcing(*EMOJI_IDS[:2]))[1] == ["", "\ufffd"]
    assert b"".join(map(tiny.token_bytes, EMOJI_IDS)).decode() == tiny.detokenize(EMOJI_IDS)


def test_nothing_of_a_stop_is_sent(smollm):
    choice, _ = both_ways(smollm, STORY_PROMPT, stop=["young man, a y"])
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (", I was a ", "stop", "young man, a y")
    wait_until(lambda: is_idle(smollm))


def test_held_back_text_is_flushed_at_the_end(smollm):
    choice, texts = both_ways(smollm, STORY_PROMPT, stop=[", and@@"], max_new_tokens=12)
    assert (choice.text, choice.finish_reason, texts[-1]) == (STORY_GREEDY, "length", ", and")


def test_end_tokens_and_special_tokens(tiny):
    start, end, word = tiny.tokenize("<|im_start|><|im_end|>word")
    assert both_ways(tiny, "Hi", **forcing(start, word, end))[0].text == "word"
    assert both_ways(tiny, "Hi", **forcing(start, end, word), skip_special_tokens=False)[0].text == "<|im_start|>"
    assert both_ways(tiny, "Hi", **forcing(end, word), ignore_eos=True)[0].text == "word"
    stopped, _ = both_ways(tiny, "Hi", **forcing(word, start), stop_token_ids=[word])
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("", [word], "stop")


def test_a_long_prompt_is_refused_with_both_numbers_before_any_delta(smollm):
    with pytest.raises(ContextLengthError, match=r"8192.*9001"):
        asyncio.run(smollm.open_generation("word " * 9000))


def test_a_huge_prompt_is_refused_after_a_look_at_its_start(smollm):
    # Tokenizing all of it would reach the surrogate, and raise another error.
    with pytest.raises(ContextLengthError, match=r"8192.*5000001 characters"):
        smollm.generate("word " * 1_000_000 + "\ud800")


def test_a_prompt_of_many_characters_and_few_tokens_is_taken(tiny):
    prompt = "=" * 16000
    assert tiny.generate(prompt, max_new_tokens=1).prompt_token_ids == tiny.tokenize(prompt)


def test_a_default_limit_shrinks_to_the_room_left_but_a_requests_own_must_fit(tiny_folder):
    with LLM(tiny_folder, max_new_tokens=5, max_model_len=32, ignore_eos=True) as llm:
        assert [len(llm.generate([7] * length).outputs[0].token_ids) for length in (3, 30)] == [5, 2]
        assert len(llm.generate([7], max_new_tokens=None).outputs[0].token_ids) == 5
        for prompt, settings in [([7] * 30, {"max_tokens": 3}), ([7] * 30, {"min_new_tokens": 3}), ([7] * 32, {})]:
            with pytest.raises(ContextLengthError, match="32"):
                llm.generate(prompt, **settings)


def test_seeded_choices_differ_and_repeat(tiny):
    async def sample():
        stream = await tiny.open_generation(STORY_PROMPT, n=4, seed=7, temperature=1, max_new_tokens=5)
        return (await stream.collect()).outputs, stream.usage

    (first, usage), (second, _) = asyncio.run(sample()), asyncio.run(sample())
    assert first == second
    assert [choice.index for choice in first] == [0, 1, 2, 3]
    assert len({choice.text for choice in first}) > 1
    assert (usage.prompt_tokens, usage.completion_tokens) == (4, 20)


def test_a_stop_ends_only_the_choice_that_reaches_it(tiny):
    settings = {"n": 2, "seed": 1, "temperature": 1, "max_new_tokens": 8}
    first, second = tiny.generate("Hi", **settings).outputs
    stop = tiny.detokenize(first.token_ids[2:4])
    cut, whole = tiny.generate("Hi", stop=stop, **settings).outputs
    assert (cut.text, whole) == (first.text.partition(stop)[0], second)


def test_best_of_returns_the_likeliest(tiny):
    settings = {"seed": 3, "temperature": 1, "max_new_tokens": 4}
    sampled = tiny.generate("Hi", n=5, logprobs=0, **settings).outputs
    ranked = sorted(sampled, key=lambda choice: -choice.cumulative_logprob)
    best = tiny.generate("Hi", n=2, best_of=5, **settings).outputs
    assert [(choice.index, choice.text, choice.logprobs) for choice in best] == [
        (0, ranked[0].text, None),
        (1, ranked[1].text, None),
    ]


def test_logprobs_and_beams_come_through(tiny):
    output = tiny.generate(STORY_PROMPT, max_new_tokens=3, logprobs=2, prompt_logprobs=0, request_id="mine")
    [choice] = output.outputs
    chosen = [row[token_id] for token_id, row in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert choice.cumulative_logprob == pytest.approx(sum(chosen))
    assert [row and [*row] for row in output.prompt_logprobs] == [None, *([id_] for id_ in output.prompt_token_ids[1:])]
    assert output.request_id == "mine"
    beams = tiny.generate(STORY_PROMPT, num_beams=3, n=2, max_new_tokens=3).outputs
    assert len({beam.text for beam in beams}) == 2
    assert all(beam.text == tiny.detokenize(beam.token_ids) for beam in beams)


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
def test_a_beam_search_refuses_a_requests_sampling_fields(tiny, name):
    with pytest.raises(UnsupportedError, match="beam search") as caught:
        tiny.generate("Hi", num_beams=2, max_new_tokens=2, **{"temperature": 1, name: 0.5})
    assert caught.value.param == name


def test_a_beam_search_passes_over_sampling_defaults_also_when_they_are_sent_back(tiny, tiny_folder):
    beams = {"num_beams": 2, "max_new_tokens": 3}
    with LLM(tiny_folder, temperature=0.7, top_k=5) as llm:
        assert llm("Hi", **beams) == llm("Hi", **llm.config.model_dump(flatten=True) | beams) == tiny("Hi", **beams)


def test_do_sample_samples_where_the_default_is_greedy(tiny):
    settings = {"max_new_tokens": 8, "seed": 1}
    assert tiny("Hi", do_sample=True, **settings) == tiny("Hi", temperature=1, **settings) != tiny("Hi", **settings)


def test_requests_in_one_batch_obey_only_their_own_settings(tiny):
    requests = [{}, {"temperature": 2, "seed": 1}, {"logit_bias": {500: 100}}]

    async def together():
        return await asyncio.gather(*(tiny.agenerate("Hi", max_new_tokens=8, **settings) for settings in requests))

    alone = [tiny.generate("Hi", max_new_tokens=8, **settings).outputs for settings in requests]
    assert [output.outputs for output in asyncio.run(together())] == alone
    assert len({choices[0].text for choices in alone}) == 3


@pytest.mark.parametrize(
    ("prompt", "settings", "param"),
    [
        ([-1], {}, "prompt"),
        ([49152], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ([True], {}, "prompt"),
        ([], {}, "prompt"),
        (None, {}, "prompt"),
        (["one", "two"], {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ("Hi", {"logit_bias": {"49152": 1}}, "logit_bias"),
        ("Hi", {"bad_words_ids": [[1, 49152]]}, "bad_words_ids"),
        ("Hi", {"suppress_tokens": [49152]}, "suppress_tokens"),
        ("Hi", {"eos_token_id": [49152]}, "eos_token_id"),
        ("Hi", {"stop_token_ids": [49152]}, "stop_token_ids"),
        ("Hi", {"temperature": "warm"}, "temperature"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"temprature": 1}, "temprature"),
        ("Hi", {"num_beam_groups": 2}, "num_beam_groups"),
        ("Hi", {"response_format": {"type": "regex", "regex": "("}}, "response_format"),
    ],
)
def test_bad_input_names_its_field(tiny, prompt, settings, param):
    with pytest.raises(ValidationError) as refusal:
        tiny.generate(prompt, **settings)
    assert refusal.value.param == param
    assert "\n" not in str(refusal.value)


def test_a_default_token_id_is_checked_like_a_requests(tiny_folder):
    with LLM(tiny_folder, suppress_tokens=[49152]) as llm, pytest.raises(ValidationError, match="suppress_tokens"):
        llm.generate("Hi")


def test_an_empty_prompt_starts_from_bos(tiny):
    assert tiny.generate("", max_new_tokens=1).prompt_token_ids == [1]


def test_what_the_backend_cannot_honour_is_refused_by_name():
    with LLM(checkpoint(FLAN_T5)) as llm, pytest.raises(UnsupportedError, match="prompt_logprobs is not supported"):
        llm.generate("Hi", prompt_logprobs=1)


def test_adapters_interleaved_on_one_prompt_equal_their_solo_runs(tiny_folder, tmp_path):
    adapter_map = {str(tiny_adapter(tmp_path / name, tiny_folder, seed=ord(name))): name for name in "ab"}
    prompt, names = list(range(1000, 1200)), ["a", "b", None]

    def fresh():
        return LLM(tiny_folder, adapter_map=adapter_map, temperature=0, max_new_tokens=6)

    async def interleaved(llm):
        outputs = await asyncio.gather(*(llm.agenerate(prompt, adapter_name=name) for name in names * 2))
        return [output.outputs[0].text for output in outputs]

    solo = [fresh()(prompt, adapter_name=name) for name in names]
    assert len(set(solo)) == 3
    with fresh() as llm:
        assert asyncio.run(interleaved(llm)) == solo * 2
        assert llm.adapters == llm.to_runner().peft_adapters == {"a": "lora", "b": "lora"}
        with pytest.raises(NotFoundError, match="no adapter named 'c'"):
            llm.generate("Hi", adapter_name="c")
