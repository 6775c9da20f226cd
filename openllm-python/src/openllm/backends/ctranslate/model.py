"""CTranslate2's generator and its translator, behind one call."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ctranslate2
import numpy as np

from openllm.backends.ctranslate.facts import Facts
from openllm.backends.gpu_support import choose_gpus
from openllm.engine.sampling.sampler import Floats
from openllm.machine.cpus import usable_cpus
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError

NUM_LANES = 4
"""How many batches may run side by side, on one copy of the weights. None can take in a request once it runs."""


class Sampling(NamedTuple):
    """What CTranslate2 is told of sampling, which holds for a whole batch."""

    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0


class Row(NamedTuple):
    prompt: Sequence[int]
    output: Sequence[int]
    """What it has been given so far."""


OnToken = Callable[[int, int, Floats | None], bool]
"""Hears a row's number, its next token and the logits behind that. Returns whether the row goes on."""


class Hardware(NamedTuple):
    device: str
    indices: list[int]
    compute_type: str
    num_threads: int


def choose_hardware(config: EngineConfig) -> Hardware:
    gpus = choose_gpus("ctranslate", config.device)
    device = "cuda" if gpus else "cpu"
    # On a CPU the library's own default would pick the nearest type without a word.
    unset = "int8" if config.quantize else "default" if gpus else "float32"
    compute_type = unset if config.dtype == "auto" else config.dtype
    known = sorted(ctranslate2.get_supported_compute_types(device, gpus[0] if gpus else 0))
    if config.dtype != "auto" and compute_type not in known:
        message = f"CTranslate2 has no dtype {compute_type!r} on this {device} device: use {', '.join(known)}."
        raise UnsupportedError(message, param="dtype")
    if config.quantize and not compute_type.startswith("int8"):
        message = f"--quantize int8 and --dtype {compute_type} disagree: give one, such as --dtype int8_float32."
        raise UnsupportedError(message, param="dtype")
    return Hardware(device, gpus or [0], compute_type, config.threads or usable_cpus())


class Model:
    def __init__(self, folder: Path, facts: Facts, hardware: Hardware) -> None:
        self._opening = facts.decoder_opening
        kind = ctranslate2.Translator if self._opening else ctranslate2.Generator
        try:
            self.native: Any = kind(
                str(folder),
                hardware.device,
                device_index=hardware.indices,
                compute_type=hardware.compute_type,
                inter_threads=NUM_LANES,
                intra_threads=hardware.num_threads,
            )
        except (RuntimeError, ValueError, MemoryError) as error:
            cure = "Free some memory, or delete the folder if it is damaged."
            raise ModelLoadError(f"CTranslate2 cannot load {folder} ({error}). {cure}") from error

    def decode(
        self, rows: Sequence[Row], sampling: Sampling, num_tokens: int, on_token: OnToken, *, with_logits: bool
    ) -> None:
        """Continue each row by up to `num_tokens`, past any end token. Logits can be had only for a single row."""
        # A translator is fed its output's beginning a step at a time, and reports those steps too.
        given = [[*self._opening[1:], *row.output] if self._opening else [] for row in rows]

        def hear(step: Any) -> bool:
            if step.step < len(given[step.batch_id]):
                return False
            return not on_token(step.batch_id, step.token_id, _as_floats(step.logits) if with_logits else None)

        options = {
            "beam_size": 1,
            "end_token": [],
            "sampling_temperature": sampling.temperature,
            "sampling_topk": sampling.top_k,
            "sampling_topp": sampling.top_p,
            "return_logits_vocab": with_logits,
            "callback": hear,
        }
        if self._opening:
            self.native.translate_batch(
                [_names(row.prompt) for row in rows],
                [_names(tokens) for tokens in given],
                max_input_length=0,
                min_decoding_length=0,
                max_decoding_length=max(map(len, given)) + num_tokens,
                **options,
            )
        else:
            prompts = [_names([*row.prompt, *row.output]) for row in rows]
            self.native.generate_batch(prompts, max_length=num_tokens, include_prompt_in_result=False, **options)

    def close(self) -> None:
        """Dropping it joins its threads, which must not outlive the interpreter."""
        self.native = None


def _names(token_ids: Sequence[int]) -> list[str]:
    return list(map(str, token_ids))


def _as_floats(logits: Any) -> Floats:
    return np.array(logits.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu), np.float32).ravel()
