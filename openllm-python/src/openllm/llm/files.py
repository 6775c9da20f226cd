"""Where a model's files lie, and what they say of it before any weights load."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from openllm import store
from openllm.backends import require_backend
from openllm.backends.preflight import is_gguf
from openllm.llm.backend_choice import BackendChoice
from openllm.llm.once import Once
from openllm.llm.served_version import ServedVersion, load_whole
from openllm.llm.setup import Setup
from openllm.store import entries
from openllm.store.importing import find_adapter
from openllm_core.backend import ModelFiles
from openllm_core.configuration import LLMConfig
from openllm_core.json_files import read_json

if TYPE_CHECKING:
    from openllm.backends.ggml.tokenizer import GgufTokenizer

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

T = TypeVar("T")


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
        self._main = ServedVersion(setup.model_id, self._find, how=(self._variant, self._wanted))
        self._models = {setup.model_id: self._main}
        self._adapters = {
            name: ServedVersion(source, functools.partial(find_adapter, source), how="adapter")
            for source, name in setup.model.adapter_map.items()
        }
        self._config = Once[LLMConfig]()

    def tag(self) -> str:
        if stored := self._main.found:
            return stored.tag
        return store.make_tag(self.setup.model_id, variant=self._variant, **self._wanted)

    def stored(self) -> store.StoredModel:
        return self._main.get()

    def backend_name(self) -> str:
        stored = self._main.found
        return self._backend.name(stored.path if stored else None)

    def gguf_tokenizer(self) -> "GgufTokenizer | None":
        if not is_gguf(path := self.stored().path):
            return None
        require_backend("ggml")
        from openllm.backends.ggml.tokenizer import GgufTokenizer

        return self._gguf_tokenizer.get(lambda: self.read(lambda: GgufTokenizer(path)))

    def store_as(self, model_id: str, tag: str) -> store.StoredModel:
        return store.import_model(model_id, tag, **self._wanted)

    def of(self, model_id: str) -> ModelFiles:
        """The files of this model, or of one that works beside it."""
        return self._version_of(model_id).get().files

    def read(self, read: Callable[[], T]) -> T:
        """What `read` makes of the model's own small files."""
        return self._main.read(read)

    def load_generator(self, load: Callable[[], T], discard: Callable[[T], object]) -> T:
        """What `load` makes of the model, its draft and its adapters. From then on their ids mean no other weights."""
        drafts = [self._version_of(draft)] if (draft := self.setup.model.draft_model) else []
        return load_whole([self._main, *drafts, *self._adapters.values()], load, discard)

    def load_encoder(self, model_id: str, load: Callable[[], T]) -> T:
        """The same, for an embedding model or a cross-encoder."""
        return load_whole([self._version_of(model_id)], load, discard=lambda _: None)

    def config(self) -> LLMConfig:
        """With the checkpoint's defaults once its files are here: looking at a config starts no download."""
        if self._main.found is None and (self._import_model or not Path(self.setup.model_id).is_dir()):
            return self.setup.config
        return self._config.get(self._read_config)

    def adapter_paths(self) -> Mapping[str, Path]:
        return {name: version.get().path for name, version in self._adapters.items()}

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
        return self.read(lambda: read_json(self.stored().path / "config.json"))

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

        return not self._is_cross_encoder and self.read(lambda: is_embedding_model(self.stored().path))

    def _read_config(self) -> LLMConfig:
        gguf = self.gguf_tokenizer()
        defaults = gguf.generation_defaults() if gguf else None
        return self.read(lambda: self.setup.config.with_checkpoint(self.stored().path, defaults))

    def _version_of(self, model_id: str) -> ServedVersion:
        def find(tag: str | None) -> store.StoredModel:
            return store.resolve(model_id, trust_remote_code=self.setup.model.trust_remote_code, tag=tag)

        return self._models.setdefault(model_id, ServedVersion(model_id, find, how="beside"))

    def _find(self, tag: str | None) -> store.StoredModel:
        self._backend.check()
        model_id = self.setup.model_id
        if self._import_model is None:
            stored = store.resolve(model_id, vet=self._backend.check, tag=tag, **self._wanted)
        else:
            keywords = {"trust_remote_code": self.setup.model.trust_remote_code, **self.setup.loader_kwargs}
            # Run again, the hook would put what the id means now under the tag of what it meant.
            tag = tag if tag and entries.find(tag) else store.make_tag(model_id, variant=self._variant, **self._wanted)
            stored = store.import_with(functools.partial(self._import_model, **keywords), model_id, tag)
        self._backend.check(stored.path)
        return stored
