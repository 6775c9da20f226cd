"""Builds an engine around a runner: the draft model, the KV cache, and the context that fits it."""

import logging

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.budget import encoded_budget, fit_context, plan_pool
from openllm.engine.cache.cache import Cache
from openllm.engine.cache.disk import DiskCache
from openllm.engine.cache.needs import tokens_that_fit, with_draft
from openllm.engine.engine import Engine
from openllm.engine.speculation.draft import Drafter
from openllm.engine.speculation.speculator import Speculator
from openllm.models.config_values import asked_length
from openllm.models.gguf.reading import open_gguf
from openllm.runners.choose import Chosen, choose_runner
from openllm.runners.fused.runner import FusedRunner
from openllm.runners.step import BLOCK_SIZE, CacheNeeds, Runner
from openllm.store.folders import is_gguf
from openllm.store.prefix_files import PrefixFiles
from openllm.weights.checkpoint import Checkpoint
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.quantized_config import AT_LOAD, checkpoint_method
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")

_DEFAULT_DRAFT_COST = 0.1


def assemble(spec: ModelSpec, target: Chosen, runner: Runner, *, is_encoder_decoder: bool) -> tuple[Engine, int]:
    """Return the engine and its context length, which is lowered if the KV cache cannot hold one whole context.

    `runner` is the target's own, or one around it.
    """
    drafter = None if spec.draft is None else _load_drafter(spec, spec.draft, target)
    runners = [target.runner] if drafter is None else [target.runner, drafter.runner]
    num_contexts = 2 if is_encoder_decoder else 1  # its prompt and its output may each fill the context
    full_length = _asked_length(spec.engine.max_model_len, target)
    needs = target.runner.cache_needs
    if drafter is not None:
        needs = with_draft(needs, drafter.runner.cache_needs)
    pool = _plan_pool(spec, target, runners, num_contexts * full_length, needs)
    _log_size(pool, sum(runner.block_bytes for runner in runners), target.runner.is_paged(None))
    for each in runners:
        each.allocate(pool.num_blocks)
    context_length = fit_context(
        full_length, tokens_that_fit(needs, pool.num_blocks, num_contexts * full_length) // num_contexts
    )
    speculator = Speculator(prompt_lookup=spec.engine.prompt_lookup is not False, drafter=drafter)
    cache = Cache(pool, _open_disk_cache(spec, pool, runners))
    max_encoded_bytes = encoded_budget(pool, target.runner.block_bytes)
    return Engine(runner, cache, spec.engine.max_num_seqs, speculator, max_encoded_bytes), context_length


def _asked_length(asked: int | None, target: Chosen) -> int:
    limit = target.runner.context_length
    # The torch runners have checked this, and may since have set positions aside for an adapter's own tokens.
    return asked_length(asked, limit) if target.model is None else min(asked or limit, limit)


def _plan_pool(spec: ModelSpec, target: Chosen, runners: list[Runner], max_tokens: int, needs: CacheNeeds) -> BlockPool:
    block_bytes = sum(runner.block_bytes for runner in runners)
    if target.model is None:
        num_mapped = sum(runner.matrix_bytes() for runner in runners if isinstance(runner, FusedRunner))
        return plan_pool(spec.engine, block_bytes, max_tokens, num_weight_bytes=num_mapped, needs=needs)
    from openllm.runners.pytorch.devices import gpu_kv_budget

    return plan_pool(
        spec.engine, block_bytes, max_tokens, gpu_bytes=gpu_kv_budget(target.model, spec.engine), needs=needs
    )


def _log_size(pool: BlockPool, block_bytes: int, keeps_prefixes: bool) -> None:
    def size(num_blocks: int) -> str:
        num_tokens = num_blocks // len(pool.needs.windows) * BLOCK_SIZE
        return f"{num_tokens} tokens, in {num_blocks * block_bytes / 2**20:.1f} MiB"

    message = f"The KV cache holds up to {size(pool.num_blocks)}."
    if keeps_prefixes:
        message += f" Of past prompts it keeps {size(pool.max_cached)}."
    if pool.needs.state_blocks:
        message += f" A snapshot of the recurrent state takes the room of {size(pool.needs.state_blocks)}."
    logger.info(message)


def _open_disk_cache(spec: ModelSpec, pool: BlockPool, runners: list[Runner]) -> DiskCache | None:
    if spec.engine.disk_cache_size is None:
        return None
    fused = [runner for runner in runners if isinstance(runner, FusedRunner)]
    if len(fused) < len(runners):
        message = "Only the fused runner, on a CPU, keeps prompts on disk: leave out --disk-cache-size."
        raise UnsupportedError(message, param="disk_cache_size")
    if spec.engine.disk_cache_size < (least := (1 + pool.needs.state_blocks) * fused[0].block_bytes):
        message = f"disk_cache_size is too small to keep a prompt: give over {-(-least // 2**20)}MiB."
        raise UnsupportedError(message, param="disk_cache_size")
    files = PrefixFiles(spec.files.cache_dir, int(spec.engine.disk_cache_size))
    logger.info("Up to %d MiB of past prompts are kept in %s.", spec.engine.disk_cache_size // 2**20, files.folder)
    identity = b"".join(runner.identity() for runner in fused)
    return DiskCache(pool, [runner.memory for runner in fused], files, identity)


def _load_drafter(spec: ModelSpec, files: ModelFiles, target: Chosen) -> Drafter:
    if not target.runner.is_paged(None):
        raise _draft_refusal("The model runs on the plain runner, which cannot check guesses: omit the draft model.")
    model, draft = _checkpoint(spec.files), _checkpoint(files)
    ours, theirs = model.vocabulary, draft.vocabulary
    if ours and theirs and not (ours.items() <= theirs.items() or theirs.items() <= ours.items()):
        raise _draft_refusal("The draft model has another vocabulary: choose one with the model's own tokenizer.")
    # Either checkpoint may be GPTQ or AWQ when the other is not. Each is recognised from its own config.
    quantize = spec.engine.quantize if spec.engine.quantize in AT_LOAD and not checkpoint_method(files.path) else None
    types = {"quantize": None, "dtype": "auto"} if is_gguf(files.path) else {"quantize": quantize}
    engine = EngineConfig(**spec.engine.changed_values() | types | {"max_model_len": None})
    draft_spec = ModelSpec(files=files, engine=engine, trust_remote_code=spec.trust_remote_code)
    runner = choose_runner(draft_spec, {}, role="draft model").runner
    if not runner.is_paged(None):
        raise _draft_refusal("The draft model needs the plain runner, which cannot guess: choose a decoder model.")
    if not (ours and theirs) and runner.vocab_size != target.runner.vocab_size:
        raise _draft_refusal(
            f"The draft model's vocabulary has {runner.vocab_size} tokens and the model's {target.runner.vocab_size}: "
            "choose one with the model's own tokenizer."
        )
    # A step for one sequence is bound by reading the weights.
    cost = draft.num_bytes / model.num_bytes if draft.num_bytes and model.num_bytes else _DEFAULT_DRAFT_COST
    return Drafter(runner, target.runner.vocab_size, cost)


def _checkpoint(files: ModelFiles) -> Checkpoint:
    try:
        return open_gguf(files.path).checkpoint if is_gguf(files.path) else FolderCheckpoint(files.path)
    except UnsupportedError as error:
        raise _draft_refusal(f"The pt backend cannot run {files.path}, since {error}: choose another draft.") from None


def _draft_refusal(message: str) -> UnsupportedError:
    return UnsupportedError(message, param="draft_model")
