"""The parts of a model, each loaded when it is first needed. Heavy libraries are imported no earlier than that."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from openllm.backends import load_backend
from openllm.backends.gpu_support import for_torch
from openllm.backends.preflight import is_gguf
from openllm.llm.adapter_names import check_adapter
from openllm.llm.files import Files
from openllm.llm.once import Once
from openllm.llm.pipeline import Pipeline
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.tokenizers.auto_tokenizer import TransformersTokenizer, load_transformers_tokenizer
from openllm.text.tokenizers.files import (
    checked_templates,
    find_templates,
    named_tokens,
    read_given_templates,
    read_settings,
)
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GenerationError, GpuNotAvailableError, UnsupportedError, ValidationError
from openllm_core.json_files import clean_folder
from openllm_core.resources import local_resource

if TYPE_CHECKING:
    from openllm.embedding import Embedder, Reranker

Hook = Callable[..., Any]
T = TypeVar("T")

_ONLY_FOR_GENERATION = frozenset(
    ["dtype", "quantize", "runner", "max_model_len", "adapter_map", "draft_model", "chat_template"]
)


class Parts:
    def __init__(self, files: Files, load_model: Hook | None, load_tokenizer: Hook | None) -> None:
        """The hooks are a subclass's own loaders, if it has any."""
        self.files = files
        self.engine = files.setup.engine
        self._setup = files.setup
        self._settings = files.setup.model
        self._own_model = load_model
        self._own_tokenizer = load_tokenizer
        self._is_closed = False
        self._transformers_tokenizer = Once[Any]()
        self._tokenizer = Once[Tokenizer]()
        self._chat_format = Once[ChatFormat]()
        self._adapter_formats = {name: Once[ChatFormat]() for name in self._settings.adapter_map.values()}
        self.loaded_pipeline = Once[Pipeline]()
        self.loaded_embedder: Once[Embedder] = Once()
        self.loaded_reranker: Once[Reranker] = Once()

    def transformers_tokenizer(self) -> Any:
        options = {"trust_remote_code": self._settings.trust_remote_code, **self._setup.tokenizer_kwargs}
        load = self._own_tokenizer or self.load_transformers_tokenizer
        return self._transformers_tokenizer.get(lambda: load(**options))

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer.get(self._load_tokenizer)

    def chat_format(self, adapter: str | None = None) -> ChatFormat:
        """The model's, or that of an adapter with a template of its own."""
        if adapter is None:
            return self._chat_format.get(self._load_chat_format)
        check_adapter(adapter, self._adapter_formats)
        return self._adapter_formats[adapter].get(lambda: self._load_adapter_format(adapter))

    def pipeline(self) -> Pipeline:
        return self.loaded_pipeline.get(self._load_pipeline)

    def embedder(self) -> "Embedder":
        return self.loaded_embedder.get(self._load_embedder)

    def reranker(self) -> "Reranker":
        return self.loaded_reranker.get(self._load_reranker)

    def load(self) -> None:
        self._check_hardware()
        if self.files.generates():
            for adapter in (None, *self._adapter_formats):  # First, since a bad template is quick to find.
                self.chat_format(adapter)
            self.pipeline()
        if self._settings.embedding_model or self.files.embedding_model_id() == self._setup.model_id:
            self.embedder()
        if self.files.rerank_model_id():
            self.reranker()

    def close(self) -> None:
        self._is_closed = True
        if pipeline := self.loaded_pipeline.take():
            pipeline.close()
        self.loaded_embedder.take()
        self.loaded_reranker.take()

    def context_length(self) -> int:
        if self.files.generates():
            return self.pipeline().backend.context_length
        encoder = self.reranker() if self.files.rerank_model_id() == self._setup.model_id else self.embedder()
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
        options = {"trust_remote_code": self._settings.trust_remote_code, **options}
        if is_gguf(path := self.files.stored().path):
            path, options = path.parent, {"gguf_file": path.name, **options}
        tokenizer_class = self._setup.config.family.tokenizer_class
        return self.files.read(lambda: load_transformers_tokenizer(path, tokenizer_class, options))

    def load_transformers_model(self, options: Mapping[str, Any]) -> Any:
        """As stored: the backend quantises what a `load_model` hook gives it."""
        from openllm.runners.pytorch.model import load_transformers_model

        spec = attrs.evolve(self._unquantized_spec(), loader_kwargs=options, load_model=None)
        with spec.files.reading():
            return load_transformers_model(spec)

    def for_training(self, adapter_type: str, peft_kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        from openllm.runners.pytorch.model import load_transformers_model
        from openllm.training import prepare_for_training

        fine_tune_config = self._setup.config.make_fine_tune_config(adapter_type, **peft_kwargs)
        # Our CPU products have no gradients, while bitsandbytes on a GPU has.
        spec = self._unquantized_spec() if for_torch(self.engine).device == ("cpu",) else self._spec(self.engine)
        tokenizer = copy.deepcopy(self.transformers_tokenizer())
        with spec.files.reading():
            return prepare_for_training(load_transformers_model(spec), tokenizer, fine_tune_config)

    def _unquantized_spec(self) -> ModelSpec:
        return self._spec(EngineConfig(**self.engine.changed_values() | {"quantize": None}))

    def _spec(self, engine: EngineConfig) -> ModelSpec:
        return ModelSpec(
            files=_clean_files(self.files.stored().files),
            engine=engine,
            trust_remote_code=self._settings.trust_remote_code,
            loader_kwargs=self._setup.loader_kwargs,
            load_model=self._own_model,
        )

    def _load_tokenizer(self) -> Tokenizer:
        from openllm.text.tokenizers.light import load_light_tokenizer

        is_custom = self._own_tokenizer or self._setup.tokenizer_kwargs or self._setup.config.family.tokenizer_class
        if not is_custom and (gguf := self.files.gguf_tokenizer()):
            return gguf
        light = None if is_custom else self.files.read(lambda: load_light_tokenizer(self.files.stored().path))
        return light or TransformersTokenizer(self.transformers_tokenizer())

    def _load_chat_format(self) -> ChatFormat:
        tokenizer, config = self.tokenizer(), self._setup.config
        if file := self._settings.chat_template:
            return self._format_of(read_given_templates(file), {})
        if config.template and not tokenizer.chat_templates:
            return ChatFormat.for_instructions(config.template, config.system_message)
        return self._format_of(tokenizer.chat_templates, {})

    def _load_adapter_format(self, adapter: str) -> ChatFormat:
        folder, tokenizer = self.files.adapter_paths()[adapter], self.tokenizer()
        templates, tokens = find_templates(folder), named_tokens(read_settings(folder))
        # Trainers save the model's tokenizer beside the adapter, and that copy must not undo `chat_template`.
        changed = [name for name, token in tokens.items() if token != tokenizer.special_tokens.get(name)]
        is_copy = templates == tokenizer.chat_templates and not any(name in str(templates) for name in changed)
        if is_copy or not templates:
            return self.chat_format()
        return self._format_of(checked_templates(templates, f"the adapter {adapter!r} in {folder}"), tokens)

    def _format_of(self, templates: Mapping[str, str], own_tokens: Mapping[str, str]) -> ChatFormat:
        tokenizer = self.tokenizer()
        return ChatFormat.for_model(
            templates, {**tokenizer.special_tokens, **own_tokens}, tokenizer, self._named_ends()
        )

    def _named_ends(self) -> list[int]:
        """Many chat checkpoints name the token that ends a turn only in their tokenizer."""
        token = self.tokenizer().special_tokens.get("eos_token")
        token_id = self.tokenizer().token_id(token) if token else None
        return [*self.files.config().generation_config.eos_token_id, *([] if token_id is None else [token_id])]

    def _end_ids(self, adapter: str | None) -> list[int]:
        """Those that the files name, and the one with which the template ends a turn."""
        end_ids = self._named_ends()
        with contextlib.suppress(ValidationError):  # A bad template stops chats, and completions need none.
            end_ids += self.chat_format(adapter).turn_end.token_ids
        return end_ids

    def _load_pipeline(self) -> Pipeline:
        self._refuse_if_closed()
        self._check_hardware()
        model_id = self._setup.model_id
        if not self.files.generates():
            raise UnsupportedError(f"{model_id} embeds or ranks text, and cannot generate it.", param="model")
        return self.files.load_generator(self._make_pipeline, lambda pipeline: pipeline.close())

    def _make_pipeline(self) -> Pipeline:
        tokenizer, config, draft_model = self.tokenizer(), self.files.config(), self._settings.draft_model
        spec = attrs.evolve(
            self._spec(self.engine),
            draft=_clean_files(self.files.of(draft_model)) if draft_model else None,
            adapters={name: clean_folder(path) for name, path in self.files.adapter_paths().items()},
            tokenizer_json=tokenizer.to_json,
        )
        backend = load_backend(self.files.backend_name(), spec)
        is_encoder_decoder = bool(self.files.model_config.get("is_encoder_decoder"))
        end_ids = {adapter: self._end_ids(adapter) for adapter in (None, *spec.adapters)}
        return Pipeline(backend, tokenizer, config, end_ids=end_ids, is_encoder_decoder=is_encoder_decoder)

    def _load_embedder(self) -> "Embedder":
        from openllm.embedding import Embedder

        self._refuse_if_closed()
        return self._load_encoder(Embedder, self.files.embedding_model_id())

    def _load_reranker(self) -> "Reranker":
        from openllm.embedding import Reranker

        self._refuse_if_closed()
        if not (model_id := self.files.rerank_model_id()):
            raise UnsupportedError(
                "Reranking needs a cross-encoder: set rerank_model (--rerank-model), such as to "
                "cross-encoder/ms-marco-MiniLM-L6-v2.",
                param="model",
            )
        return self._load_encoder(Reranker, model_id)

    def _load_encoder(self, kind: Callable[[ModelFiles, bool, EngineConfig], T], model_id: str) -> T:
        """Beside a chat model, those settings are the chat model's. Alone, nothing would honour them."""
        given = _ONLY_FOR_GENERATION & (self.engine.changed_fields() | self._settings.changed_fields())
        if given and model_id == self._setup.model_id and not self.files.generates():
            message = f"{model_id} embeds or ranks text, and {min(given)} applies only to generation: leave it out."
            raise UnsupportedError(message, param=min(given))
        options = (self._settings.trust_remote_code, self.engine)
        return self.files.load_encoder(model_id, lambda: kind(_clean_files(self.files.of(model_id)), *options))

    def _check_hardware(self) -> None:
        if self._setup.config.family.requires_gpu and local_resource() == "cpu":
            raise GpuNotAvailableError(
                f"{self._setup.model_id} needs a GPU, and none is visible. Choose another model."
            )

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise GenerationError("This LLM is closed: make a new one.")


def _clean_files(files: ModelFiles) -> ModelFiles:
    return attrs.evolve(files, path=clean_folder(files.path))
