"""The facts about a model family: the checked form of an `LLMConfig` subclass's `__config__`."""

from typing import Any, Literal

import attrs

from openllm_core.conversion import structure
from openllm_core.exceptions import ValidationError
from openllm_core.fields import setting
from openllm_core.literals import AdapterType
from openllm_core.settings import Settings


def _with_known_adapter_types(strategies: object) -> tuple[dict[str, Any], ...]:
    checked: tuple[dict[str, Any], ...] = structure(strategies, tuple[dict[str, Any], ...])
    for strategy in checked:
        structure(strategy["adapter_type"], AdapterType)
    return checked


@attrs.frozen(init=False)
class Family(Settings):
    """The keys of `__config__`."""

    default_id: str = setting("", "The model that the family's name stands for. Required.")
    model_ids: tuple[str, ...] = setting((), "The models to which the family's defaults apply. Required.")
    architecture: str = setting("", "The default model's class in transformers. Required.")
    url: str | None = setting(None, "The family's home page.")
    name_type: Literal["dasherize", "lowercase"] = setting(
        "dasherize", "How the class name becomes the family's: FlanT5Config gives flan-t5 or flant5."
    )
    model_type: Literal["causal_lm", "seq2seq_lm"] = setting("causal_lm", "A decoder, or an encoder-decoder.")
    requirements: tuple[str, ...] = setting((), "Further packages that the models need.")
    requires_gpu: bool = setting(False, "Whether the models run only on a GPU.")
    trust_remote_code: bool = setting(False, "Whether the models need their own code. This never permits it.")
    default_implementation: dict[str, str] = setting({}, "The backend to prefer, by resource, such as nvidia.com/gpu.")
    service_name: str | None = setting(None, "The name of the BentoML service. Unset, llm-<start_name>-service.")
    timeout: float = setting(3600.0, "The seconds that a request may take.", above=0)
    workers_per_resource: float = setting(1.0, "Workers for each GPU, or for the whole CPU.", above=0)
    fine_tune_strategies: tuple[dict[str, Any], ...] = setting(
        (),
        "PEFT settings, one mapping for each adapter_type.",
        prepare=_with_known_adapter_types,
        expects="a list of mappings, each with a known adapter_type",
    )
    tokenizer_class: str | None = setting(None, "The tokenizer's class in transformers. Unset, the checkpoint's.")

    def _check_together(self) -> None:
        for name in ("default_id", "model_ids", "architecture"):
            if not getattr(self, name):
                raise ValidationError(f"__config__ needs {name!r}.", param=name)

    def lists(self, model_id: str) -> bool:
        """Whether this is one of the family's own models, at any revision. The hub ignores case, so this does."""
        return model_id.partition(":")[0].lower() in {listed.lower() for listed in (self.default_id, *self.model_ids)}
