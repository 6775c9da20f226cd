"""A request as vLLM's `SamplingParams`. What vLLM would take to mean something else is refused."""

import math
import random
from typing import NoReturn

import attrs
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from openllm_core.backend import Request
from openllm_core.exceptions import UnsupportedError
from openllm_core.generation import GenerationConfig

_BEAMS = {"num_beams", "length_penalty", "early_stopping"}
_CUTOFFS = {"typical_p", "epsilon_cutoff", "eta_cutoff"}
_LACKING = {"repetition_window", "no_repeat_ngram_size", "bad_words_ids", *_CUTOFFS, *_BEAMS}
_LACKING_WITH_SPECULATION = {"min_p", "logit_bias", "suppress_tokens"}

_GREEDY_BELOW, _COLDEST = 1e-5, 0.01
"""vLLM raises a temperature between the two to the second."""
_MAX_BIASES, _MAX_END_IDS = 1024, 100
"""vLLM's sampler for GPUs dies, engine and all, beyond 1024 and 128. It adds the checkpoint's end tokens to ours."""


@attrs.frozen(kw_only=True)
class Translator:
    vocab_size: int
    eos_token_id: int | None
    """The tokenizer's, which vLLM's grammars and its `min_tokens` take for an end whatever a request says."""
    speculates: bool
    adapts_head: bool
    """Whether an adapter changes the output layer. vLLM's engine then dies at a request for prompt logprobs."""

    @property
    def capabilities(self) -> frozenset[str]:
        lacking = _LACKING | (_LACKING_WITH_SPECULATION if self.speculates else set())
        lacking |= {"prompt_logprobs"} if self.adapts_head else set()
        return frozenset({*attrs.fields_dict(GenerationConfig), "adapter"} - lacking)

    def choices_of(self, request: Request, lark: str | None) -> list[SamplingParams]:
        config = request.config
        end_ids = sorted({*config.stop_token_ids, *(() if config.ignore_eos else config.eos_token_id)})
        biases = config.logit_bias | dict.fromkeys(config.suppress_tokens, -math.inf)
        min_tokens = _min_tokens(request) if end_ids else 0
        _check_sampling(config, len(biases), len(end_ids))
        self._check_ending(request, end_ids, min_tokens)
        return [
            SamplingParams(
                max_tokens=config.max_new_tokens,
                min_tokens=min_tokens,
                temperature=0 if config.temperature < _GREEDY_BELOW else config.temperature,
                top_k=min(config.top_k, self.vocab_size) if config.top_p else 1,
                top_p=config.top_p or 1,
                min_p=config.min_p,
                repetition_penalty=min(max(config.repetition_penalty, 1e-20), 1e20),  # beyond, float32 overflows
                presence_penalty=config.presence_penalty,
                frequency_penalty=config.frequency_penalty,
                logit_bias=biases or None,
                seed=_seed(config, index),
                stop_token_ids=end_ids,
                ignore_eos=True,  # The request lists its end tokens, and vLLM would add the checkpoint's.
                logprobs=self._at_most_all(config.logprobs),
                prompt_logprobs=self._at_most_all(config.prompt_logprobs),
                structured_outputs=self._structure(lark, end_ids) if lark else None,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            for index in range(config.n)
        ]

    def _structure(self, lark: str, end_ids: list[int]) -> StructuredOutputsParams:
        """Where a grammar may end, vLLM allows only the tokenizer's end token. So the others close the grammar."""
        if others := ",".join(str(token_id) for token_id in end_ids if token_id != self.eos_token_id):
            lark += f" <[{others}]>" + "?" * (self.eos_token_id in end_ids)
        return StructuredOutputsParams(grammar=lark)

    def _at_most_all(self, num_likeliest: int | None) -> int | None:
        return num_likeliest and min(num_likeliest, self.vocab_size)

    def _check_ending(self, request: Request, end_ids: list[int], min_tokens: int) -> None:
        if request.constraint and request.config.logprobs is not None:
            message = "vLLM has no logprobs of the model's own under a constraint: leave out logprobs and best_of."
            _refuse("logprobs", message)
        if (min_tokens or (request.constraint and not end_ids)) and self.eos_token_id not in (None, *end_ids):
            name = "ignore_eos" if request.config.ignore_eos else "eos_token_id"
            what = "a minimum length" if min_tokens else "structured output"
            _refuse(name, f"For {what}, vLLM needs token {self.eos_token_id} to end the output: leave out {name}.")


def _check_sampling(config: GenerationConfig, num_biases: int, num_end_ids: int) -> None:
    if _GREEDY_BELOW <= config.temperature < _COLDEST:
        _refuse("temperature", f"vLLM cannot sample below a temperature of {_COLDEST}: use that, or 0 for greedy.")
    if config.min_p and 0 < config.top_p < 1 and config.temperature >= _GREEDY_BELOW:
        _refuse("min_p", "vLLM applies min_p before top_p, which keeps other tokens: set top_p to 1, or min_p to 0.")
    if num_biases > _MAX_BIASES:
        name = "logit_bias" if config.logit_bias else "suppress_tokens"
        _refuse(name, f"vLLM takes {_MAX_BIASES} tokens in logit_bias and suppress_tokens together: give fewer.")
    if num_end_ids > _MAX_END_IDS:
        _refuse("stop_token_ids", f"vLLM takes {_MAX_END_IDS} end tokens and stop_token_ids together: give fewer.")


def _min_tokens(request: Request) -> int:
    config = request.config
    wanted = config.min_new_tokens or max(config.min_length - len(request.token_ids), 0)
    return min(wanted, config.max_new_tokens or wanted)


def _seed(config: GenerationConfig, index: int) -> int | None:
    """vLLM takes -1 for no seed and only 63 bits, and gives choice 1 of one seed the tokens of the next seed's 0."""
    return None if config.seed is None else random.Random(f"{config.seed}/{index}").getrandbits(63)


def _refuse(param: str, message: str) -> NoReturn:
    raise UnsupportedError(message, param=param)
