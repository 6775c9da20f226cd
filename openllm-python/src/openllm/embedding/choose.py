"""Puts a model on the fused kernels if they compute it rightly, and otherwise on transformers."""

import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

import attrs

from openllm.backends.gpu_support import for_torch
from openllm.embedding.on_decoder import DecoderTransformer
from openllm.embedding.on_encoder import EncoderTransformer
from openllm.embedding.recipe import Recipe, read_recipe
from openllm.embedding.scoring import Scorer
from openllm.embedding.transformer import Task, Transformer
from openllm.machine.gpus import is_named
from openllm.models.description import Architecture
from openllm.models.encoders.family import Classifier, TextEncoder
from openllm.models.encoders.reading import read_backbone, read_classifier
from openllm.runners.choose import check_fusable, unless_forced
from openllm.runners.fused.load import load_headless
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.quantized_config import checkpoint_method
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")


class Fusable(NamedTuple):
    backbone: Architecture | TextEncoder
    classifier: Classifier | None


def placed(engine: EngineConfig) -> EngineConfig:
    """With the device on which it will run."""
    is_for_cpu = engine.runner == "fused" and not is_named(engine.device)
    return engine.updated(device="cpu") if is_for_cpu else for_torch(engine)


def find_fusable(folder: Path, engine: EngineConfig, *, trust_remote_code: bool = False) -> Fusable | None:
    with contextlib.suppress(UnsupportedError):
        return read_fusable(read_recipe(folder), placed(engine), trust_remote_code=trust_remote_code)
    return None


def read_fusable(recipe: Recipe, engine: EngineConfig, *, trust_remote_code: bool) -> Fusable:
    """From the configs alone, for an engine that is `placed`. An `UnsupportedError` says why it is not fusable."""
    if engine.runner not in ("auto", "fused"):
        raise UnsupportedError(f"runner is {engine.runner}")
    check_fusable(engine)
    folder, scores = recipe.transformer_path, recipe.is_cross_encoder
    stored, file = FolderCheckpoint(folder).config, folder / "config.json"
    # Such code often makes a decoder attend both ways, and no field need say so.
    if trust_remote_code and stored.get("auto_map"):
        raise UnsupportedError("with --trust-remote-code, the checkpoint's own code computes it")
    backbone, classifier = read_backbone(stored, file), read_classifier(stored, file) if scores else None
    if isinstance(backbone, TextEncoder):
        if method := checkpoint_method(folder):
            raise UnsupportedError(f"its weights are quantised by {method}")
        if classifier and classifier.pooling == "lasttoken":
            raise UnsupportedError("it attends both ways, and is scored by its last token")
    return Fusable(backbone, classifier)


def load_transformer(
    files: ModelFiles, recipe: Recipe, engine: EngineConfig, task: Task, trust_remote_code: bool
) -> Transformer:
    engine, role = placed(engine), "reranker" if task == "score" else "embedding model"
    try:
        transformer = _load_fused(files, recipe, engine, task, trust_remote_code)
    except UnsupportedError as error:
        reason = unless_forced("fused", engine.runner, error)
    else:
        logger.info("The %s runs on the fused runner.", role)
        return transformer

    from openllm.embedding.on_torch import TorchTransformer  # Only now: torch takes seconds and hundreds of megabytes.

    transformer = TorchTransformer(recipe, engine, task, trust_remote_code)
    if engine.quantize or (engine.runner == "auto" and engine.device == ("cpu",)):
        cost = "is not quantised" if engine.quantize else "is slower"
        logger.warning("The %s runs on transformers, where it %s (%s).", role, cost, reason)
    return transformer


def _load_fused(files: ModelFiles, recipe: Recipe, engine: EngineConfig, task: Task, is_trusted: bool) -> Transformer:
    files = attrs.evolve(files, path=recipe.transformer_path)
    backbone, classifier = read_fusable(recipe, engine, trust_remote_code=is_trusted)
    transformer: Transformer
    if isinstance(backbone, TextEncoder):
        scores_first = task == "score" and classifier is not None and classifier.pooling == "cls"
        transformer = EncoderTransformer(backbone, files, engine, firsts_only=scores_first or task == "first state")
    else:
        may_chat = not recipe.stages and recipe.class_name.endswith(("CausalLM", "ConditionalGeneration"))
        runner = load_headless(files, backbone, engine, may_chat=may_chat)
        transformer = DecoderTransformer(runner, engine, wants_all=task in ("states", "first state"))
    return Scorer(transformer, classifier, backbone, files.path) if classifier and task == "score" else transformer
