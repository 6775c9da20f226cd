"""Surveys a GGUF file by its header, which may be read from the hub."""

import math
from collections.abc import Iterable

import attrs

from openllm.forecast.checkpoints import survey_architecture
from openllm.forecast.survey import Survey, Variant
from openllm.llm.footprint import Footprint, gguf_footprint, with_tower
from openllm.llm.ollama import modelfile_of, with_context
from openllm.models.config_values import asked_length
from openllm.models.gguf.reading import read_gguf
from openllm.runners.fused.sizes import gguf_weight_bytes
from openllm.store.preview import Preview
from openllm.store.references import gguf_quant
from openllm.store.selection import gguf_stem
from openllm.weights.gguf.file import GgufFile
from openllm.weights.gguf.header import Tensor, open_on_disk
from openllm.weights.gguf.vocabulary import GgufVocabulary
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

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
        sizes = {name: gguf_weight_bytes(checkpoint, architecture)}
        survey = survey_architecture(architecture, checkpoint.config["model_type"], engine, sizes)
        survey = survey if backend == "pt" else attrs.evolve(survey, runner=None)
    survey = _with_other_files(survey, files) if files.other_files else survey
    if survey.runner != "fused":
        return survey
    variants = [each._replace(footprint=_with_tower(each.footprint, files, engine)) for each in survey.variants]
    return attrs.evolve(survey, variants=variants)


def _with_tower(footprint: Footprint, files: Preview, engine: EngineConfig) -> Footprint:
    """One that is still on the hub goes by its file's size."""
    if files.projector_bytes or files.opener:
        return attrs.evolve(footprint, weights=footprint.weights + files.projector_bytes)
    return with_tower(footprint, files.model.path, engine, files.model.projector)


def _survey_for_ggml(file: GgufFile, name: str, file_bytes: int, engine: EngineConfig) -> Survey:
    model_type = file.get("general.architecture", str) or ""
    footprint = gguf_footprint(file, file_bytes, engine, may_fuse=False)
    num_experts, num_chosen = (file.get(f"{model_type}.{key}", int) for key in ("expert_count", "expert_used_count"))

    def count(tensors: Iterable[Tensor]) -> int:
        return sum(math.prod(tensor.shape) for tensor in tensors)

    tensors, is_tied = file.tensors.values(), "output.weight" not in file.tensors
    total = max(1, count(tensors))
    tables = count(each for each in tensors if each.name.startswith(_NOT_MULTIPLIED[is_tied:]))
    idle_share = 1 - num_chosen / num_experts if num_experts and num_chosen else 0
    num_active = int(total - tables - idle_share * count(each for each in tensors if "_exps." in each.name))
    return Survey(
        model_type=model_type,
        runner=None,
        num_weights=total,
        num_active_weights=num_active,
        num_head_weights=count(each for each in tensors if each.name == "token_embd.weight"),
        context_length=asked_length(engine.max_model_len, footprint.context_length),
        variants=[Variant(name, footprint, file_bytes, file_bytes * num_active // total)],
    )


def _with_other_files(survey: Survey, files: Preview) -> Survey:
    """Their headers have megabytes each, so they are judged by their sizes."""
    (own,), others = survey.variants, []
    quants = [own.name, *map(_quant_of, files.other_files)]
    for stem, size in sorted(files.other_files.items(), key=lambda item: item[1]):
        name, ratio = _quant_of(stem), size / files.weight_bytes
        name = name if name and quants.count(name) == 1 else f"{stem}.gguf"
        footprint = attrs.evolve(own.footprint, weights=int(own.footprint.weights * ratio))
        others.append(Variant(name, footprint, int(own.held_bytes * ratio), int(own.active_bytes * ratio)))
    note = (
        f"Only the header of {own.name} was read, and the others go by their sizes. For the runner of one, show "
        f"{files.model.model_id}:{others[0].name}."
    )
    return attrs.evolve(survey, variants=[own, *others], notes=[*survey.notes, note])


def _quant_of(stem: str) -> str | None:
    return quant.upper() if (quant := gguf_quant(file := f"{stem}.gguf")) != file else None
