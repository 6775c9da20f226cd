"""Finds a model's files, and loads each thing when it is first needed. Heavy libraries are imported no earlier."""

import copy
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from openllm import store
from openllm.backends import load_backend
from openllm.backends.gpu_support import for_torch
from openllm.llm.encoders import check_alone, engine_beside
from openllm.llm.images.processors import find_prompts
from openllm.llm.images.sight import Sight
from openllm.llm.ollama import (
    OllamaChatFormat,
    modelfile_of,
    no_template,
    require_template,
    with_context,
    with_parameters,
)
from openllm.llm.once import Once
from openllm.llm.pipeline import Pipeline
from openllm.llm.request import check_adapter
from openllm.llm.served_version import ServedVersion, load_whole
from openllm.llm.settings import LLMSettings
from openllm.models.image_types import ONLY_WITH_IMAGES
from openllm.store import entries
from openllm.store.folders import is_gguf
from openllm.store.importing import find_adapter
from openllm.store.ollama import Modelfile
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.given import checked_templates, read_given_templates
from openllm.text.templates.template import BARE_TEMPLATE
from openllm.text.tokenizers.auto_tokenizer import TransformersTokenizer, load_transformers_tokenizer
from openllm.text.tokenizers.files import (
    find_templates,
    named_tokens,
    read_settings,
)
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.configuration import LLMConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GenerationError, GpuNotAvailableError, UnsupportedError, ValidationError
from openllm_core.json_files import clean_folder, read_json
from openllm_core.resources import local_resource

if TYPE_CHECKING:
    from openllm.backends.ggml.tokenizer import GgmlTokenizer
    from openllm.embedding import Embedder, Kind, Reranker
    from openllm.text.tokenizers.gguf import GgufTokenizer

Hook = Callable[..., Any]
T = TypeVar("T")

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Loader:
    def __init__(
        self,
        settings: LLMSettings,
        import_model: Hook | None,
        load_model: Hook | None,
        load_tokenizer: Hook | None,
        *,
        variant: str,
    ) -> None:
        """The hooks are a subclass's, if it has any. What its `import_model` stores is tagged with its `variant`."""
        self.settings = settings
        self.engine = settings.engine
        self._import_model = import_model
        self._variant = variant if import_model else None
        self._wanted: dict[str, Any] = {
            "model_version": settings.model.model_version,
            "serialisation": settings.model.serialisation,
            "mmproj": settings.model.mmproj,
            "trust_remote_code": settings.model.trust_remote_code,
        }
        self._gguf_tokenizer: Once[GgufTokenizer | GgmlTokenizer] = Once()
        self._gguf_backend = Once[str]()
        self._main = ServedVersion(settings.model_id, self._find, how=(self._variant, self._wanted))
        self._models = {settings.model_id: self._main}
        self._adapters = {
            name: ServedVersion(source, functools.partial(find_adapter, source), how="adapter")
            for source, name in settings.model.adapter_map.items()
        }
        self._config = Once[LLMConfig]()
        self._own_model = load_model
        self._own_tokenizer = load_tokenizer
        self._is_closed = False
        self._transformers_tokenizer = Once[Any]()
        self._tokenizer = Once[Tokenizer]()
        self._sight = Once[Sight]()
        self._chat_format = Once[ChatFormat]()
        self._adapter_formats = {name: Once[ChatFormat]() for name in self.settings.model.adapter_map.values()}
        self.loaded_pipeline = Once[Pipeline]()
        self.loaded_embedder: Once[Embedder] = Once()
        self.loaded_reranker: Once[Reranker] = Once()

    # The files, and what they say before any weights load

    def tag(self) -> str:
        if stored := self._main.found:
            return stored.tag
        return store.make_tag(self.settings.model_id, variant=self._variant, **self._wanted)

    def stored(self) -> store.StoredModel:
        return self._main.get()

    def backend_name(self) -> str:
        stored = self._main.found
        if stored and stored.path.is_file():  # It goes by what the file holds, which may be overwritten later.
            return self._gguf_backend.get(lambda: self.settings.backend_name(stored.path))
        return self._gguf_backend.value or self.settings.backend_name(stored.path if stored else None)

    def _read_gguf_tokenizer(self) -> "GgufTokenizer | GgmlTokenizer | None":
        if not is_gguf(path := self.stored().path):
            return None
        if self.backend_name() == "ggml":
            from openllm.backends.ggml.tokenizer import GgmlTokenizer

            return self._gguf_tokenizer.get(lambda: self._main.read(lambda: GgmlTokenizer(path)))
        from openllm.text.tokenizers.gguf import GgufTokenizer

        return self._gguf_tokenizer.get(lambda: self._main.read(lambda: GgufTokenizer(path)))

    def store_as(self, model_id: str, tag: str) -> store.StoredModel:
        return store.import_model(model_id, tag, **self._wanted)

    def files_of(self, model_id: str) -> ModelFiles:
        """The files of this model, or of one that works beside it."""
        return self._version_of(model_id).get().files

    def load_generator(self, load: Callable[[], T], discard: Callable[[T], object]) -> T:
        """What `load` makes of the model, its draft and its adapters. From then on their ids mean no other weights."""
        drafts = [self._version_of(draft)] if (draft := self.settings.model.draft_model) else []
        return load_whole([self._main, *drafts, *self._adapters.values()], load, discard)

    def load_encoder(self, model_id: str, load: Callable[[], T]) -> T:
        """The same, for an embedding model or a cross-encoder."""
        return load_whole([self._version_of(model_id)], load, discard=lambda _: None)

    def config(self) -> LLMConfig:
        """With the checkpoint's defaults once its files are here: looking at a config starts no download."""
        if self._main.found is None and (self._import_model or not Path(self.settings.model_id).is_dir()):
            return self.settings.config
        return self._config.get(self._read_config)

    def identity(self) -> dict[str, str]:
        """All that shapes an answer. Threads, the cache's size and guesses decide only how soon it comes."""
        model = self.settings.model
        beside = filter(None, (model.embedding_model, model.rerank_model))
        return {
            "the model": self.stored().identity,
            "the backend": self.backend_name(),
            "the set of adapters": repr({name: each.get().identity for name, each in sorted(self._adapters.items())}),
            "the embedding or reranking model": repr([self._version_of(each).get().identity for each in beside]),
            "the chat template": repr(model.chat_template and read_given_templates(model.chat_template)),
            "a generation setting": self.config().model_dump_json(),
            **{
                name: repr(getattr(self.engine, name))
                for name in ("dtype", "quantize", "kv_cache_dtype", "max_model_len")
            },
        }

    def adapter_paths(self) -> Mapping[str, Path]:
        return {name: version.get().path for name, version in self._adapters.items()}

    def adapter_types(self) -> dict[str, str]:
        return dict(self._adapter_types)

    def generates(self) -> bool:
        return self._kind == "generates"

    def embedding_model_id(self) -> str:
        return self.settings.model.embedding_model or (
            self.settings.model_id if self._kind == "embeds" else DEFAULT_EMBEDDING_MODEL
        )

    def rerank_model_id(self) -> str | None:
        return self.settings.model.rerank_model or (self.settings.model_id if self._kind == "reranks" else None)

    @functools.cached_property
    def model_config(self) -> Mapping[str, Any]:
        return self._main.read(lambda: read_json(self.stored().path / "config.json"))

    @functools.cached_property
    def _modelfile(self) -> Modelfile | None:
        return self._main.read(lambda: modelfile_of(self.stored())) if self.stored().ollama_manifest else None

    @functools.cached_property
    def _adapter_types(self) -> Mapping[str, str]:
        configs = {name: read_json(path / "adapter_config.json") for name, path in self.adapter_paths().items()}
        return {name: str(config.get("peft_type")).lower() for name, config in configs.items()}

    @functools.cached_property
    def _kind(self) -> "Kind":
        from openllm.embedding import kind_of

        return self._main.read(lambda: kind_of(self.stored().path))

    def _read_config(self) -> LLMConfig:
        gguf = self._read_gguf_tokenizer()
        defaults = gguf.generation_defaults() if gguf else None
        if gguf and defaults and self._modelfile:
            defaults = with_parameters(defaults, self._modelfile, gguf)
        return self._main.read(lambda: self.settings.config.with_checkpoint(self.stored().path, defaults))

    def _version_of(self, model_id: str) -> ServedVersion:
        def find(tag: str | None) -> store.StoredModel:
            return store.resolve(model_id, trust_remote_code=self.settings.model.trust_remote_code, tag=tag)

        return self._models.setdefault(model_id, ServedVersion(model_id, find, how="beside"))

    def _find(self, tag: str | None) -> store.StoredModel:
        self.settings.check_backend()
        model_id = self.settings.model_id
        if self._import_model is None:
            stored = store.resolve(model_id, vet=self.settings.check_backend, tag=tag, **self._wanted)
        else:
            keywords = {"trust_remote_code": self.settings.model.trust_remote_code, **self.settings.loader_kwargs}
            # Run again, the hook would put what the id means now under the tag of what it meant.
            tag = tag if tag and entries.find(tag) else store.make_tag(model_id, variant=self._variant, **self._wanted)
            stored = store.import_with(functools.partial(self._import_model, **keywords), model_id, tag)
        self.settings.check_backend(stored.path)
        if not self.settings.model.chat_template:
            require_template(stored)
        return stored

    # What is loaded from them

    def transformers_tokenizer(self) -> Any:
        options = {"trust_remote_code": self.settings.model.trust_remote_code, **self.settings.tokenizer_kwargs}
        load = self._own_tokenizer or self.load_transformers_tokenizer
        return self._transformers_tokenizer.get(lambda: load(**options))

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer.get(self._load_tokenizer)

    def chat_format(self, adapter: str | None = None) -> ChatFormat:
        """The model's, or that of an adapter with a template of its own."""
        if adapter is None:
            return self._chat_format.get(lambda: self._with_sight(self._load_chat_format()))
        check_adapter(adapter, self._adapter_formats)
        return self._adapter_formats[adapter].get(lambda: self._with_sight(self._load_adapter_format(adapter)))

    def sight(self) -> Sight:
        return self._sight.get(self._make_sight)

    def pipeline(self) -> Pipeline:
        return self.loaded_pipeline.get(self._load_pipeline)

    def embedder(self) -> "Embedder":
        return self.loaded_embedder.get(self._load_embedder)

    def reranker(self) -> "Reranker":
        return self.loaded_reranker.get(self._load_reranker)

    def load(self) -> None:
        self._check_hardware()
        if self.generates():
            for adapter in () if self._lacks_template else (None, *self._adapter_formats):
                self.chat_format(adapter)  # First, since a bad template is quick to find.
            self.pipeline()
        if self.settings.model.embedding_model or self.embedding_model_id() == self.settings.model_id:
            self.embedder()
        if self.rerank_model_id():
            self.reranker()

    def close(self) -> None:
        self._is_closed = True
        if pipeline := self.loaded_pipeline.take():
            pipeline.close()
        self.loaded_embedder.take()
        self.loaded_reranker.take()

    def runner_name(self) -> str:
        if pipeline := self.loaded_pipeline.value:
            return getattr(pipeline.backend, "runner_name", "")
        if not (self.loaded_embedder.value or self.loaded_reranker.value) or self._main.found is None:
            return ""
        own = {"embeds": self.loaded_embedder.value, "reranks": self.loaded_reranker.value}.get(self._kind)
        return own.runner_name if own else ""

    def context_length(self) -> int:
        if self.generates():
            return self.pipeline().backend.context_length
        encoder = self.reranker() if self.rerank_model_id() == self.settings.model_id else self.embedder()
        return encoder.max_length

    def vocab_size(self) -> int:
        """The ids that can be turned into text: the tokenizer's, and those that only pad the model's vocabulary."""
        pipeline = self.loaded_pipeline.value
        return max(self.tokenizer().vocab_size, pipeline.backend.vocab_size if pipeline else 0)

    def limit_batch_size(self, max_batch_size: int) -> None:
        if self.loaded_pipeline.value and max_batch_size != self.engine.max_num_seqs:
            message = "max_batch_size cannot change once the model is loaded: pass max_num_seqs to LLM instead."
            raise ValidationError(message, param="max_batch_size")
        self.engine = self.engine.updated(max_num_seqs=max_batch_size)

    def load_transformers_tokenizer(self, **options: Any) -> Any:
        options = {"trust_remote_code": self.settings.model.trust_remote_code, **options}
        if is_gguf(path := self.stored().path):
            path, options = path.parent, {"gguf_file": path.name, **options}
        tokenizer_class = self.settings.config.family.tokenizer_class
        return self._main.read(lambda: load_transformers_tokenizer(path, tokenizer_class, options))

    def load_transformers_model(self, options: Mapping[str, Any]) -> Any:
        """As stored: the backend quantises what a `load_model` hook gives it."""
        from openllm.runners.pytorch.model import load_transformers_model

        spec = attrs.evolve(self._unquantized_spec(), loader_kwargs=options, load_model=None)
        with spec.files.reading():
            return load_transformers_model(spec)

    def for_training(self, adapter_type: str, peft_kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        from openllm.runners.pytorch.model import load_transformers_model
        from openllm.training import prepare_for_training

        fine_tune_config = self.settings.config.make_fine_tune_config(adapter_type, **peft_kwargs)
        # Our CPU products have no gradients, while bitsandbytes on a GPU has.
        spec = self._unquantized_spec() if for_torch(self.engine).device == ("cpu",) else self._spec(self.engine)
        tokenizer = copy.deepcopy(self.transformers_tokenizer())
        with spec.files.reading():
            return prepare_for_training(load_transformers_model(spec), tokenizer, fine_tune_config)

    def _unquantized_spec(self) -> ModelSpec:
        return self._spec(EngineConfig(**self.engine.changed_values() | {"quantize": None}))

    def _spec(self, engine: EngineConfig) -> ModelSpec:
        return ModelSpec(
            files=_clean_files(self.stored().files),
            engine=engine,
            trust_remote_code=self.settings.model.trust_remote_code,
            loader_kwargs=self.settings.loader_kwargs,
            load_model=self._own_model,
        )

    def _load_tokenizer(self) -> Tokenizer:
        from openllm.text.tokenizers.light import load_light_tokenizer

        is_custom = self._own_tokenizer or self.settings.tokenizer_kwargs or self.settings.config.family.tokenizer_class
        if not is_custom and (gguf := self._read_gguf_tokenizer()):
            return gguf
        light = None if is_custom else self._main.read(lambda: load_light_tokenizer(self.stored().path))
        return light or TransformersTokenizer(self.transformers_tokenizer())

    @property
    def _lacks_template(self) -> bool:
        """Whether it is a code model of Ollama's that has only a template in Go."""
        return bool(self._modelfile) and not (self.settings.model.chat_template or self.tokenizer().chat_templates)

    def _make_sight(self) -> Sight:
        model, trusts_code = self.stored(), self.settings.model.trust_remote_code
        find = functools.partial(
            find_prompts, model, _clean_files(model.files), self.tokenizer(), trust_remote_code=trusts_code
        )
        return Sight(self.settings.model_id, self.backend_name(), find)

    def _with_sight(self, chat_format: ChatFormat) -> ChatFormat:
        chat_format.image_placeholder = self.sight().placeholder
        return chat_format

    def _load_chat_format(self) -> ChatFormat:
        tokenizer, config = self.tokenizer(), self.settings.config
        if file := self.settings.model.chat_template:
            return self._format_of(read_given_templates(file), {})
        if self._lacks_template:
            raise no_template(self.settings.model_id)
        if config.template and not tokenizer.chat_templates:
            return ChatFormat.for_instructions(config.template, config.system_message, tokenizer)
        if not tokenizer.chat_templates and self.model_config.get("model_type") in ONLY_WITH_IMAGES:
            return self._format_of({"default": BARE_TEMPLATE}, {})
        return self._format_of(tokenizer.chat_templates, {})

    def _load_adapter_format(self, adapter: str) -> ChatFormat:
        folder, tokenizer = self.adapter_paths()[adapter], self.tokenizer()
        templates, tokens = find_templates(folder), named_tokens(read_settings(folder))
        # Trainers save the model's tokenizer beside the adapter, and that copy must not undo `chat_template`.
        changed = [name for name, token in tokens.items() if token != tokenizer.special_tokens.get(name)]
        is_copy = templates == tokenizer.chat_templates and not any(name in str(templates) for name in changed)
        if is_copy or not templates:
            return self.chat_format()
        return self._format_of(checked_templates(templates, f"the adapter {adapter!r} in {folder}"), tokens)

    def _format_of(self, templates: Mapping[str, str], own_tokens: Mapping[str, str]) -> ChatFormat:
        tokenizer = self.tokenizer()
        arguments = (templates, {**tokenizer.special_tokens, **own_tokens}, tokenizer, self._named_ends())
        if self._modelfile is None:
            return ChatFormat.for_model(*arguments)
        chat_format = OllamaChatFormat.for_model(*arguments)
        chat_format.take_opening(self._modelfile, self.settings.model_id)
        return chat_format

    def _named_ends(self) -> list[int]:
        """Many chat checkpoints name the token that ends a turn only in their tokenizer."""
        token = self.tokenizer().special_tokens.get("eos_token")
        token_id = self.tokenizer().token_id(token) if token else None
        return [*self.config().generation_config.eos_token_id, *([] if token_id is None else [token_id])]

    def _format_or_refusal(self, adapter: str | None) -> ChatFormat | ValidationError:
        try:
            return self.chat_format(adapter)
        except ValidationError as error:
            return copy.copy(error)  # Without the traceback, which would keep the model alive.

    def _load_pipeline(self) -> Pipeline:
        self._refuse_if_closed()
        self._check_hardware()
        model_id = self.settings.model_id
        if not self.generates():
            raise UnsupportedError(f"{model_id} embeds or ranks text, and cannot generate it.", param="model")
        return self.load_generator(self._make_pipeline, lambda pipeline: pipeline.close())

    def _make_pipeline(self) -> Pipeline:
        tokenizer, config, draft_model = self.tokenizer(), self.config(), self.settings.model.draft_model
        engine = with_context(self.engine, self._modelfile, self.stored()) if self._modelfile else self.engine
        spec = attrs.evolve(
            self._spec(engine),
            draft=_clean_files(self.files_of(draft_model)) if draft_model else None,
            adapters={name: clean_folder(path) for name, path in self.adapter_paths().items()},
            tokenizer_json=tokenizer.to_json,
        )
        backend = load_backend(self.backend_name(), spec)
        self.sight().attach(backend)
        return Pipeline(
            backend,
            tokenizer,
            config,
            engine,
            chat_formats={adapter: self._format_or_refusal(adapter) for adapter in (None, *spec.adapters)},
            sight=self.sight(),
            end_ids=self._named_ends(),
            is_encoder_decoder=bool(self.model_config.get("is_encoder_decoder")),
        )

    def _load_embedder(self) -> "Embedder":
        from openllm.embedding import Embedder

        self._refuse_if_closed()
        return self._make_encoder(Embedder, self.embedding_model_id())

    def _load_reranker(self) -> "Reranker":
        from openllm.embedding import Reranker

        self._refuse_if_closed()
        if not (model_id := self.rerank_model_id()):
            raise UnsupportedError(
                "Reranking needs a cross-encoder: set rerank_model (--rerank-model), such as to "
                "cross-encoder/ms-marco-MiniLM-L6-v2.",
                param="model",
            )
        return self._make_encoder(Reranker, model_id)

    def _make_encoder(self, kind: Callable[[ModelFiles, bool, EngineConfig], T], model_id: str) -> T:
        if is_main := model_id == self.settings.model_id and not self.generates():
            self._main.read(lambda: check_alone(clean_folder(self.stored().path), self.settings))
        options = (self.settings.model.trust_remote_code, self.engine if is_main else engine_beside(self.engine))
        return self.load_encoder(model_id, lambda: kind(_clean_files(self.files_of(model_id)), *options))

    def _check_hardware(self) -> None:
        if self.settings.config.family.requires_gpu and local_resource() == "cpu":
            raise GpuNotAvailableError(
                f"{self.settings.model_id} needs a GPU, and none is visible. Choose another model."
            )

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise GenerationError("This LLM is closed: make a new one.")


def _clean_files(files: ModelFiles) -> ModelFiles:
    return attrs.evolve(files, path=clean_folder(files.path))
