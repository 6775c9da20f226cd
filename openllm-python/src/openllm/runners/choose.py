"""Picks the fastest runner that computes a model rightly."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from openllm.runners.fused import load_fused
from openllm.runners.seeing.checkpoints import loads_to_see
from openllm.runners.seeing.runner import SeeingRunner
from openllm.runners.step import Runner
from openllm.store.folders import is_gguf
from openllm.weights.adapters import Adapter
from openllm_core.backend import ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError

logger = logging.getLogger("openllm")

_OUTSIDE_THE_TEXT_CLASS = re.compile(r"\.(language_model|visual|vision_\w+)\.")


class Chosen(NamedTuple):
    name: str
    runner: Runner
    model: Any = None
    """The transformers model, if the runner needed one."""
    reason: str | None = None
    """Why no faster runner would do."""
    needs_images: bool = False
    """Whether the model cannot continue a text without one."""


def choose_runner(spec: ModelSpec, adapters: Mapping[str, Adapter], role: str = "model") -> Chosen:
    chosen = _load(spec, adapters, with_tower=role == "model")
    is_a_fall = chosen.reason is not None and spec.engine.runner == "auto" and chosen.model.device.type == "cpu"
    if is_a_fall:
        logger.warning("The %s runs on the %s runner, which is slower (%s).", role, chosen.name, chosen.reason)
    else:
        reason = f" ({chosen.reason})" if chosen.reason else ""
        logger.info("The %s runs on the %s runner%s.", role, chosen.name, reason)
    return chosen


def with_images(chosen: Chosen, spec: ModelSpec, adapters: Mapping[str, Adapter]) -> Runner:
    """Its runner, and transformers beside it if the model has a tower that the runner does not compute."""
    if chosen.runner.image_reader or not loads_to_see(spec):
        return chosen.runner
    if chosen.model is None:
        return SeeingRunner(chosen.runner, spec, adapters, None)
    from openllm.runners.pytorch.model import has_tower

    if has_tower(chosen.model):
        return SeeingRunner(chosen.runner, spec, adapters, chosen.model)
    return chosen.runner if spec.load_model else SeeingRunner(chosen.runner, spec, adapters, None)


def _load(spec: ModelSpec, adapters: Mapping[str, Adapter], *, with_tower: bool) -> Chosen:
    wanted, reason = spec.engine.runner, None
    if wanted in ("auto", "fused") or is_gguf(spec.files.path):
        try:
            return Chosen("fused", _load_fused(spec, adapters, with_tower=with_tower))
        except UnsupportedError as error:
            if is_gguf(spec.files.path):
                message = (
                    f"The pt backend has only the fused runner for {spec.files.path}, which cannot run it: {error}."
                )
                raise UnsupportedError(message, param=error.param or "model") from None
            reason = unless_forced("fused", wanted, error)

    # Imported only now: torch and transformers take seconds and hundreds of megabytes.
    from openllm.runners.paged.runner import load_paged
    from openllm.runners.plain.runner import load_plain
    from openllm.runners.pytorch.hub_kernels import hub_kernels_allowed
    from openllm.runners.pytorch.model import load_transformers_model, load_with_tower_if_able, needs_images

    takes_images = loads_to_see(spec)
    # An adapter names its layers as in the class that it was trained on, which for some models is that of the text.
    adapters_fit = all(any(map(_OUTSIDE_THE_TEXT_CLASS.search, each.weight_shapes)) for each in adapters.values())
    load = load_with_tower_if_able if with_tower and takes_images and adapters_fit else load_transformers_model
    model = load(spec)
    if needs_images(model):
        from openllm.runners.seeing.no_text import NoTextRunner

        if not takes_images:
            raise ModelLoadError(f"{spec.files.path} answers only about images, and has no preprocessor_config.json.")
        unless_forced("paged", wanted, UnsupportedError("it answers only about images"))
        return Chosen("plain", NoTextRunner(model, spec.engine), model, needs_images=True)
    with hub_kernels_allowed(spec.trust_remote_code):  # Some are fetched at the first pass, which is the trial.
        if wanted != "plain":
            try:
                return Chosen("paged", load_paged(model, spec, adapters), model, reason)
            except UnsupportedError as error:
                reason = "; ".join(filter(None, (reason, unless_forced("paged", wanted, error))))
        return Chosen("plain", load_plain(model, spec, adapters), model, reason)


def unless_forced(name: str, wanted: str, error: UnsupportedError) -> str:
    reason = str(error).rstrip(".")
    if wanted == name:
        message = f"The {name} runner cannot run this model: {reason}. Leave runner at auto."
        raise UnsupportedError(message, param=error.param or "runner") from None
    return f"not {name}: {reason}"


def _load_fused(spec: ModelSpec, adapters: Mapping[str, Adapter], *, with_tower: bool) -> Runner:
    if spec.load_model is not None:
        raise UnsupportedError("load_model is overridden")
    if spec.loader_kwargs:
        raise UnsupportedError(f"{min(spec.loader_kwargs)} is an option of transformers")
    check_fusable(spec.engine)
    return load_fused(
        spec.files, spec.engine, adapters, trust_remote_code=spec.trust_remote_code, with_tower=with_tower
    )


def check_fusable(engine: EngineConfig) -> None:
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if getattr(engine, name) not in (None, 1):
            raise UnsupportedError(f"{name} asks for GPUs")
    if engine.device not in ((), ("cpu",)):  # The backend has made it `all` if there is a GPU to use.
        raise UnsupportedError("it is for the CPU, and a GPU is chosen")
