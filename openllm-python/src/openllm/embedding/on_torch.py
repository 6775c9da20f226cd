"""Any model that transformers knows, on a CPU or a GPU: one padded forward pass for each batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from openllm.embedding.recipe import Recipe
from openllm.embedding.transformer import Floats, Input, Task, Work
from openllm.machine.cpus import usable_cpus
from openllm.runners.pytorch.devices import choose_dtype, select_gpus, visible_gpus
from openllm.runners.pytorch.model import from_pretrained, loading, read_config
from openllm_core.engine_config import EngineConfig

_AUTO_CLASSES = dict.fromkeys(["t5", "mt5", "umt5"], transformers.AutoModelForTextEncoding)
"""By `model_type`, where `AutoModel` will not do. Of these, a checkpoint holds only the encoder."""


class TorchTransformer:
    runner_name = "plain"
    is_padded = True

    def __init__(self, recipe: Recipe, engine: EngineConfig, task: Task, trust_remote_code: bool) -> None:
        path, gpus = recipe.transformer_path, select_gpus(engine.device, visible_gpus())
        torch.set_num_threads(engine.threads or usable_cpus())
        self.device = torch.device(f"cuda:{gpus[0]}" if gpus else "cpu")
        # On a CPU a small batch stays in the processor's cache, and a larger one is no faster.
        self.max_batch_tokens = 16384 if gpus else 1024
        self._task = task
        with loading(path):
            self._config = read_config(path, trust_remote_code)
            dtype = choose_dtype("auto", self._config.dtype, as_stored=bool(gpus))  # type: ignore[arg-type]
            options = {"config": self._config, "dtype": dtype, "trust_remote_code": trust_remote_code}
            self._config.use_cache = False
            # BERT's own pooler is unused in an embedding, and many checkpoints leave it out.
            model = from_pretrained(self._auto_class(), path, options, () if task == "score" else ("pooler.",))
            self._model = model.to(self.device).eval()
            self.vocab_size: int = self._model.get_input_embeddings().num_embeddings
            self.context_length = recipe.max_length or self._num_positions()
            self._forward([Input([0])])  # What cannot run fails now.

    def run(self, batch: Sequence[Input]) -> Work[list[Floats]]:
        yield
        return self._forward(batch)

    @torch.inference_mode()
    def _forward(self, batch: Sequence[Input]) -> list[Floats]:
        lengths = [len(item.token_ids) for item in batch]
        padding = getattr(self._config, "pad_token_id", None) or 0
        tensors = {
            "input_ids": self._padded([item.token_ids for item in batch], padding),
            "attention_mask": self._padded([[1] * length for length in lengths], 0),
        }
        if any(any(item.type_ids or ()) for item in batch):
            tensors["token_type_ids"] = self._padded([item.type_ids or () for item in batch], 0)
        output = self._model(**tensors)[0]
        if self._task == "score":
            return list(output.float().cpu().numpy())
        if self._task != "states":  # The rest need not leave the GPU.
            places = [length - 1 if self._task == "last state" else 0 for length in lengths]
            output = output[range(len(batch)), places][:, None]
        return [states[:length] for states, length in zip(output.float().cpu().numpy(), lengths, strict=True)]

    def _auto_class(self) -> Any:
        if self._task == "score":
            return transformers.AutoModelForSequenceClassification
        return _AUTO_CLASSES.get(self._config.model_type, transformers.AutoModel)

    def _num_positions(self) -> int:
        limit = getattr(self._config, "max_position_embeddings", None) or -1
        # RoBERTa and MPNet number their positions from past the padding's.
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return 2**31 if limit < 0 else int(limit - (0 if padding is None else padding + 1))

    def _padded(self, rows: list[Sequence[int]], padding: int) -> torch.Tensor:
        """On the right, whatever the tokenizer prefers: there it moves no real token's position."""
        array = np.full((len(rows), max(map(len, rows))), padding, np.int64)
        for target, row in zip(array, rows, strict=True):
            target[: len(row)] = row
        return torch.from_numpy(array).to(self.device)
