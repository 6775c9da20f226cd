"""Surveys a folder of which only the configs need be there. torch is imported only if the model would need it."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from openllm.backends.gpu_support import for_torch
from openllm.embedding import choose
from openllm.embedding.recipe import Recipe, kind_of, read_recipe
from openllm.forecast.survey import Survey, Variant
from openllm.llm.encoders import check_alone
from openllm.llm.footprint import (
    Footprint,
    embedder_footprint,
    embedder_weight_bytes,
    estimate_footprint,
    fused_footprint,
    with_tower,
)
from openllm.llm.settings import LLMSettings
from openllm.models.config_values import asked_length
from openllm.models.description import Architecture
from openllm.models.encoders.family import TextEncoder
from openllm.runners.choose import check_fusable, unless_forced
from openllm.runners.fused.load import read_fusable
from openllm.runners.fused.sizes import WeightBytes, encoder_weight_bytes, folder_weight_bytes, num_weights
from openllm.store.preview import Preview
from openllm.weights.quantized_config import AT_LOAD, METHODS, checkpoint_method
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

_EXPERTS_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_topk")


def survey_checkpoint(files: Preview, settings: LLMSettings, backend: str) -> Survey:
    folder, is_trusted = files.model.path, settings.model.trust_remote_code
    if kind_of(folder) != "generates":
        return _survey_encoder(files, settings)
    engines, wanted, reason = _engines(folder, settings, backend), settings.engine.runner, None
    if backend == "pt" and wanted in ("auto", "fused"):
        try:
            check_fusable(engine := next(iter(engines.values())))
            return _survey_fused(files, read_fusable(folder, engine, trust_remote_code=is_trusted), engines)
        except UnsupportedError as error:
            reason = unless_forced("fused", wanted, error)
    return _survey_on_torch(files, engines, is_trusted, reason, is_on_pt=backend == "pt")


def _engines(folder: Path, settings: LLMSettings, backend: str) -> dict[str, EngineConfig]:
    """By the variant's name: the settings as they are, and with each value of --quantize that the backend takes."""
    given = settings.engine
    engines = {given.quantize or checkpoint_method(folder) or "default": given}
    for quantize in () if given.quantize else AT_LOAD:
        engine, model = given.updated(quantize=quantize), settings.model.updated(backend=backend)
        with contextlib.suppress(UnsupportedError):
            attrs.evolve(settings, engine=engine, model=model).check_backend(folder)
            engines[quantize] = engine
    device = "cpu" if given.runner == "fused" and not given.device else for_torch(given).device
    return {name: engine.updated(device=device) for name, engine in engines.items()}


def _survey_fused(files: Preview, architecture: Architecture, engines: Mapping[str, EngineConfig]) -> Survey:
    folder = files.model.path
    sizes = {
        name: folder_weight_bytes(folder, architecture, each, files.weight_bytes) for name, each in engines.items()
    }
    model_type = read_json(folder / "config.json")["model_type"]
    survey = survey_architecture(architecture, model_type, next(iter(engines.values())), sizes)
    variants = [
        each._replace(footprint=with_tower(each.footprint, folder, engines[each.name])) for each in survey.variants
    ]
    return attrs.evolve(survey, variants=variants)


def survey_architecture(
    architecture: Architecture, model_type: str, engine: EngineConfig, sizes: Mapping[str, WeightBytes]
) -> Survey:
    counts = num_weights(architecture)
    return Survey(
        model_type=model_type,
        runner="fused",
        num_weights=counts.total,
        num_active_weights=counts.active,
        num_head_weights=architecture.vocab_size * architecture.hidden_size,
        context_length=asked_length(engine.max_model_len, architecture.context_length),
        variants=[
            Variant(name, fused_footprint(architecture, each.total, engine), each.matrices, each.active)
            for name, each in sizes.items()
        ],
    )


def _survey_on_torch(
    files: Preview, engines: Mapping[str, EngineConfig], is_trusted: bool, reason: str | None, *, is_on_pt: bool
) -> Survey:
    from openllm.runners.paged.runner import check_pageable
    from openllm.runners.pytorch.devices import choose_dtype, gpu_allowance, select_gpus, visible_gpus
    from openllm.runners.pytorch.limits import context_length
    from openllm.runners.pytorch.model import empty_model, loading
    from openllm.runners.pytorch.weights import held_bytes, stays_quantized, stored_quantization

    folder, engine = files.model.path, next(iter(engines.values()))
    model, gpus = empty_model(folder, is_trusted), select_gpus(engine.device, visible_gpus())
    stored_dtype: Any = model.config.dtype
    runner, notes = "plain" if is_on_pt else None, []
    if is_on_pt and engine.runner != "plain":
        try:
            check_pageable(model, engine)
            runner = "paged"
            notes.append("It goes to the plain runner if it fails the paged runner's trial, which needs the weights.")
        except UnsupportedError as error:
            reason = "; ".join(filter(None, (reason, unless_forced("paged", engine.runner, error))))
    with loading(folder):
        is_as_stored = checkpoint_method(folder) in METHODS or (
            checkpoint_method(folder) is not None
            and (not is_on_pt or stays_quantized(stored_quantization(model.config, may_use_hub_kernels=is_trusted)))
        )
    num_in_table, is_tied = _table_of(model)
    num_in_products = model.num_parameters() - (0 if is_tied else num_in_table)
    num_active = num_in_products - _num_idle_weights(model)

    def variant(name: str, quantize: str | None) -> Variant:
        dtype = choose_dtype(engine.dtype, stored_dtype, as_stored=bool(gpus or quantize))
        peak = kept = files.weight_bytes if is_as_stored else held_bytes(model, dtype, quantize, on_gpu=bool(gpus))
        read = kept * num_in_products / model.num_parameters()
        if quantize and not gpus:  # The floats may all be held at first. In the end only the table is.
            kept = held_bytes(model, stored_dtype, quantize, on_gpu=False)
            read = kept - 4 * num_in_table
        return Variant(name, _footprint(files, engine, kept), int(peak), int(read * num_active / num_in_products))

    return Survey(
        model_type=model.config.model_type,
        runner=runner,
        reason=reason,
        num_weights=model.num_parameters(),
        num_active_weights=num_active,
        num_head_weights=num_in_table,
        context_length=context_length(model.config, engine.max_model_len),
        variants=[variant(name, name if name in AT_LOAD else None) for name in engines],
        gpu_bytes=sum(gpu_allowance(gpus, engine).values()) if gpus else None,
        notes=notes,
    )


def _survey_encoder(files: Preview, settings: LLMSettings) -> Survey:
    check_alone(files.model.path, settings)
    recipe, engine = read_recipe(files.model.path), choose.placed(settings.engine)
    try:
        backbone, _ = choose.read_fusable(recipe, engine, trust_remote_code=settings.model.trust_remote_code)
    except UnsupportedError as error:
        return _survey_encoder_on_torch(files, settings, recipe, unless_forced("fused", engine.runner, error))

    def variant(name: str, each: EngineConfig) -> Variant:
        sizes = embedder_weight_bytes(recipe.transformer_path, backbone, each, files.weight_bytes)
        footprint = embedder_footprint(recipe, backbone, each, files.weight_bytes)
        return Variant(name, footprint, sizes.matrices, sizes.active)

    method = checkpoint_method(recipe.transformer_path)
    variants = [variant(engine.quantize or method or "default", engine)]
    variants += [] if engine.quantize or method else [variant("int8", engine.updated(quantize="int8"))]
    counts = (
        encoder_weight_bytes(backbone, EngineConfig(), 1)
        if isinstance(backbone, TextEncoder)
        else num_weights(backbone)
    )
    return Survey(
        model_type=recipe.config["model_type"],
        kind=kind_of(files.model.path),
        runner="fused",
        num_weights=counts.total,
        num_active_weights=counts.active,
        context_length=variants[0].footprint.context_length,
        variants=variants,
    )


def _survey_encoder_on_torch(files: Preview, settings: LLMSettings, recipe: Recipe, reason: str) -> Survey:
    import transformers

    from openllm.runners.pytorch.devices import choose_dtype, gpu_allowance, select_gpus, visible_gpus
    from openllm.runners.pytorch.limits import context_length
    from openllm.runners.pytorch.model import empty_model

    folder = files.model.path
    gpus = select_gpus(for_torch(settings.engine).device, visible_gpus())
    model = empty_model(recipe.transformer_path, settings.model.trust_remote_code, transformers.AutoModel)
    stored_dtype: Any = model.config.dtype
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    total = sum(weight.numel() for weight in encoder.parameters())
    num_bytes = total * choose_dtype("auto", stored_dtype, as_stored=bool(gpus)).itemsize
    by_tokenizer = read_json(recipe.transformer_path / "tokenizer_config.json").get("model_max_length") or math.inf
    return Survey(
        model_type=model.config.model_type,
        kind=kind_of(folder),
        runner=None,
        reason=None if gpus else reason,
        num_weights=total,
        num_active_weights=total - _table_of(model)[0],
        context_length=recipe.max_length or int(min(by_tokenizer, context_length(model.config, None))),
        variants=[Variant("default", _footprint(files, settings.engine, num_bytes), num_bytes, num_bytes)],
        gpu_bytes=sum(gpu_allowance(gpus, settings.engine).values()) if gpus else None,
    )


def _footprint(files: Preview, engine: EngineConfig, num_bytes: float) -> Footprint:
    """With the model's own classes at hand, the weights are counted as the loader counts them."""
    footprint = estimate_footprint(files.model.path, engine.updated(runner="plain"), files.weight_bytes)
    return attrs.evolve(footprint, weights=int(num_bytes))


def _table_of(model: Any) -> tuple[int, bool]:
    """The weights in its table of embeddings, and whether that is its head too."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    return table.weight.numel(), head is not None and head.weight is table.weight


def _num_idle_weights(model: Any) -> int:
    """Those of the experts that a token passes by."""
    text = model.config.get_text_config()
    num_chosen = next((count for name in _EXPERTS_CHOSEN if isinstance(count := getattr(text, name, None), int)), None)
    stacks = [weight for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
    return int(sum(weight.numel() * (1 - num_chosen / len(weight)) for weight in stacks)) if num_chosen else 0
