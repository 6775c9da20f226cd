"""Families that follow instructions but have no chat template. Where they need a prompt format, it is here."""

# ruff: noqa: RUF012 (LLMConfig declares __config__ as a read-only class variable)

from openllm_core.configuration import LLMConfig
from openllm_core.families.strategies import lora


class BaichuanConfig(LLMConfig):
    __config__ = {
        "default_id": "baichuan-inc/Baichuan2-7B-Chat",
        "model_ids": ["baichuan-inc/Baichuan2-7B-Chat", "baichuan-inc/Baichuan2-13B-Chat"],
        "architecture": "BaichuanForCausalLM",
        "url": "https://huggingface.co/baichuan-inc",
        "trust_remote_code": True,
        "requirements": ["sentencepiece"],
        "fine_tune_strategies": [lora("W_pack")],
    }
    template = "{system_message}<reserved_106>{instruction}<reserved_107>"


class DollyV2Config(LLMConfig):
    __config__ = {
        "default_id": "databricks/dolly-v2-3b",
        "model_ids": ["databricks/dolly-v2-3b", "databricks/dolly-v2-7b", "databricks/dolly-v2-12b"],
        "architecture": "GPTNeoXForCausalLM",
        "url": "https://github.com/databrickslabs/dolly",
        "fine_tune_strategies": [lora("query_key_value")],
    }
    # The words that the models were trained on.
    template = "{system_message}\n\n### Instruction:\n{instruction}\n\n### Response:\n"
    system_message = (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    )

    class GenerationConfig:
        top_p = 0.92
        stop_token_ids = (50277,)  # "### End", a special token, which no stop string would see


class FlanT5Config(LLMConfig):
    __config__ = {
        "default_id": "google/flan-t5-large",
        "model_ids": [
            "google/flan-t5-large",
            "google/flan-t5-small",
            "google/flan-t5-base",
            "google/flan-t5-xl",
            "google/flan-t5-xxl",
        ],
        "architecture": "T5ForConditionalGeneration",
        "url": "https://huggingface.co/google/flan-t5-large",
        "model_type": "seq2seq_lm",
        "fine_tune_strategies": [lora("q", "v")],
    }
