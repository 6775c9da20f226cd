"""Brings an offered model into memory, and takes it out again. All of it blocks."""

import contextlib
import gc
import logging
import sys
import threading

from openllm.llm.llm import LLM, traits_of
from openllm.log_names import naming_model
from openllm.machine.heap import trim_heap
from openllm.server.catalog.offers import OfferedModel
from openllm.server.process.loading import find_class
from openllm.store import entries
from openllm.store.importing import find_on_disk
from openllm_core.exceptions import ModelLoadError, OpenLLMException

logger = logging.getLogger("openllm.server")

_transformers_lock = threading.Lock()
"""transformers changes the defaults of all torch while it loads a model, so it loads one at a time."""


def new_llm(model: OfferedModel) -> LLM:
    if model.problem:
        raise ModelLoadError(model.problem)
    # The `LLM` would download again what is gone or damaged.
    if not model.path.exists():
        raise ModelLoadError(f"{model.path} has been deleted.")
    if "model_version" in model.keywords and (entry := entries.find(model.tag)):
        entry.check()
    return find_class(model.llm_class)(**model.keywords)


def needed_tags(model: OfferedModel) -> set[str]:
    """Of the versions that a load would read now."""
    tags = {model.tag}
    if draft := model.keywords.get("draft_model"):
        with contextlib.suppress(OpenLLMException):
            tags.add(find_on_disk(draft).tag)
    return tags


def load(model: OfferedModel) -> LLM:
    try:
        with naming_model(model.name):
            return _load(model)
    except Exception:
        raise
    except BaseException as error:  # A panic in a Rust library, or a `sys.exit` in a model's own code.
        raise RuntimeError(repr(error)) from error
    finally:
        trim_heap()  # Of what packing and parsing needed only for a moment.


def _load(model: OfferedModel) -> LLM:
    with contextlib.ExitStack() as undo:
        llm = undo.enter_context(new_llm(model))
        # A subclass's import hook makes a tag of its own.
        if not model.llm_class and llm.ensure_pretrained_exists().tag != model.tag:
            raise ModelLoadError(f"{model.model_id} no longer holds the files that were offered: ask again.")
        with contextlib.nullcontext() if model.is_fused else _transformers_lock:
            llm.load()
        if llm.supports_generation:
            traits_of(llm).sees()  # The first answer may be slow, and the event loop asks next.
        undo.pop_all()
    if model.is_fused and llm.runner_name != "fused":
        logger.warning("Its share of the budget was worked out for the fused runner, and it may take more.")
    return llm


def give_memory_back() -> None:
    """Of the models that have been closed."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and (cuda := getattr(torch, "cuda", None)):
        cuda.empty_cache()
    trim_heap()
