"""The generation settings that a checkpoint's authors recommend."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.json_files import read_json

logger = logging.getLogger("openllm")

_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
# Lengths, choices and beams are not among these: a checkpoint's `max_length: 20` would cut every reply short.
_RECOMMENDATIONS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens"),
)


def read_checkpoint_defaults(path: Path) -> dict[str, Any]:
    """Checked values from `generation_config.json`, and from `config.json` for token ids that it lacks."""
    model, generation = read_json(path / "config.json"), read_json(path / "generation_config.json")
    values = {
        name: source[name]
        for source in (model.get("text_config") or {}, model, generation)
        for name in _TOKEN_IDS
        if source.get(name) not in (None, -1)  # some checkpoints say -1 for "none"
    }
    values |= {name: generation.get(name) for name in _RECOMMENDATIONS} | {"stop": generation.get("stop_strings")}
    return checked_defaults(values, path)


def checked_defaults(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A bad value is left out with a warning: it should not keep the model from running."""
    values = dict(values)
    while True:
        try:
            return GenerationConfig.checked(values)
        except ValidationError as error:
            logger.warning("Ignoring a default of the checkpoint %s: %s", path, error)
            del values[str(error.param)]
