"""Holds what a model needs against what this machine has."""

import bisect
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from openllm import store
from openllm.backends import require_backend
from openllm.backends.gpu_support import usable_machine
from openllm.embedding import Kind
from openllm.engine.cache.budget import cache_budget
from openllm.forecast.checkpoints import survey_checkpoint
from openllm.forecast.gguf_files import survey_gguf
from openllm.forecast.survey import Survey, Variant
from openllm.llm.ollama import require_template
from openllm.llm.settings import LLMSettings
from openllm.machine.cpus import usable_cpus
from openllm.machine.devices import detect_machine
from openllm.machine.memory import available_memory, default_budget
from openllm.machine.speed import arithmetic_speed, memory_bandwidth
from openllm.store.folders import is_gguf
from openllm.store.preview import Preview, preview
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import MissingDependencyError, UnsupportedError
from openllm_core.json_files import clean_folder

Fit = Literal["yes", "shorter context", "barely", "experts on disk", "no"]

_USUAL_CONTEXTS = (2048, 8192, 32768)
_SHARE_REACHED = 0.8
"""Of the memory's and the processor's speed, by a step of the fused runner. `tools.bench limits` measures it."""


@attrs.frozen(kw_only=True)
class Choice:
    """One way to hold the weights, on this machine."""

    name: str
    weight_bytes: int
    active_bytes: int
    needed_bytes: Mapping[int, int]
    """All the memory for one request, by its length in tokens."""
    fits: Fit
    longest_context: int
    """What `start` would take, with the KV cache that it would get."""
    tokens_per_s: float | None
    """For one short request: made or, by a model that does not generate, read."""


@attrs.frozen(kw_only=True)
class Forecast:
    model_id: str
    model_type: str
    kind: Kind
    download_bytes: int
    num_weights: int
    num_active_weights: int
    context_length: int
    backend: str
    runner: str | None
    reason: str | None
    device: Literal["cpu", "gpu"]
    free_bytes: int
    num_threads: int
    bytes_per_s: float | None
    prompt_tokens_per_s: float | None
    choices: list[Choice]
    notes: list[str]


def forecast(model_id: str | None, **keywords: Any) -> Forecast:
    """The keywords are those of `LLM`. What would keep it from loading, memory apart, is raised here too."""
    settings = LLMSettings.read({"model_id": model_id, **keywords}, None, None, {}, has_own_loader=False)
    files = preview(settings.model_id, settings.model, with_others=not store.names_gguf(settings.model_id))
    files = attrs.evolve(files, model=attrs.evolve(files.model, path=clean_folder(files.model.path)))
    backend, survey = _survey(files, settings)
    engine, num_threads = settings.engine, settings.engine.threads or usable_cpus()
    free = available_memory() if survey.gpu_bytes is None else survey.gpu_bytes
    notes = [*survey.notes, *_obstacles(files, settings, backend)]
    is_on_cpu = survey.gpu_bytes is None
    if is_on_cpu and backend != "pt" and _has_gpu(backend, engine):
        is_on_cpu = False
        notes.append(f"The {backend} backend would use a GPU. The sizes are held against the main memory only.")

    bandwidth = reading = None
    if is_on_cpu:
        bandwidth = memory_bandwidth(num_threads)
        num_operations = 2 * max(1, survey.num_active_weights - survey.num_head_weights)
        reading = _SHARE_REACHED * arithmetic_speed(num_threads) / num_operations

    def choice(variant: Variant) -> Choice:
        writing = bandwidth and _SHARE_REACHED * bandwidth / max(1, variant.active_bytes)
        return _choice(variant, survey, engine, free, writing if survey.kind == "generates" else reading)

    return Forecast(
        model_id=files.model.model_id,
        model_type=survey.model_type,
        kind=survey.kind,
        download_bytes=files.download_bytes,
        num_weights=survey.num_weights,
        num_active_weights=survey.num_active_weights,
        context_length=survey.context_length,
        backend=backend,
        runner=survey.runner,
        reason=survey.reason,
        device="cpu" if survey.gpu_bytes is None else "gpu",
        free_bytes=free,
        num_threads=num_threads,
        bytes_per_s=bandwidth,
        prompt_tokens_per_s=reading,
        choices=[choice(variant) for variant in survey.variants],
        notes=notes,
    )


def _survey(files: Preview, settings: LLMSettings) -> tuple[str, Survey]:
    path = files.model.path
    try:
        settings.check_backend(path)
    except MissingDependencyError:
        if not is_gguf(path):  # For a GGUF file, it is one of the obstacles.
            raise
    backend = settings.backend_name(path)
    if not is_gguf(path):
        survey = survey_checkpoint(files, settings, backend)
        return backend if survey.kind == "generates" else "pt", survey
    survey = survey_gguf(files, settings.engine, backend)
    if survey.reason and settings.model.backend == "pt":
        raise UnsupportedError(f"The pt backend cannot run {path} ({survey.reason}): use --backend ggml.")
    return backend if survey.runner else "ggml", survey


def _has_gpu(backend: str, engine: EngineConfig) -> bool:
    try:
        require_backend(backend)
    except MissingDependencyError:
        return False
    return engine.device != ("cpu",) and bool(usable_machine(backend, detect_machine(), engine.device).gpus)


def _obstacles(files: Preview, settings: LLMSettings, backend: str) -> Iterator[str]:
    """What the user must see to before it runs, and which changes none of the figures."""
    try:
        require_backend(backend)
        if not settings.model.chat_template:
            require_template(files.model)
    except (MissingDependencyError, UnsupportedError) as error:
        yield str(error)


def _choice(variant: Variant, survey: Survey, engine: EngineConfig, free: int, speed: float | None) -> Choice:
    footprint, most = variant.footprint, survey.context_length
    room = cache_budget(engine, variant.held_bytes, None if survey.gpu_bytes is None else free - variant.held_bytes)
    longest = bisect.bisect(range(1, most + 1), room, key=footprint.cache_bytes)
    fits: Fit = "yes" if longest == most else "shorter context"
    # A cache of the default size shrinks to the memory that there is, and one of a given size does not.
    num_tokens = longest if engine.kv_cache_size else min(longest, _USUAL_CONTEXTS[0])
    # Only mapped weights may be larger than the memory, and then only by the experts that a token does not read.
    if not longest or (variant.active_bytes if survey.runner == "fused" else variant.held_bytes) > free:
        fits, longest, speed = "no", 0, None
    elif variant.held_bytes > free:
        fits, speed = "experts on disk", None
    elif survey.gpu_bytes is None and footprint.total(num_tokens) > default_budget():
        fits = "barely"
    lengths = [length for length in _USUAL_CONTEXTS if length < most and survey.kind == "generates"]
    return Choice(
        name=variant.name,
        weight_bytes=footprint.weights,
        active_bytes=variant.active_bytes,
        needed_bytes={length: footprint.total(length) for length in (*lengths, most)},
        fits=fits,
        longest_context=longest,
        tokens_per_s=speed,
    )
