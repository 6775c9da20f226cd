"""The architectures of the fused runner, one file for each. Importing this loads nothing heavy."""

from openllm.models.family import Family
from openllm.models.llama import LLAMA
from openllm.models.mistral import MISTRAL
from openllm.models.phi3 import PHI3
from openllm.models.qwen2 import QWEN2
from openllm.models.qwen3 import QWEN3
from openllm.models.smollm3 import SMOLLM3

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "smollm3": SMOLLM3,
    "phi3": PHI3,
}
"""By `model_type`."""
