"""Texts and pairs to checked token ids, the same as transformers gives."""

import operator
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from openllm.embedding.recipe import Recipe
from openllm.embedding.transformer import Input, Transformer
from openllm.text.tokenizers.auto_tokenizer import load_transformers_tokenizer
from openllm.text.tokenizers.files import Settings
from openllm.text.tokenizers.light import build_backend, special_tokens_in
from openllm_core.exceptions import ContextLengthError, ValidationError


def _drop_own_splits(backend: tokenizers.Tokenizer, add_prefix_space: bool) -> None:
    """A chat keeps those of a GPT-2 style tokenizer. sentence-transformers does not, and vectors must match its."""
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)


class _Light:
    def __init__(self, backend: tokenizers.Tokenizer, settings: Settings) -> None:
        self.backend = backend
        self.max_length = settings.get("model_max_length") or settings.get("max_len")
        self.special_ids = set(map(backend.token_to_id, special_tokens_in(settings)))
        self._side = settings.get("truncation_side", "right")
        self._has_types = "token_type_ids" in settings.get("model_input_names", ())
        if settings["tokenizer_class"] == "GPT2Tokenizer":
            _drop_own_splits(backend, bool(settings.get("add_prefix_space")))

    def encode(self, texts: list[str], pairs: list[str] | None, max_length: int | None) -> list[Input]:
        if max_length:
            self.backend.enable_truncation(max_length, direction=self._side)
        else:
            self.backend.no_truncation()
        encodings = self.backend.encode_batch_fast(texts if pairs is None else list(zip(texts, pairs, strict=True)))
        if pairs is None or not self._has_types:
            return [Input(each.ids) for each in encodings]
        return [Input(each.ids, each.type_ids) for each in encodings]


class _OfTransformers:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._tokenizer = load_transformers_tokenizer(folder, None, {"trust_remote_code": trust_remote_code})
        self.max_length = self._tokenizer.model_max_length
        self.special_ids = set(self._tokenizer.all_special_ids)
        if type(self._tokenizer).__name__ == "GPT2Tokenizer":
            _drop_own_splits(self.backend, self._tokenizer.add_prefix_space)

    @property
    def backend(self) -> Any:
        return self._tokenizer.backend_tokenizer

    def encode(self, texts: list[str], pairs: list[str] | None, max_length: int | None) -> list[Input]:
        encoded = self._tokenizer(
            texts, pairs, truncation=bool(max_length), max_length=max_length, return_attention_mask=False, verbose=False
        )
        return list(map(Input, encoded["input_ids"], encoded.get("token_type_ids") or [None] * len(texts)))


class InputReader:
    """An error names the request's field `param`, in which the given items begin at the index `first`."""

    def __init__(self, recipe: Recipe, transformer: Transformer, trust_remote_code: bool) -> None:
        folder = recipe.transformer_path
        built = build_backend(folder)
        self._tokenizer = _Light(*built) if built else _OfTransformers(folder, trust_remote_code)
        if recipe.lower_case:
            backend = self._tokenizer.backend
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self.max_length = recipe.length_within(transformer.context_length, self._tokenizer.max_length)
        self._vocab_size = transformer.vocab_size
        self._lock = threading.Lock()  # Truncation is a setting of the tokenizer, not of the call.

    def tokenize(
        self, texts: list[str], pairs: list[str] | None = None, *, first: int, truncate: bool, param: str
    ) -> list[Input]:
        try:
            with self._lock:
                inputs = self._tokenizer.encode(texts, pairs, self.max_length if truncate else None)
        except (TypeError, UnicodeError) as error:
            raise ValidationError(
                f"{param} must be valid Unicode text, with no lone surrogate.", param=param
            ) from error
        self._refuse_strays([item.token_ids for item in inputs], param)  # A tokenizer may know more than its model.
        return self._checked(inputs, first, param)

    def accept_tokens(self, inputs: Sequence[Any], *, first: int, truncate: bool, param: str) -> list[Input]:
        """The ids are used as they are given, with no special token added."""
        try:
            rows = [[operator.index(token) for token in row] for row in inputs]
        except TypeError:
            raise ValidationError(f"{param} must be all strings, or all lists of token ids.", param=param) from None
        self._refuse_strays(rows, param)
        return self._checked([Input(row[: self.max_length] if truncate else row) for row in rows], first, param)

    def count_prompt_tokens(self, prompt: str) -> int:
        """The tokens at the start of an input that are its prompt's, an opening special token included."""
        with self._lock:
            ((token_ids, _, _),) = self._tokenizer.encode([prompt], None, None)
        return len(token_ids) - any(token in self._tokenizer.special_ids for token in token_ids[-1:])

    def _refuse_strays(self, rows: Sequence[Sequence[int]], param: str) -> None:
        for row in rows:
            if row and not 0 <= min(row) <= max(row) < self._vocab_size:
                stray = next(token for token in row if not 0 <= token < self._vocab_size)
                message = f"Token id {stray} is outside the vocabulary, 0 to {self._vocab_size - 1}."
                raise ValidationError(message, param=param)

    def _checked(self, inputs: list[Input], first: int, param: str) -> list[Input]:
        for index, item in enumerate(inputs, first):
            if not item.token_ids:
                raise ValidationError(f"{param}[{index}] has no tokens. Give it some text.", param=param)
            if len(item.token_ids) > self.max_length:
                raise ContextLengthError(
                    f"{param}[{index}] has {len(item.token_ids)} tokens, and the model takes {self.max_length}. "
                    "Split it, or ask for truncation.",
                    param=param,
                )
        return inputs
