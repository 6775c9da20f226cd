"""The sampling that a GGUF file recommends."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger("openllm")

_PREFIX = "general.sampling."
_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def recommended_sampling(metadata: Mapping[str, object], path: Path) -> dict[str, Any]:
    """By the fields of a generation config, and as yet unchecked."""
    given = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    usable = {name: value for name, value in given.items() if name in _FIELDS and isinstance(value, int | float | str)}
    if others := sorted(given.keys() - usable.keys()):
        logger.warning("Ignoring what %s recommends for %.200a, which the sampler lacks.", path.name, ", ".join(others))
    return {_FIELDS[name]: value for name, value in usable.items()}
