import asyncio

import attrs
import pytest
import torch

import openllm
from openllm import LLM, GenerationError, LLMConfig, ValidationError
from tests.support.library import is_idle, wait_until
from tests.support.models import SMOLLM, checkpoint

SETTINGS = {"temperature": 0, "max_new_tokens": 4}


class QuizConfig(LLMConfig):
    __config__ = {"default_id": SMOLLM, "model_ids": [SMOLLM], "architecture": "LlamaForCausalLM"}  # noqa: RUF012
    template = "Q: {instruction}\nA:"
    mark: str = LLMConfig.Field("!", description="What ends an answer.")

    class GenerationConfig:
        max_new_tokens = 4
        temperature = 0


class Quiz(LLM):
    config_class = QuizConfig

    def sanitize_parameters(self, prompt, mark=None, **kwargs):
        return self.config.format_prompt(prompt), kwargs, {"mark": mark or self.config.mark}

    def postprocess_generate(self, prompt, result, mark):
        return result.outputs[0].text.upper() + mark


class Reversing(LLM):
    def generate(self, prompt, **kwargs):
        output = super().generate(prompt, **kwargs)
        return attrs.evolve(output, outputs=[attrs.evolve(chunk, text=chunk.text[::-1]) for chunk in output.outputs])


def served(llm, prompt, **settings):
    async def read():
        return [delta async for delta in await llm.open_generation(prompt, **settings)]

    return asyncio.run(read())


def test_sanitize_and_postprocess_hold_in_a_subclass_and_when_served(tiny, tiny_folder):
    class PubQuiz(Quiz):
        pass

    answer = tiny("Q: Why?\nA:", max_new_tokens=4).upper()
    with PubQuiz(tiny_folder) as llm:
        assert llm("Why?") == f"{answer}!"
        [delta] = served(llm, tiny.tokenize("Why?"), mark="?", n=2)
        assert (delta.finished, [choice.text for choice in delta.outputs]) == (True, [f"{answer}?"] * 2)
        assert llm.chat("Why?").text == tiny.chat("Q: Why?\nA:", max_new_tokens=4).text.upper() + "!"
        assert llm.generate("Why?").outputs[0].text == tiny("Why?", max_new_tokens=4), "generate is the middle step"


def test_an_overridden_generate_holds_everywhere(tiny, tiny_folder):
    expected = tiny("Hi", **SETTINGS)[::-1]
    with Reversing(tiny_folder, **SETTINGS) as llm:
        [streamed], [delta] = llm.generate_iterator("Hi"), served(llm, "Hi")
        outputs = [llm.generate("Hi"), asyncio.run(llm.agenerate("Hi")), *llm.generate_batch(["Hi"]), streamed, delta]
        assert {output.outputs[0].text for output in outputs} == {llm("Hi")} == {expected}
        reply, unhooked = llm.chat("Hi"), tiny.chat("Hi", **SETTINGS)
        assert (reply.text, reply.usage.prompt_tokens) == (unhooked.text[::-1], unhooked.usage.prompt_tokens)
        with pytest.raises(ValidationError, match="temperature"):
            asyncio.run(llm.open_generation("Hi", temperature=-1))


def test_a_hook_may_call_the_other_methods_and_return_its_own_type(tiny, tiny_folder):
    class Pieces(LLM):
        def generate(self, prompt, **kwargs):
            return [delta.outputs[0].text for delta in self.generate_iterator(prompt, **kwargs)]

        def postprocess_generate(self, prompt, result, **kwargs):
            return "|".join(result)

    pieces = [delta.outputs[0].text for delta in tiny.generate_iterator("Hi", **SETTINGS)]
    with Pieces(tiny_folder, **SETTINGS) as llm:
        assert (llm.generate("Hi"), llm("Hi")) == (pieces, "|".join(pieces))


def test_a_hook_may_mend_a_value_and_take_a_keyword_of_its_own(tiny, tiny_folder):
    class Mending(LLM):
        def sanitize_parameters(self, prompt, temperature, times, **kwargs):
            return prompt * times, {**kwargs, "temperature": max(temperature, 0)}, {}

    with Mending(tiny_folder) as llm:
        assert llm("Hi", temperature=-1, times=2, max_new_tokens=4) == tiny("HiHi", **SETTINGS)


def test_a_hook_may_mend_a_length_and_an_adapters_name(tiny, tiny_folder):
    class Mending(LLM):
        def sanitize_parameters(self, prompt, max_new_tokens, **kwargs):
            return prompt, {**kwargs, "max_new_tokens": abs(max_new_tokens), "adapter_name": None}, {}

    keywords = {"temperature": 0, "max_new_tokens": -4, "adapter_name": "base"}
    with Mending(tiny_folder) as llm:
        assert llm("Hi", **keywords) == tiny("Hi", **SETTINGS)
        assert llm.chat("Hi", **keywords).text == tiny.chat("Hi", **SETTINGS).text
        with pytest.raises(ValidationError, match="one choice"):
            llm.chat("Hi", n=2, **keywords)
        with pytest.raises(ValidationError, match="min_new_tokens"):
            llm("Hi", min_new_tokens=-1, **keywords)


def test_a_hook_that_forgets_to_return_is_named(tiny_folder):
    class Forgetful(LLM):
        def postprocess_generate(self, prompt, result, **kwargs):
            pass

    with pytest.raises(GenerationError, match="postprocess_generate must return a string"):
        Forgetful(tiny_folder, **SETTINGS)("Hi")


def test_a_hang_up_reaches_through_an_overridden_generate():
    async def scenario(llm):
        task = asyncio.create_task(llm.open_generation("Hi", ignore_eos=True, n=8))
        await asyncio.to_thread(wait_until, lambda: llm.stats().num_running)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: is_idle(llm))
        assert task.cancelled()

    with Reversing(checkpoint(SMOLLM)) as llm:
        asyncio.run(scenario(llm))


def test_the_loading_hooks(tiny_folder):
    calls = []

    class Mute(LLM):
        import_kwargs = {"attn_implementation": "eager", "_tokenizer_padding_side": "left"}  # noqa: RUF012

        def llm_post_init(self):
            calls.append("llm_post_init")

        def import_model(self, model_id, tag, **kwargs):
            calls.append("import_model")
            return super().import_model(model_id, tag, **kwargs)

        def load_tokenizer(self, **kwargs):
            calls.append(kwargs["padding_side"])
            return super().load_tokenizer(**kwargs)

        def load_model(self, **kwargs):
            calls.append(kwargs["attn_implementation"])
            model = super().load_model(**kwargs)
            torch.nn.init.zeros_(model.lm_head.weight)
            return model

    with Mute(tiny_folder, **SETTINGS) as llm:
        assert calls == ["llm_post_init"]
        assert llm.generate("Hi").outputs[0].token_ids == [0] * 4
        assert (llm.tokenizer.padding_side, llm.model.lm_head.weight.any()) == ("left", False)
    assert Mute(tiny_folder).ensure_pretrained_exists().tag == llm.tag != LLM(tiny_folder).tag
    assert calls == ["llm_post_init", "import_model", "left", "eager", "llm_post_init"]
    assert llm.tag in [model.tag for model in openllm.list_models()]
