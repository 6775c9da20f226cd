"""From hidden states to one vector for each input: pooling, then dense layers and normalisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from openllm.embedding.layers import Layer, activation, layer_norm, linear, normalize
from openllm.embedding.recipe import Stage, read_json, unsupported
from openllm.embedding.transformer import Floats, Task
from openllm.weights.tensor_files import TensorFiles
from openllm_core.exceptions import ModelLoadError

_Pool = Callable[[Floats, int], Floats]
"""Of one input's states, of which so many at the start are left out."""
_TORCH_EPSILON = 1e-5


def _weighted_mean(states: Floats, skipped: int) -> Floats:
    ranks = np.arange(skipped + 1, len(states) + 1, dtype=np.float32)
    return np.asarray((states[skipped:] * ranks[:, None]).sum(0) / ranks.sum())


# Each mode's name, its flag in older files, and its function, in the order in which the flags' vectors are joined.
POOLS: dict[str, tuple[str, _Pool]] = {
    "cls": ("cls_token", lambda states, skipped: states[skipped]),
    "max": ("max_tokens", lambda states, skipped: states[skipped:].max(0)),
    "mean": ("mean_tokens", lambda states, skipped: states[skipped:].sum(0) / (len(states) - skipped)),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda states, skipped: states[skipped:].sum(0) / math.sqrt(len(states) - skipped),
    ),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states, skipped: states[-1]),
}


class Head:
    def __init__(self, stages: tuple[Stage, ...], default_mode: str) -> None:
        """A checkpoint with no stages is pooled by `default_mode`."""
        if stages and stages[0].kind != "Pooling":
            raise unsupported(stages[0].path, f"it has a {stages[0].kind} module where pooling belongs")
        config = _read_config(stages[0]) if stages else {"pooling_mode": default_mode}
        flagged = [mode for mode, (flag, _) in POOLS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        self._pools = [POOLS[mode][1] for mode in modes]
        self._layers = [_layer(stage) for stage in stages[1:] if stage.kind != "Dropout"]
        self.includes_prompt = bool(config.get("include_prompt", True))
        self.normalizes = bool(stages) and stages[-1].kind == "Normalize"
        self.task: Task = "states"
        if modes == ["lasttoken"]:
            self.task = "last state"
        elif modes == ["cls"] and self.includes_prompt:
            self.task = "first state"

    def __call__(self, states: Sequence[Floats], num_prompt_tokens: Sequence[int]) -> Floats:
        vectors: Floats = np.hstack([np.array(list(map(pool, states, num_prompt_tokens))) for pool in self._pools])
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors


def _read_config(stage: Stage) -> dict[str, Any]:
    config: dict[str, Any] = read_json(stage.path / "config.json", {})
    if not config and stage.kind != "Normalize":
        raise ModelLoadError(f"{stage.path / 'config.json'} is missing. Save or download the model again.")
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding"}:
        raise unsupported(stage.path, "it works on something other than the pooled vector")
    return config


def _layer(stage: Stage) -> Layer:
    if stage.kind not in ("Normalize", "Dense", "LayerNorm"):
        raise unsupported(stage.path, f"it is a {stage.kind} module")
    config = _read_config(stage)
    if stage.kind == "Normalize":
        return normalize
    tensors = TensorFiles(stage.path, may_change=True)
    if stage.kind == "LayerNorm":
        return layer_norm(tensors, "norm", config["dimension"], _TORCH_EPSILON)
    sizes = config["in_features"], config["out_features"]
    activate = activation(config.get("activation_function", "torch.nn.Tanh"), stage.path)
    project = linear(tensors, "linear", *sizes)
    if not config.get("use_residual"):
        return lambda x: activate(project(x))
    residual = np.asarray if sizes[0] == sizes[1] else linear(tensors, "residual", *sizes)
    return lambda x: activate(project(x)) + residual(x)
