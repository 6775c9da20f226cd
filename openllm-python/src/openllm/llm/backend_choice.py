"""Which backend runs a model, and its refusals, before any weights are downloaded."""

from pathlib import Path

import attrs

from openllm import store
from openllm.backends import default_backend, require_backend
from openllm.backends.gpu_support import usable_machine
from openllm.backends.preflight import check_checkpoint, check_options
from openllm.llm.setup import Setup
from openllm.machine.devices import detect_machine
from openllm_core.exceptions import UnsupportedError


@attrs.frozen
class BackendChoice:
    _setup: Setup
    _has_own_loader: bool

    def name(self, path: Path | None) -> str:
        """`path` is the model's, if that is known yet."""
        if self._setup.model.backend:
            return self._setup.model.backend
        if path is None and store.names_gguf(self._setup.model_id):
            return "ggml"
        name = default_backend(path, "pt" if self._has_own_loader else self._setup.config.default_implementation())
        return "pt" if name == "vllm" and not self._suits_vllm(path) else name

    def check(self, path: Path | None = None) -> None:
        self._check(self.name(path), path)

    def _suits_vllm(self, path: Path | None) -> bool:
        """Keywords for a loader are meant for transformers', unless vllm was asked for by name."""
        setup = self._setup
        try:
            self._check("vllm", path)
        except UnsupportedError:
            return False
        if setup.loader_kwargs or setup.engine.device == ("cpu",) or setup.engine.quantize == "int4":
            return False
        machine = detect_machine()
        return not machine.gpus or bool(usable_machine("vllm", machine, ()).gpus)

    def _check(self, name: str, path: Path | None) -> None:
        setup = self._setup
        others = {
            "draft_model": setup.model.draft_model,
            "adapter_map": setup.model.adapter_map,
            "load_model": self._has_own_loader,
            "device_map" if "device_map" in setup.loader_kwargs else "import_kwargs": setup.loader_kwargs,
        }
        check_options(name, setup.engine, [option for option, value in others.items() if value])
        if path is not None:
            check_checkpoint(name, path, setup.engine, has_own_loader=self._has_own_loader)
            # A loader or its keywords may change what the config says.
            if name == "pt" and not (self._has_own_loader or setup.loader_kwargs):
                from openllm.backends.pt.preflight import check_for_pt  # It brings NumPy.

                check_for_pt(path, setup.engine, trust_remote_code=setup.model.trust_remote_code)
        require_backend(name)  # Last: nobody should compile a package only to hear that it will not do.
