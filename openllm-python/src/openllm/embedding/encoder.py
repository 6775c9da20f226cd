"""A transformer and its tokenizer: checked texts in, one padded forward pass out."""

import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import normalizers

from openllm.backends.gpu_support import for_torch
from openllm.embedding.batcher import Input
from openllm.embedding.recipe import Recipe
from openllm.machine.cpus import usable_cpus
from openllm.runners.pytorch.devices import choose_dtype, select_gpus, visible_gpus
from openllm.runners.pytorch.model import from_pretrained, loading, read_config
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ContextLengthError, ValidationError

_AUTO_CLASSES = dict.fromkeys(["t5", "mt5", "umt5"], transformers.AutoModelForTextEncoding)
"""By `model_type`, where `AutoModel` will not do. Of these, a checkpoint holds only the encoder."""


class Encoder:
    def __init__(self, recipe: Recipe, engine: EngineConfig, *, classify: bool, trust_remote_code: bool) -> None:
        path, gpus = recipe.transformer_path, select_gpus(for_torch(engine).device, visible_gpus())
        torch.set_num_threads(engine.threads or usable_cpus())
        self.device = torch.device(f"cuda:{gpus[0]}" if gpus else "cpu")
        # On a CPU a small batch stays in the processor's cache, and a larger one is no faster.
        self.max_batch_tokens = 16384 if gpus else 1024
        with loading(path):
            self.config = read_config(path, trust_remote_code)
            dtype = choose_dtype("auto", self.config.dtype, as_stored=bool(gpus))  # type: ignore[arg-type]
            options = {"config": self.config, "dtype": dtype, "trust_remote_code": trust_remote_code}
            self.config.use_cache = False
            self.architecture: str = (self.config.architectures or [""])[0]
            # BERT's own pooler is unused in an embedding, and many checkpoints leave it out.
            model = from_pretrained(self._auto_class(classify), path, options, () if classify else ("pooler.",))
            self._model = model.to(self.device).eval()
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        if recipe.lower_case:
            backend = self._tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self.max_length: int = recipe.max_length or min(self._tokenizer.model_max_length, self._num_positions())
        self._tokenizer_lock = threading.Lock()  # Truncation is a setting of the tokenizer, not of the call.

    def tokenize(
        self, texts: list[str], pairs: list[str] | None = None, *, first: int, truncate: bool, param: str
    ) -> list[Input]:
        """An error names the request's field `param`, in which these texts begin at the index `first`."""
        try:
            with self._tokenizer_lock:
                encoded = self._tokenizer(
                    texts,
                    pairs,
                    truncation=truncate,
                    max_length=self.max_length if truncate else None,
                    return_attention_mask=False,
                    verbose=False,
                )
        except TypeError as error:
            raise ValidationError(
                f"{param} must be valid Unicode text, with no lone surrogate.", param=param
            ) from error
        type_ids = encoded.get("token_type_ids") or [None] * len(texts)
        return self._checked(list(map(Input, encoded["input_ids"], type_ids)), first, param)

    def accept_tokens(self, inputs: Sequence[Any], *, first: int, truncate: bool, param: str) -> list[Input]:
        """The ids are used as they are given, with no special token added."""
        vocab_size = self._model.get_input_embeddings().num_embeddings
        try:
            rows = [[operator.index(token) for token in row] for row in inputs]
        except TypeError:
            raise ValidationError(f"{param} must be all strings, or all lists of token ids.", param=param) from None
        if strays := [token for row in rows for token in row if not 0 <= token < vocab_size]:
            raise ValidationError(
                f"Token id {strays[0]} is outside the vocabulary, 0 to {vocab_size - 1}.", param=param
            )
        return self._checked([Input(row[: self.max_length] if truncate else row) for row in rows], first, param)

    def count_prompt_tokens(self, prompt: str) -> int:
        """The tokens at the start of an input that are its prompt's, an opening special token included."""
        with self._tokenizer_lock:
            token_ids = self._tokenizer(prompt, truncation=False, verbose=False)["input_ids"]
        return len(token_ids) - any(token in self._tokenizer.all_special_ids for token in token_ids[-1:])

    @torch.inference_mode()
    def forward(self, batch: list[Input]) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's first output (hidden states or logits) in float32, and the mask of real tokens."""
        padding = getattr(self.config, "pad_token_id", None) or 0
        tensors = {
            "input_ids": self._padded([item.token_ids for item in batch], padding),
            "attention_mask": self._padded([[1] * len(item.token_ids) for item in batch], 0),
        }
        if any(any(item.type_ids or ()) for item in batch):
            tensors["token_type_ids"] = self._padded([item.type_ids or () for item in batch], 0)
        return self._model(**tensors)[0].float(), tensors["attention_mask"].bool()

    def _auto_class(self, classify: bool) -> Any:
        if classify:
            return transformers.AutoModelForSequenceClassification
        return _AUTO_CLASSES.get(self.config.model_type, transformers.AutoModel)

    def _num_positions(self) -> int:
        limit = getattr(self.config, "max_position_embeddings", None) or -1
        # RoBERTa and MPNet number their positions from past the padding's.
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return 2**31 if limit < 0 else int(limit - (0 if padding is None else padding + 1))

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

    def _padded(self, rows: list[Sequence[int]], padding: int) -> torch.Tensor:
        """On the right, whatever the tokenizer prefers: there it moves no real token's position."""
        array = np.full((len(rows), max(map(len, rows))), padding, np.int64)
        for target, row in zip(array, rows, strict=True):
            target[: len(row)] = row
        return torch.from_numpy(array).to(self.device)
