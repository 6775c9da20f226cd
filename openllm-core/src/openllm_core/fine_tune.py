"""How to attach a trainable adapter to a model."""

from typing import Any, Self

import attrs

from openllm_core.exceptions import ValidationError
from openllm_core.fields import setting
from openllm_core.imports import import_optional
from openllm_core.literals import AdapterType
from openllm_core.settings import Settings
from openllm_core.suggestions import did_you_mean

_REQUIRED_BY_PEFT: dict[str, dict[str, Any]] = {
    "adalora": {"total_step": 1000},
    "prefix_tuning": {"num_virtual_tokens": 20},
    "p_tuning": {"num_virtual_tokens": 20, "encoder_hidden_size": 128},
    "prompt_tuning": {"num_virtual_tokens": 20},
    "adaption_prompt": {"adapter_len": 10, "adapter_layers": 1},
}
"""Starting values for the settings that PEFT has no default for."""


@attrs.frozen(init=False)
class FineTuneConfig(Settings):
    """An adapter type with PEFT's settings for it."""

    adapter_type: AdapterType = setting("lora", "The PEFT method.")
    adapter_config: dict[str, Any] = setting({}, "Keywords for the method's config class in PEFT.")
    task_type: str = setting("CAUSAL_LM", "PEFT's name for the kind of model.")
    inference_mode: bool = setting(False, "Freeze the adapter's weights.")

    def train(self) -> Self:
        return self.updated(inference_mode=False)

    def eval(self) -> Self:
        return self.updated(inference_mode=True)

    def to_peft_config(self) -> Any:
        """The `peft.PeftConfig` to give to `peft.get_peft_model`."""
        peft = import_optional("peft")
        config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[self.adapter_type.upper()]
        known = config_class.__dataclass_fields__
        for name in self.adapter_config:
            if name not in known:
                message = f"{name!r} is not a setting of {self.adapter_type}.{did_you_mean(name, known)}"
                raise ValidationError(message, param=name)
        common = {"task_type": self.task_type, "inference_mode": self.inference_mode}
        return config_class(**(common | _REQUIRED_BY_PEFT.get(self.adapter_type, {}) | self.adapter_config))
