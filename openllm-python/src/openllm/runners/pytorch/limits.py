"""What a transformers config says about lengths."""

from typing import Any

from transformers import PreTrainedConfig

from openllm.models.config_values import asked_length, yarn_length

_HARD_LIMITS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
_TRAINED_LENGTHS = ("n_positions", "model_max_length", "context_length")
_DEFAULT_LENGTH = 2048


def context_length(config: PreTrainedConfig, max_model_len: int | None, num_reserved: int = 0) -> int:
    """The most tokens in a request, beside `num_reserved` positions that the runner fills itself.

    Dynamic RoPE rescales only past `max_position_embeddings`, and then leaks between requests. This keeps it at rest.
    """
    text = config.get_text_config()
    limit = position_limit(config)
    if limit is None:  # Relative positions, ALiBi or a recurrence: any length runs.
        return max_model_len or _first_set(text, _TRAINED_LENGTHS) or _DEFAULT_LENGTH
    return min(asked_length(max_model_len, limit), limit - num_reserved)


def position_limit(config: PreTrainedConfig) -> int | None:
    limit = _first_set(config.get_text_config(), _HARD_LIMITS)
    return limit and max([limit, *map(yarn_length, _ropes(config, "yarn"))])


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE gives every position of a sequence, the earlier ones too, other frequencies."""
    return next((int(rope["original_max_position_embeddings"]) for rope in _ropes(config, "longrope")), None)


def _ropes(config: PreTrainedConfig, rope_type: str) -> list[dict[str, Any]]:
    rope: dict[str, Any] = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [parameters for parameters in rope.values() if isinstance(parameters, dict)]
    return [parameters for parameters in by_layer_type or [rope] if parameters.get("rope_type") == rope_type]


def _first_set(config: PreTrainedConfig, names: tuple[str, ...]) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
