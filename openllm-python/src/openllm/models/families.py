"""Which family's file describes which `model_type`."""

from collections.abc import Mapping
from typing import Any

from openllm.models.family import Family
from openllm.models.gemma2 import GEMMA2
from openllm.models.gemma3 import GEMMA3
from openllm.models.gemma4 import GEMMA4, GEMMA4_UNIFIED
from openllm.models.gpt_oss import GPT_OSS
from openllm.models.granite import GRANITE
from openllm.models.granitemoe import GRANITEMOE
from openllm.models.granitemoehybrid import GRANITEMOEHYBRID
from openllm.models.lfm2 import LFM2
from openllm.models.lfm2_moe import LFM2_MOE
from openllm.models.lfm3 import LFM3
from openllm.models.llama import LLAMA
from openllm.models.ministral3 import MINISTRAL3
from openllm.models.mistral import MISTRAL
from openllm.models.mixtral import MIXTRAL
from openllm.models.nemotron_h import NEMOTRON_H
from openllm.models.phi3 import PHI3
from openllm.models.qwen2 import QWEN2
from openllm.models.qwen3 import QWEN3
from openllm.models.qwen3_5 import QWEN3_5
from openllm.models.qwen3_5_moe import QWEN3_5_MOE
from openllm.models.qwen3_moe import QWEN3_MOE
from openllm.models.qwen4 import QWEN4
from openllm.models.qwen4_moe import QWEN4_MOE
from openllm.models.smollm3 import SMOLLM3

FAMILIES: dict[str, Family] = {
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "gpt_oss": GPT_OSS,
    "granite": GRANITE,
    "granitemoe": GRANITEMOE,
    "granitemoehybrid": GRANITEMOEHYBRID,
    "lfm2": LFM2,
    "lfm2_moe": LFM2_MOE,
    "lfm3": LFM3,
    "llama": LLAMA,
    "ministral3": MINISTRAL3,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "nemotron_h": NEMOTRON_H,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": QWEN3_MOE,
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_text": QWEN4,
    "smollm3": SMOLLM3,
}

MULTIMODAL: dict[str, Mapping[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text", "final_logit_softcapping": None},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    **{name: {} for name in ("idefics3", "mistral3", "smolvlm")},
    **{name: {"model_type": f"{name}_text"} for name in ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")},
}
"""The types that hold a text model, each with what it means for that model's config, whatever `text_config` says."""
_ASSUMED: dict[str, tuple[str, bool]] = dict.fromkeys(("idefics3", "smolvlm"), ("llama", False))
"""The text model's type, and whether its head is tied, where a config is silent and they are not Mistral 3's."""


def text_config(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config itself, or that of the text model within it."""
    if (implied := MULTIMODAL.get(str(stored.get("model_type")))) is None:
        return stored
    inner = stored.get("text_config") or {}
    model_type, is_tied = _ASSUMED.get(stored["model_type"], ("mistral", True))
    outer = {
        "tie_word_embeddings": stored.get("tie_word_embeddings", is_tied) or inner.get("tie_word_embeddings", False)
    }
    outer["quantization_config"] = stored.get("quantization_config")
    return {"model_type": model_type, **inner, **outer, **implied}
