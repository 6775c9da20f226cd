"""Families whose checkpoints bring their own chat template and generation defaults."""

# ruff: noqa: RUF012 (LLMConfig declares __config__ as a read-only class variable)

from openllm_core.configuration import LLMConfig
from openllm_core.families.strategies import lora


class ChatGLMConfig(LLMConfig):
    __config__ = {
        "default_id": "zai-org/glm-edge-1.5b-chat",
        "model_ids": ["zai-org/glm-edge-1.5b-chat", "zai-org/glm-edge-4b-chat", "zai-org/glm-4-9b-chat-hf"],
        "architecture": "GlmForCausalLM",
        "url": "https://huggingface.co/zai-org",
        "name_type": "lowercase",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class FalconConfig(LLMConfig):
    __config__ = {
        "default_id": "tiiuae/falcon-7b-instruct",
        "model_ids": [
            "tiiuae/falcon-7b-instruct",
            "tiiuae/falcon-7b",
            "tiiuae/falcon-40b",
            "tiiuae/falcon-40b-instruct",
        ],
        "architecture": "FalconForCausalLM",
        "url": "https://huggingface.co/tiiuae",
        "fine_tune_strategies": [lora("query_key_value")],
    }


class GemmaConfig(LLMConfig):
    __config__ = {
        "default_id": "unsloth/gemma-2-2b-it",
        "model_ids": [
            "unsloth/gemma-2-2b-it",
            "google/gemma-2-2b-it",
            "google/gemma-2-9b-it",
            "google/gemma-2-27b-it",
            "google/gemma-3-1b-it",
        ],
        "architecture": "Gemma2ForCausalLM",
        "url": "https://huggingface.co/google",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class Gemma4Config(LLMConfig):
    __config__ = {
        "default_id": "google/gemma-4-E2B-it",
        "model_ids": [
            "google/gemma-4-E2B-it",
            "google/gemma-4-12B-it",
            "google/gemma-4-26B-A4B-it",
            "google/gemma-4-31B-it",
        ],
        "architecture": "Gemma4ForConditionalGeneration",
        "url": "https://huggingface.co/google",
        # The towers have modules of the same names, of a class that PEFT cannot adapt.
        "fine_tune_strategies": [lora() | {"target_modules": r"model\.(language_model\.)?layers\..*\.[qkvo]_proj"}],
    }


class GptOssConfig(LLMConfig):
    __config__ = {
        "default_id": "openai/gpt-oss-20b",
        "model_ids": ["openai/gpt-oss-20b", "openai/gpt-oss-120b"],
        "architecture": "GptOssForCausalLM",
        "url": "https://huggingface.co/openai",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class GraniteConfig(LLMConfig):
    __config__ = {
        "default_id": "ibm-granite/granite-3.1-1b-a400m-instruct",
        "model_ids": ["ibm-granite/granite-3.1-1b-a400m-instruct", "ibm-granite/granite-3.0-8b-base"],
        "architecture": "GraniteMoeForCausalLM",
        "url": "https://huggingface.co/ibm-granite",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class LlamaConfig(LLMConfig):
    __config__ = {
        "default_id": "unsloth/Llama-3.2-1B-Instruct",
        "model_ids": [
            "unsloth/Llama-3.2-1B-Instruct",
            "unsloth/Llama-3.2-3B-Instruct",
            "meta-llama/Llama-3.2-1B-Instruct",
            "meta-llama/Llama-3.2-3B-Instruct",
            "meta-llama/Llama-3.1-8B-Instruct",
            "meta-llama/Llama-3.3-70B-Instruct",
            "meta-llama/Llama-2-7b-chat-hf",
            "meta-llama/Llama-2-13b-chat-hf",
            "meta-llama/Llama-2-70b-chat-hf",
        ],
        "architecture": "LlamaForCausalLM",
        "url": "https://huggingface.co/meta-llama",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class MistralConfig(LLMConfig):
    __config__ = {
        "default_id": "unsloth/mistral-7b-instruct-v0.3",
        "model_ids": [
            "unsloth/mistral-7b-instruct-v0.3",
            "mistralai/Mistral-7B-Instruct-v0.3",
            "mistralai/Mistral-7B-Instruct-v0.2",
            "mistralai/Mistral-Nemo-Instruct-2407",
            "HuggingFaceH4/zephyr-7b-beta",
        ],
        "architecture": "MistralForCausalLM",
        "url": "https://huggingface.co/mistralai",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class MixtralConfig(LLMConfig):
    __config__ = {
        "default_id": "NousResearch/Nous-Hermes-2-Mixtral-8x7B-DPO",
        "model_ids": [
            "NousResearch/Nous-Hermes-2-Mixtral-8x7B-DPO",
            "mistralai/Mixtral-8x7B-Instruct-v0.1",
            "mistralai/Mixtral-8x22B-Instruct-v0.1",
        ],
        "architecture": "MixtralForCausalLM",
        "url": "https://huggingface.co/mistralai",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class PhiConfig(LLMConfig):
    __config__ = {
        "default_id": "microsoft/Phi-3-mini-4k-instruct",
        "model_ids": [
            "microsoft/Phi-3-mini-4k-instruct",
            "microsoft/Phi-3.5-mini-instruct",
            "microsoft/Phi-4-mini-instruct",
            "microsoft/phi-4",
        ],
        "architecture": "Phi3ForCausalLM",
        "url": "https://huggingface.co/microsoft",
        "fine_tune_strategies": [lora("qkv_proj", "o_proj")],
    }


class QwenConfig(LLMConfig):
    __config__ = {
        "default_id": "Qwen/Qwen3-0.6B",
        "model_ids": [
            "Qwen/Qwen3-0.6B",
            "Qwen/Qwen3-1.7B",
            "Qwen/Qwen3-4B",
            "Qwen/Qwen3-8B",
            "Qwen/Qwen2.5-0.5B-Instruct",
            "Qwen/Qwen2.5-1.5B-Instruct",
            "Qwen/Qwen2.5-3B-Instruct",
            "Qwen/Qwen2.5-7B-Instruct",
        ],
        "architecture": "Qwen3ForCausalLM",
        "url": "https://huggingface.co/Qwen",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class Qwen3_5Config(LLMConfig):
    start_name = "qwen3.5"
    __config__ = {
        "default_id": "Qwen/Qwen3.5-0.8B",
        "model_ids": [f"Qwen/Qwen3.5-{size}" for size in ("0.8B", "2B", "4B", "9B", "27B", "35B-A3B")],
        "architecture": "Qwen3_5ForConditionalGeneration",
        "url": "https://huggingface.co/Qwen",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "out_proj")],
    }


class SmolLMConfig(LLMConfig):
    __config__ = {
        "default_id": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "model_ids": [
            "HuggingFaceTB/SmolLM2-360M-Instruct",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "HuggingFaceTB/SmolLM2-1.7B-Instruct",
            "HuggingFaceTB/SmolLM3-3B",
        ],
        "architecture": "LlamaForCausalLM",
        "url": "https://huggingface.co/HuggingFaceTB",
        "name_type": "lowercase",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class StableLMConfig(LLMConfig):
    __config__ = {
        "default_id": "stabilityai/stablelm-2-zephyr-1_6b",
        "model_ids": [
            "stabilityai/stablelm-2-zephyr-1_6b",
            "stabilityai/stablelm-zephyr-3b",
            "stabilityai/stablelm-2-12b-chat",
        ],
        "architecture": "StableLmForCausalLM",
        "url": "https://huggingface.co/stabilityai",
        "name_type": "lowercase",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }


class YiConfig(LLMConfig):
    __config__ = {
        "default_id": "01-ai/Yi-1.5-6B-Chat",
        "model_ids": ["01-ai/Yi-1.5-6B-Chat", "01-ai/Yi-1.5-9B-Chat", "01-ai/Yi-1.5-34B-Chat"],
        "architecture": "LlamaForCausalLM",
        "url": "https://huggingface.co/01-ai",
        "fine_tune_strategies": [lora("q_proj", "k_proj", "v_proj", "o_proj")],
    }
