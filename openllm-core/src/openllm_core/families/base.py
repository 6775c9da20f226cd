"""Families of base models, which continue a text, and the family of every model that no other lists."""

# ruff: noqa: RUF012 (LLMConfig declares __config__ as a read-only class variable)

from openllm_core.configuration import LLMConfig
from openllm_core.families.strategies import lora


class GenericConfig(LLMConfig):
    """Adds nothing: the checkpoint's own files say everything."""

    __config__ = {
        "default_id": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "model_ids": ["HuggingFaceTB/SmolLM2-360M-Instruct"],
        "architecture": "LlamaForCausalLM",
        "fine_tune_strategies": [lora()],
    }


class GPT2Config(LLMConfig):
    __config__ = {
        "default_id": "openai-community/gpt2",
        "model_ids": [
            "openai-community/gpt2",
            "openai-community/gpt2-medium",
            "openai-community/gpt2-large",
            "openai-community/gpt2-xl",
            "distilbert/distilgpt2",
        ],
        "architecture": "GPT2LMHeadModel",
        "url": "https://huggingface.co/openai-community/gpt2",
        "fine_tune_strategies": [lora("c_attn") | {"fan_in_fan_out": True}],
    }


class GptNeoxConfig(LLMConfig):
    __config__ = {
        "default_id": "EleutherAI/pythia-410m",
        "model_ids": [
            "EleutherAI/pythia-410m",
            "EleutherAI/pythia-70m",
            "EleutherAI/pythia-160m",
            "EleutherAI/pythia-1b",
            "EleutherAI/pythia-1.4b",
            "EleutherAI/pythia-2.8b",
            "EleutherAI/pythia-6.9b",
            "EleutherAI/pythia-12b",
            "EleutherAI/gpt-neox-20b",
        ],
        "architecture": "GPTNeoXForCausalLM",
        "url": "https://huggingface.co/EleutherAI",
        "fine_tune_strategies": [lora("query_key_value")],
    }


class OPTConfig(LLMConfig):
    __config__ = {
        "default_id": "facebook/opt-1.3b",
        "model_ids": [
            "facebook/opt-1.3b",
            "facebook/opt-125m",
            "facebook/opt-350m",
            "facebook/opt-2.7b",
            "facebook/opt-6.7b",
            "facebook/opt-13b",
            "facebook/opt-30b",
            "facebook/opt-66b",
        ],
        "architecture": "OPTForCausalLM",
        "url": "https://huggingface.co/facebook/opt-1.3b",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "out_proj")],
    }


class MPTConfig(LLMConfig):
    __config__ = {
        "default_id": "mosaicml/mpt-7b",
        "model_ids": ["mosaicml/mpt-7b", "mosaicml/mpt-7b-storywriter", "mosaicml/mpt-30b"],
        "architecture": "MptForCausalLM",
        "url": "https://github.com/mosaicml/llm-foundry",
        "fine_tune_strategies": [lora("Wqkv")],
    }


class StarCoderConfig(LLMConfig):
    __config__ = {
        "default_id": "bigcode/starcoder2-3b",
        "model_ids": ["bigcode/starcoder2-3b", "bigcode/starcoder2-7b", "bigcode/starcoder2-15b"],
        "architecture": "Starcoder2ForCausalLM",
        "url": "https://huggingface.co/bigcode",
        "name_type": "lowercase",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }
