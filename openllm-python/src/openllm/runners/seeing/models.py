"""The transformers model that sees, and the copies of its modules on which sequences run."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from openllm.runners.pytorch.clone import clone_sharing_weights
from openllm.runners.pytorch.hub_kernels import hub_kernels_allowed
from openllm.runners.pytorch.model import load_transformers_model
from openllm.runners.seeing.features import Features
from openllm.runners.seeing.generation import Generation
from openllm.runners.seeing.pieces import make_pausable
from openllm.runners.step import Chunk
from openllm.weights.adapters import Adapter
from openllm_core.backend import ModelSpec
from openllm_core.imports import import_optional

logger = logging.getLogger("openllm")

_MAX_IDLE = 4


class Running(NamedTuple):
    generation: Generation
    model: Any
    adapter: str | None

    def run(self, chunk: Chunk) -> NDArray[np.float32]:
        return self.generation.append(chunk.token_ids)[len(chunk.token_ids) - chunk.num_logits :].numpy()


class Models:
    """A copy shares the weights, and serves one sequence at a time, so nothing that it keeps can reach another."""

    def __init__(self, spec: ModelSpec, adapters: Mapping[str, Adapter], loaded: Any) -> None:
        """If `loaded` is None, the model is loaded for the first sequence."""
        self._spec = spec
        self._adapters = adapters
        self._originals: dict[str | None, Any] = {} if loaded is None else {None: clone_sharing_weights(loaded)}
        """By adapter. They never run, so they can be copied at any time."""
        self._idle: defaultdict[str | None, list[Any]] = defaultdict(list)
        self._lock = threading.Lock()
        self._features = Features()
        self._has_run = False

    def start(self, chunk: Chunk, inputs: Mapping[str, Any], salt: bytes) -> tuple[Running, NDArray[np.float32]]:
        """Compute a chunk that holds the whole prompt, and perhaps the start of its output."""
        model, output = self._borrow(chunk.adapter), chunk.token_ids[chunk.num_prompt_tokens :]
        holder = model.base_model
        if hasattr(type(holder), "get_image_features"):
            vars(holder).pop("get_image_features", None)
            owner = repr((salt, chunk.adapter)).encode()
            holder.get_image_features = self._features.remembering(holder.get_image_features, owner)
        # Some kernels are fetched at the first pass.
        with contextlib.nullcontext() if self._has_run else hub_kernels_allowed(self._spec.trust_remote_code):
            generation = Generation(model, inputs)
            rows = generation.read_prompt(max(0, chunk.num_logits - len(output)))
        self._has_run = True
        if output:
            rows = torch.cat([rows, generation.append(output)])
        return Running(generation, model, chunk.adapter), rows[len(rows) - chunk.num_logits :].numpy()

    def end(self, running: Running) -> None:
        if len(idle := self._idle[running.adapter]) < _MAX_IDLE:
            idle.append(running.model)

    def _borrow(self, adapter: str | None) -> Any:
        with self._lock:
            if self._idle[adapter]:
                return self._idle[adapter].pop()
            model = clone_sharing_weights(self._original(adapter))
        make_pausable(model)
        return model

    def _original(self, adapter: str | None) -> Any:
        if adapter not in self._originals:
            self._originals[adapter] = self._load() if adapter is None else self._adapted(self._adapters[adapter])
        return self._originals[adapter]

    def _load(self) -> Any:
        logger.info("Loading the model in transformers too, for the requests that hold images.")
        with self._spec.files.reading():
            return load_transformers_model(self._spec, with_tower=True)

    def _adapted(self, adapter: Adapter) -> Any:
        model = self._original(None)
        with hub_kernels_allowed(self._spec.trust_remote_code):  # PEFT imports bitsandbytes.
            import_optional("peft")
            from openllm.runners.plain.peft_adapters import adapt

            return adapt(model, adapter).get_base_model()
