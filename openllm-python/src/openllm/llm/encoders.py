"""Which of an `LLM`'s settings reach a model that embeds or ranks text."""

from pathlib import Path

from openllm.llm.settings import LLMSettings
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

ONLY_FOR_GENERATION = frozenset(["dtype", "max_model_len", "adapter_map", "draft_model", "chat_template"])


def engine_beside(engine: EngineConfig) -> EngineConfig:
    """The other settings are the main model's, and must not move the vectors that users have stored."""
    return EngineConfig(threads=engine.threads, device=engine.device)


def _takes_quantize(folder: Path, engine: EngineConfig, *, trust_remote_code: bool) -> bool:
    """Four bits would move a vector too far."""
    from openllm.embedding.choose import find_fusable

    return engine.quantize == "int8" and bool(find_fusable(folder, engine, trust_remote_code=trust_remote_code))


def check_alone(folder: Path, settings: LLMSettings) -> None:
    """Refuse the settings that nothing would honour, if it is the only model."""
    engine, opening = settings.engine, f"{settings.model_id} embeds or ranks text"
    if given := ONLY_FOR_GENERATION & (engine.changed_fields() | settings.model.changed_fields()):
        raise UnsupportedError(
            f"{opening}, and {min(given)} applies only to generation: leave it out.", param=min(given)
        )
    if engine.runner == "paged":
        raise UnsupportedError(f"{opening}, and has no paged runner: use fused or plain.", param="runner")
    if engine.quantize and not _takes_quantize(folder, engine, trust_remote_code=settings.model.trust_remote_code):
        limit = (
            "only on the fused runner: leave quantize out" if engine.quantize == "int8" else "only to int8: use that"
        )
        raise UnsupportedError(f"{opening}, and is quantised {limit}.", param="quantize")
