"""A `GenerationConfig` in the terms of other libraries. A setting that one has no word for is refused by name."""

from collections.abc import Set
from typing import Any

from openllm_core.exceptions import UnsupportedError
from openllm_core.generation import GenerationConfig

_ABOUT_TEXT = {"skip_special_tokens"}
_ABOUT_TOKENIZER = {"pad_token_id", "bos_token_id"}

_TRANSFORMERS_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_TRANSFORMERS_NAMES = {"n": "num_return_sequences", "stop": "stop_strings"} | {
    name: name
    for name in (
        *("max_new_tokens", "min_new_tokens", "min_length", "max_time", "repetition_penalty", "no_repeat_ngram_size"),
        *("bad_words_ids", "suppress_tokens", "num_beams", "length_penalty", "early_stopping", *_ABOUT_TOKENIZER),
    )
}
_VLLM_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"} | {
    name: name
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
        *("logit_bias", "seed", "n", "stop", "ignore_eos", "skip_special_tokens", "logprobs", "prompt_logprobs"),
    )
}


def transformers_arguments(config: GenerationConfig) -> dict[str, Any]:
    """Keywords for `transformers.GenerationConfig`."""
    translated = {"logit_bias", "stop_token_ids", "eos_token_id"}
    _refuse_others(
        config, _TRANSFORMERS_NAMES.keys() | _TRANSFORMERS_SAMPLING | translated | _ABOUT_TEXT, "transformers"
    )
    changed = config.changed_values()
    arguments = {new: _as_lists(changed[name]) for name, new in _TRANSFORMERS_NAMES.items() if name in changed}
    arguments["do_sample"] = config.temperature > 0 and config.num_beams == 1
    if arguments["do_sample"]:
        # Left unset, transformers' top_k is 50 and not off.
        arguments |= {name: changed[name] for name in _TRANSFORMERS_SAMPLING & changed.keys()} | {"top_k": config.top_k}
    if end_ids := [*config.eos_token_id, *config.stop_token_ids]:
        arguments["eos_token_id"] = end_ids
    if config.logit_bias:
        arguments["sequence_bias"] = [[[token_id], bias] for token_id, bias in config.logit_bias.items()]
    return arguments


def vllm_arguments(config: GenerationConfig) -> dict[str, Any]:
    """Keywords for `vllm.SamplingParams`."""
    _refuse_others(config, _VLLM_NAMES.keys() | {"stop_token_ids", "eos_token_id"} | _ABOUT_TOKENIZER, "vLLM")
    # max_tokens is passed even when it is None: vLLM's own default would cut a reply at 16 tokens.
    arguments = {new: _as_lists(getattr(config, name)) for name, new in _VLLM_NAMES.items()}
    end_ids = [*config.stop_token_ids, *(() if config.ignore_eos else config.eos_token_id)]
    return arguments | {"stop_token_ids": end_ids, "logit_bias": config.logit_bias or None}


def _refuse_others(config: GenerationConfig, known: Set[str], library: str) -> None:
    if unknown := sorted(config.changed_fields() - known):
        raise UnsupportedError(f"{library} has no setting like {unknown[0]}: leave it out.", param=unknown[0])


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
