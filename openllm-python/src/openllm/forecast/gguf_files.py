"""Surveys a GGUF file by its header, which may be read from the hub."""

import math
import re
from collections.abc import Iterable

import attrs
import numpy as np

from openllm.forecast.checkpoints import survey_architecture
from openllm.forecast.survey import Survey, Variant
from openllm.llm.ollama import modelfile_of, with_context
from openllm.models.config_values import asked_length
from openllm.models.gguf.reading import read_gguf
from openllm.runners.fused.sizes import gguf_weight_bytes
from openllm.runners.step import BLOCK_SIZE
from openllm.store.preview import Preview
from openllm.store.selection import gguf_stem
from openllm.weights.gguf.file import GgufFile
from openllm.weights.gguf.header import Tensor, open_on_disk
from openllm.weights.gguf.vocabulary import GgufVocabulary
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*)$", re.IGNORECASE)
_NOT_MULTIPLIED = ("token_embd.", "per_layer_token_embd.")


def survey_gguf(files: Preview, engine: EngineConfig, backend: str) -> Survey:
    """`backend` is the one for a file that the fused runner can take."""
    file = GgufFile(files.model.path, files.opener or open_on_disk)
    if modelfile := modelfile_of(files.model):
        engine = with_context(engine, modelfile, files.model)
    name = _quant_of(gguf_stem(file.path.name)) or "default"
    try:
        checkpoint, architecture, _ = read_gguf(file)
        GgufVocabulary(file)
    except UnsupportedError as error:
        survey = attrs.evolve(_survey_for_ggml(file, name, files.weight_bytes, engine), reason=f"not fused: {error}")
    else:
        variant = Variant(name, *gguf_weight_bytes(checkpoint, architecture))
        survey = survey_architecture(architecture, checkpoint.config["model_type"], engine, [variant])
        survey = survey if backend == "pt" else attrs.evolve(survey, runner=None)
    return _with_other_files(survey, files) if files.other_files else survey


def _survey_for_ggml(file: GgufFile, name: str, file_bytes: int, engine: EngineConfig) -> Survey:
    model_type = file.get("general.architecture", str) or ""

    def number(key: str) -> float:
        """A key that has a value for each layer gives their mean."""
        value = file.metadata.get(f"{model_type}.{key}")
        return float(np.mean(value)) if isinstance(value, int | np.ndarray) and np.size(value) else 0

    def count(tensors: Iterable[Tensor]) -> int:
        return sum(math.prod(tensor.shape) for tensor in tensors)

    tensors, is_tied = file.tensors.values(), "output.weight" not in file.tensors
    total = max(1, count(tensors))
    tables = count(each for each in tensors if each.name.startswith(_NOT_MULTIPLIED[is_tied:]))
    idle_share = 1 - (number("expert_used_count") / number("expert_count") if number("expert_count") else 1)
    num_active = int(total - tables - idle_share * count(each for each in tensors if "_exps." in each.name))
    num_heads = number("attention.head_count")
    key_size = number("attention.key_length") or (number("embedding_length") / num_heads if num_heads else 0)
    per_head = key_size + (number("attention.value_length") or key_size)
    num_values = number("block_count") * (number("attention.head_count_kv") or num_heads) * per_head
    return Survey(
        model_type=model_type,
        runner=None,
        num_weights=total,
        num_active_weights=num_active,
        context_length=asked_length(engine.max_model_len, int(number("context_length")) or 2048),
        variants=[Variant(name, file_bytes, file_bytes * num_active // total)],
        block_bytes=int(BLOCK_SIZE * num_values * (4 if engine.kv_cache_dtype == "float32" else 2)),
    )


def _with_other_files(survey: Survey, files: Preview) -> Survey:
    """Their headers have megabytes each, so they are judged by their sizes."""
    (own,), others = survey.variants, []
    quants = [own.name, *map(_quant_of, files.other_files)]
    for stem, size in sorted(files.other_files.items(), key=lambda item: item[1]):
        name, ratio = _quant_of(stem), size / files.weight_bytes
        name = name if name and quants.count(name) == 1 else f"{stem}.gguf"
        others.append(Variant(name, int(own.num_bytes * ratio), int(own.active_bytes * ratio)))
    note = (
        f"Only the header of {own.name} was read, and the others go by their sizes. For the runner of one, show "
        f"{files.model.model_id}:{others[0].name}."
    )
    return attrs.evolve(survey, variants=[own, *others], notes=[*survey.notes, note])


def _quant_of(stem: str) -> str | None:
    return found[0].upper() if (found := _QUANT.search(stem)) else None
