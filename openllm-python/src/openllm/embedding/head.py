"""From hidden states to one vector for each input: pooling, then dense layers and normalisation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from openllm.embedding.recipe import Stage, read_json, unsupported

_Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _weighted_mean(hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return _weighted_sum(hidden, weights) / weights.sum(1, keepdim=True)


def _weighted_sum(hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (weights[:, None].float() @ hidden)[:, 0]


def _ranks(mask: torch.Tensor) -> torch.Tensor:
    """1, 2, 3, ... at the real tokens, and 0 elsewhere."""
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def _pick(hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return hidden.take_along_dim(positions[:, None, None], dim=1)[:, 0]


# Each mode's name, its flag in older files, and its function, in the order in which the flags' vectors are joined.
_POOLS: dict[str, tuple[str, _Pool]] = {
    "cls": ("cls_token", lambda hidden, mask: _pick(hidden, mask.int().argmax(1))),
    "max": ("max_tokens", lambda hidden, mask: hidden.masked_fill(~mask[..., None], -torch.inf).amax(1)),
    "mean": ("mean_tokens", _weighted_mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda hidden, mask: _weighted_sum(hidden, mask) / mask.sum(1, keepdim=True).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda hidden, mask: _weighted_mean(hidden, _ranks(mask))),
    "lasttoken": ("lasttoken", lambda hidden, mask: _pick(hidden, _ranks(mask).argmax(1))),
}


class Head(torch.nn.Module):
    def __init__(self, stages: tuple[Stage, ...], default_mode: str) -> None:
        """A checkpoint with no stages is pooled by `default_mode`."""
        super().__init__()
        if stages and stages[0].kind != "Pooling":
            raise unsupported(stages[0].path, f"it has a {stages[0].kind} module where pooling belongs")
        config = _read_config(stages[0]) if stages else {"pooling_mode": default_mode}
        flagged = [mode for mode, (flag, _) in _POOLS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self._pools = [_POOLS[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)]
        self._layers = torch.nn.Sequential(*(_layer(stage) for stage in stages[1:] if stage.kind != "Dropout"))
        self.includes_prompt = bool(config.get("include_prompt", True))
        self.normalizes = bool(stages) and stages[-1].kind == "Normalize"

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor, num_prompt_tokens: list[int]) -> torch.Tensor:
        if any(num_prompt_tokens):
            mask = _ranks(mask) > torch.tensor(num_prompt_tokens, device=mask.device)[:, None]
        vectors: torch.Tensor = self._layers(torch.cat([pool(hidden, mask) for pool in self._pools], dim=-1))
        return vectors


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


class _LayerNorm(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(config["dimension"])

    def forward(self, vectors: torch.Tensor) -> Any:
        return self.norm(vectors)


class _Dense(torch.nn.Module):
    def __init__(self, config: dict[str, Any], path: Path) -> None:
        super().__init__()
        num_in, num_out = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(num_in, num_out, bias=config.get("bias", True))
        self.activation_function = activation(config.get("activation_function", "torch.nn.Tanh"), path)
        self.residual: torch.nn.Module | None = None
        if config.get("use_residual"):
            self.residual = torch.nn.Identity() if num_in == num_out else torch.nn.Linear(num_in, num_out, bias=False)

    def forward(self, vectors: torch.Tensor) -> Any:
        output = self.activation_function(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


def activation(dotted_name: str, path: Path) -> torch.nn.Module:
    """One of torch's own modules. The name comes from the checkpoint, so it is looked up and never imported."""
    found = getattr(torch.nn, dotted_name.rpartition(".")[2], None)
    if not (dotted_name.startswith("torch.nn.") and isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise unsupported(path, f"its activation {dotted_name} is not one of torch's")
    return found()


def _read_config(stage: Stage) -> dict[str, Any]:
    config: dict[str, Any] = read_json(stage.path / "config.json", {})
    if not config and stage.kind != "Normalize":
        raise FileNotFoundError(f"{stage.path / 'config.json'} is missing")
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding"}:
        raise unsupported(stage.path, "it works on something other than the pooled vector")
    return config


def _layer(stage: Stage) -> torch.nn.Module:
    if stage.kind not in ("Normalize", "Dense", "LayerNorm"):
        raise unsupported(stage.path, f"it is a {stage.kind} module")
    config = _read_config(stage)
    if stage.kind == "Normalize":
        return _Normalize()
    layer = _Dense(config, stage.path) if stage.kind == "Dense" else _LayerNorm(config)
    if (stage.path / "model.safetensors").is_file():
        layer.load_state_dict(load_file(stage.path / "model.safetensors"))
    else:
        layer.load_state_dict(torch.load(stage.path / "pytorch_model.bin", map_location="cpu", weights_only=True))
    return layer
