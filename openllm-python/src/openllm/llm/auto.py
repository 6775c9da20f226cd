"""An `LLM` or its runner, by the name of a model family."""

from typing import Any, ClassVar

from openllm.llm.llm import LLM, ModelRunner
from openllm_core.auto import AutoConfig
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import ValidationError


class AutoLLM:
    backend: ClassVar[str | None] = None

    @classmethod
    def for_model(
        cls,
        name: str,
        model_id: str | None = None,
        *,
        llm_config: LLMConfig | None = None,
        ensure_available: bool = False,
        **settings: Any,
    ) -> LLM:
        """The family's default model, or `model_id`. `settings` are the keywords of `LLM`."""
        backend = settings.pop("backend", None) or cls.backend
        if cls.backend not in (None, backend):
            raise ValidationError(f"{cls.__name__} runs on {cls.backend}: use AutoLLM for {backend}.", param="backend")
        config = llm_config or AutoConfig.for_model(name)
        llm = LLM(model_id or config.family.default_id, config, backend=backend, **settings)
        if ensure_available:
            llm.ensure_pretrained_exists()
        return llm

    @classmethod
    def create_runner(
        cls, name: str, model_id: str | None = None, *, max_batch_size: int | None = None, **settings: Any
    ) -> ModelRunner:
        return cls.for_model(name, model_id, **settings).to_runner(max_batch_size=max_batch_size)


class AutoVLLM(AutoLLM):
    backend = "vllm"


class AutoFlaxLLM(AutoLLM):
    backend = "flax"


class AutoTFLLM(AutoLLM):
    backend = "tf"


def Runner(
    model_name: str,
    model_id: str | None = None,
    init_local: bool = False,
    ensure_available: bool = True,
    **settings: Any,
) -> ModelRunner:
    """A family's runner. `ensure_available` downloads the model now, and `init_local` also loads it."""
    runner = AutoLLM.create_runner(model_name, model_id, ensure_available=ensure_available, **settings)
    if init_local:
        runner.init_local()
    return runner
