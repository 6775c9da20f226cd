"""Where a model's files lie, and what they say of it before any weights load."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openllm import store
from openllm.backends import require_backend
from openllm.backends.preflight import is_gguf
from openllm.library.backend_choice import BackendChoice
from openllm.library.once import Once
from openllm.library.setup import Setup
from openllm_core.backend import ModelFiles
from openllm_core.configuration import LLMConfig
from openllm_core.json_files import read_json

if TYPE_CHECKING:
    from openllm.backends.ggml.tokenizer import GgufTokenizer

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Files:
    def __init__(
        self, setup: Setup, import_model: Callable[..., Any] | None, *, variant: str, has_own_loader: bool
    ) -> None:
        """What a subclass's own `import_model` stores is tagged with its `variant`, apart from the original."""
        self.setup = setup
        self._import_model = import_model
        self._variant = variant if import_model else None
        self._wanted: dict[str, Any] = {
            "model_version": setup.model.model_version,
            "serialisation": setup.model.serialisation,
            "trust_remote_code": setup.model.trust_remote_code,
        }
        self._backend = BackendChoice(setup, has_own_loader)
        self._gguf_tokenizer: Once[GgufTokenizer] = Once()
        self._stored = Once[store.StoredModel]()
        self._config = Once[LLMConfig]()
        self._adapter_paths = Once[Mapping[str, Path]]()

    def tag(self) -> str:
        if stored := self._stored.value:
            return stored.tag
        return store.make_tag(self.setup.model_id, variant=self._variant, **self._wanted)

    def stored(self) -> store.StoredModel:
        return self._stored.get(self._find)

    def backend_name(self) -> str:
        stored = self._stored.value
        return self._backend.name(stored.path if stored else None)

    def gguf_tokenizer(self) -> "GgufTokenizer | None":
        if not is_gguf(path := self.stored().path):
            return None
        require_backend("ggml")
        from openllm.backends.ggml.tokenizer import GgufTokenizer

        return self._gguf_tokenizer.get(lambda: GgufTokenizer(path))

    def store_as(self, model_id: str, tag: str) -> store.StoredModel:
        return store.import_model(model_id, tag, **self._wanted)

    def of(self, model_id: str) -> ModelFiles:
        """The files of this model, or of one that works beside it."""
        if model_id == self.setup.model_id:
            return self.stored().files
        return store.resolve(model_id, trust_remote_code=self.setup.model.trust_remote_code).files

    def config(self) -> LLMConfig:
        """With the checkpoint's defaults once its files are here: looking at a config starts no download."""
        if self._stored.value is None and (self._import_model or not Path(self.setup.model_id).is_dir()):
            return self.setup.config
        return self._config.get(self._read_config)

    def adapter_paths(self) -> Mapping[str, Path]:
        named = self.setup.model.adapter_map.items()
        return self._adapter_paths.get(lambda: {name: store.resolve_adapter(source) for source, name in named})

    def adapter_types(self) -> dict[str, str]:
        return dict(self._adapter_types)

    def generates(self) -> bool:
        return not self._is_cross_encoder and not self._is_embedder

    def embedding_model_id(self) -> str:
        return self.setup.model.embedding_model or (
            self.setup.model_id if self._is_embedder else DEFAULT_EMBEDDING_MODEL
        )

    def rerank_model_id(self) -> str | None:
        return self.setup.model.rerank_model or (self.setup.model_id if self._is_cross_encoder else None)

    @functools.cached_property
    def model_config(self) -> Mapping[str, Any]:
        return read_json(self.stored().path / "config.json")

    @functools.cached_property
    def _adapter_types(self) -> Mapping[str, str]:
        configs = {name: read_json(path / "adapter_config.json") for name, path in self.adapter_paths().items()}
        return {name: str(config.get("peft_type")).lower() for name, config in configs.items()}

    @functools.cached_property
    def _is_cross_encoder(self) -> bool:
        return any(name.endswith("SequenceClassification") for name in self.model_config.get("architectures") or ())

    @functools.cached_property
    def _is_embedder(self) -> bool:
        from openllm.embedding import is_embedding_model

        return not self._is_cross_encoder and is_embedding_model(self.stored().path)

    def _read_config(self) -> LLMConfig:
        gguf = self.gguf_tokenizer()
        return self.setup.config.with_checkpoint(self.stored().path, gguf.generation_defaults() if gguf else None)

    def _find(self) -> store.StoredModel:
        self._backend.check()
        model_id = self.setup.model_id
        if self._import_model is None:
            stored = store.resolve(model_id, vet=self._backend.check, **self._wanted)
        else:
            keywords = {"trust_remote_code": self.setup.model.trust_remote_code, **self.setup.loader_kwargs}
            stored = store.import_with(functools.partial(self._import_model, **keywords), model_id, self.tag())
        self._backend.check(stored.path)
        return stored
