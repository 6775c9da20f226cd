"""What an `LLM` is apart from its requests: its settings, its files, and what it loads."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from openllm import store
from openllm.llm.files import Files
from openllm.llm.parts import Parts
from openllm.llm.prompts import encode_text, read_token_ids
from openllm.llm.setup import Setup
from openllm_core.backend import BackendStats
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import ForbiddenAttributeError

_HOOK_FOR = {
    "model": "override load_model",
    "tokenizer": "override load_tokenizer",
    "config_class": "set it",
    "import_kwargs": "set it",
}


class LoadableModel:
    config_class: ClassVar[type[LLMConfig] | None] = None
    """The family. Unset, it follows the model's id."""
    import_kwargs: ClassVar[Mapping[str, Any]] = {}
    """Keywords for the model's loader, and with the prefix `_tokenizer_` for the tokenizer's."""

    def __init__(self, llm_config: LLMConfig | None, keywords: Mapping[str, Any]) -> None:
        setup = Setup.read(keywords, llm_config, self.config_class, self.import_kwargs)
        hooks = [self._override(name, LoadableModel) for name in ("import_model", "load_model", "load_tokenizer")]
        files = Files(setup, hooks[0], variant=type(self).__name__, has_own_loader=hooks[1] is not None)
        self._parts = Parts(files, *hooks[1:])

    def import_model(self, model_id: str, tag: str, **kwargs: Any) -> Any:
        """Hook: put the model in the store under `tag` and return the entry. It runs while that tag is missing."""
        return self._parts.files.store_as(model_id, tag)

    def load_model(self, **kwargs: Any) -> Any:
        """Hook: return the transformers model. `kwargs` are those for its `from_pretrained`."""
        return self._parts.load_transformers_model(kwargs)

    def load_tokenizer(self, **kwargs: Any) -> Any:
        """Hook: return the transformers tokenizer. `kwargs` are those for its `from_pretrained`."""
        return self._parts.load_transformers_tokenizer(**kwargs)

    def load(self) -> None:
        """Load now what would otherwise load on first use."""
        self._parts.load()

    def close(self) -> None:
        """Fail what still runs, and free the models."""
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_id!r})"

    def __setattr__(self, name: str, value: object) -> None:
        if name in _HOOK_FOR:
            raise ForbiddenAttributeError(f"{name} cannot be assigned: {_HOOK_FOR[name]} in a subclass.")
        super().__setattr__(name, value)

    @property
    def model_id(self) -> str:
        return self._parts.files.setup.model_id

    @property
    def llm_type(self) -> str:
        """The id as one word, `org--name`."""
        return self.model_id.replace("\\", "/").strip("./").replace("/", "--")

    @property
    def config(self) -> LLMConfig:
        """It holds the checkpoint's own defaults from when the files have been found."""
        return self._parts.files.config()

    @property
    def backend(self) -> str:
        return self._parts.files.backend_name()

    @property
    def runner_name(self) -> str:
        """How the `pt` backend computes a step, once it is loaded: fused, paged or plain. Otherwise it is empty."""
        pipeline = self._parts.loaded_pipeline.value
        return getattr(pipeline.backend, "runner_name", "") if pipeline else ""

    @property
    def model(self) -> Any:
        """The transformers model on `pt`, and the native engine elsewhere."""
        return self._parts.pipeline().backend.model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._parts.transformers_tokenizer()

    @property
    def tag(self) -> str:
        return self.make_tag()

    @property
    def identifying_params(self) -> dict[str, str]:
        config = self.config
        return {"configuration": config.model_dump_json(), "model_ids": json.dumps(config.family.model_ids)}

    @property
    def adapters(self) -> dict[str, str]:
        """Each adapter's type, by its name."""
        return self._parts.files.adapter_types()

    @property
    def context_length(self) -> int:
        return self._parts.context_length()

    @property
    def supports_generation(self) -> bool:
        """False for an embedding model or a cross-encoder."""
        return self._parts.files.generates()

    @property
    def embedding_model_id(self) -> str:
        return self._parts.files.embedding_model_id()

    @property
    def rerank_model_id(self) -> str | None:
        return self._parts.files.rerank_model_id()

    def stats(self) -> BackendStats:
        pipeline = self._parts.loaded_pipeline.value
        return pipeline.backend.stats() if pipeline else BackendStats()

    def make_tag(self) -> str:
        """The tag that the model has in the store, or would get. No weights are downloaded."""
        return self._parts.files.tag()

    def ensure_pretrained_exists(self) -> store.StoredModel:
        """The model's entry in the store, downloaded if need be."""
        return self._parts.files.stored()

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` would give the model."""
        return encode_text(self._parts.tokenizer(), text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        token_ids = read_token_ids(token_ids, self._parts.vocab_size(), param="tokens")
        return self._parts.tokenizer().decode(token_ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        [token_id] = read_token_ids([token_id], self._parts.vocab_size(), param="token_id")
        return self._parts.tokenizer().token_bytes(token_id)

    def prepare_for_training(self, adapter_type: str = "lora", **peft_kwargs: Any) -> tuple[Any, Any]:
        """A PEFT model and its tokenizer. They are copies, so this `LLM` goes on answering as before."""
        return self._parts.for_training(adapter_type, peft_kwargs)

    def _override(self, name: str, base: type) -> Callable[..., Any] | None:
        """A subclass's own version of a hook, if it has one."""
        return None if getattr(type(self), name) is getattr(base, name) else getattr(self, name)
