"""A subclass whose every hook leaves a trace in the answer."""

import openllm


class CatConfig(openllm.LLMConfig):
    __config__ = {"default_id": "a/cat", "model_ids": ["a/cat"], "architecture": "LlamaForCausalLM"}  # noqa: RUF012
    mark: str = openllm.LLMConfig.Field("!", description="What ends an answer.")


class Cat(openllm.LLM):
    config_class = CatConfig

    def import_model(self, model_id, tag, **kwargs):
        return super().import_model(model_id, tag, **kwargs)

    def load_tokenizer(self, **kwargs):
        tokenizer = super().load_tokenizer(**kwargs)
        tokenizer.chat_template = "<{{ messages[-1].content }}>"
        return tokenizer

    def sanitize_parameters(self, prompt, max_new_tokens=3, mark=None, **kwargs):
        capped = {**kwargs, "max_new_tokens": min(max_new_tokens, 3)}
        return prompt.upper(), capped, {"mark": mark or self.config.mark}

    def generate(self, prompt, **kwargs):
        return super().generate(prompt, **kwargs, logit_bias=dict.fromkeys(self.tokenize(" cat"), 100))

    def postprocess_generate(self, prompt, result, mark):
        return f"{self.ensure_pretrained_exists().format} {prompt}{result.outputs[0].text}{mark}"
