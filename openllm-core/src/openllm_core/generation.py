"""How a prompt is continued. Every default is neutral: it leaves the model's distribution as it is."""

import logging
import os
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

from openllm_core.conversion import structure
from openllm_core.exceptions import UnsupportedError, ValidationError
from openllm_core.fields import Field, setting
from openllm_core.settings import Settings, fields_of
from openllm_core.suggestions import did_you_mean

logger = logging.getLogger("openllm")

_RETIRED_FIELDS = {
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "use_cache": True,
    "use_beam_search": False,
    "renormalize_logits": False,
    "remove_invalid_values": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_scores": False,
}
"""Each with the one value at which it changes nothing. A stored Bento's OPENLLM_CONFIG may hold any of them."""

_DO_SAMPLE = Field(name="do_sample", type=bool)


def _zero_for_off(top_k: object) -> object:
    return 0 if top_k in (-1, "-1") else top_k  # vLLM's clients say -1


def _without_empty_strings(stop: object) -> tuple[str, ...]:
    return tuple(filter(None, structure(stop, tuple[str, ...])))


@attrs.frozen(init=False)
class GenerationConfig(Settings):
    """The settings of one generation."""

    variable_prefix: ClassVar[str] = "OPENLLM_GENERATION_"

    max_new_tokens: int | None = setting(
        None,
        "The most tokens to generate. Unset, a reply may fill the context.",
        minimum=1,
        aliases=("max_tokens",),
        flags=("--max-new-tokens", "--max-tokens"),
    )
    min_new_tokens: int = setting(
        0, "Forbid end tokens until this many tokens are generated.", minimum=0, aliases=("min_tokens",)
    )
    min_length: int = setting(0, "Forbid end tokens until prompt and output together are this long.", minimum=0)
    max_time: float | None = setting(None, "End the output after this many seconds.", above=0)

    temperature: float = setting(1.0, "Divide the logits by this before sampling. 0 is greedy.", minimum=0, maximum=2)
    top_k: int = setting(0, "Sample among this many likeliest tokens. 0 is off.", minimum=0, prepare=_zero_for_off)
    top_p: float = setting(
        1.0, "Sample among the fewest likeliest tokens whose probabilities add up to this.", minimum=0, maximum=1
    )
    min_p: float = setting(0.0, "Drop tokens less probable than this share of the likeliest.", minimum=0, maximum=1)
    typical_p: float = setting(
        1.0, "Sample among the most typical tokens whose probabilities add up to this.", above=0, maximum=1
    )
    epsilon_cutoff: float = setting(0.0, "Drop tokens less probable than this.", minimum=0, maximum=1)
    eta_cutoff: float = setting(
        0.0, "Like epsilon_cutoff, but the cut-off falls when the model is unsure.", minimum=0, maximum=1
    )

    repetition_penalty: float = setting(
        1.0, "Above 1, make the tokens of the prompt and the output less likely.", above=0
    )
    repetition_window: int = setting(0, "repetition_penalty counts only this many last tokens. 0 is all.", minimum=0)
    presence_penalty: float = setting(
        0.0, "Subtract this from the logit of each token that is in the output.", minimum=-2, maximum=2
    )
    frequency_penalty: float = setting(
        0.0, "Subtract this from a token's logit for each time it is in the output.", minimum=-2, maximum=2
    )
    no_repeat_ngram_size: int = setting(0, "Never repeat a run of this many tokens. 0 is off.", minimum=0)
    bad_words_ids: tuple[tuple[int, ...], ...] = setting(
        (), "Runs of token ids that are never generated.", minimum=0, max_items=4096, metavar="ID,ID"
    )
    suppress_tokens: tuple[int, ...] = setting((), "Token ids that are never generated.", minimum=0, metavar="ID")
    logit_bias: dict[int, float] = setting(
        {},
        "Numbers to add to the logits, by token id.",
        minimum=-100,
        maximum=100,
        metavar="JSON",
        expects="a mapping from token ids to numbers between -100 and 100",
    )

    seed: int | None = setting(
        None,
        "Make sampling repeatable.",
        minimum=-(2**63),
        maximum=2**64 - 1,
        expects="a whole number that fits 64 bits",
    )
    n: int = setting(1, "How many choices to return.", minimum=1, maximum=128, aliases=("num_return_sequences",))
    best_of: int | None = setting(None, "Sample this many choices and return the n likeliest.", minimum=1, maximum=128)
    num_beams: int = setting(1, "Above 1, run a beam search of this width.", minimum=1, maximum=128)
    length_penalty: float = setting(
        1.0, "A beam's score is divided by its length to this power.", minimum=-10, maximum=10
    )
    early_stopping: bool = setting(False, "End a beam search as soon as num_beams beams have finished.")

    stop: tuple[str, ...] = setting(
        (), "Strings that end the output and are left out of it.", max_items=256, prepare=_without_empty_strings
    )
    stop_token_ids: tuple[int, ...] = setting((), "Further token ids that end the output.", minimum=0, metavar="ID")
    ignore_eos: bool = setting(False, "Go on past the model's own end tokens.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")

    logprobs: int | None = setting(
        None, "Return each new token's log-probability, and those of this many likeliest.", minimum=0, maximum=100
    )
    prompt_logprobs: int | None = setting(None, "Like logprobs, for the prompt's tokens.", minimum=0, maximum=100)

    pad_token_id: int | None = setting(None, "The padding token. Unset, the checkpoint's.", minimum=0)
    bos_token_id: int | None = setting(None, "The token that begins a text. Unset, the checkpoint's.", minimum=0)
    eos_token_id: tuple[int, ...] = setting(
        (), "The model's end tokens. Unset, the checkpoint's.", minimum=0, metavar="ID"
    )

    @classmethod
    def keywords(cls) -> frozenset[str]:
        return super().keywords() | {*_RETIRED_FIELDS, _DO_SAMPLE.name}

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        current = dict(values)
        for name in _RETIRED_FIELDS.keys() & current.keys():
            _refuse_unless_neutral(name, current.pop(name))
        if _DO_SAMPLE.convert(current.pop(_DO_SAMPLE.name, None)) is False:
            current["temperature"] = 0.0  # transformers' way to ask for greedy decoding
        return super().checked(current)

    @classmethod
    def read_environment(cls, *, skip: frozenset[str] = frozenset()) -> dict[str, Any]:
        known = [variable for field in fields_of(cls).values() for variable in field.variables]
        for variable in os.environ:
            if variable.startswith(cls.variable_prefix) and variable not in known:
                logger.warning("%s is not a setting, and is ignored.%s", variable, did_you_mean(variable, known))
        return super().read_environment(skip=skip)

    def _check_together(self) -> None:
        if self.best_of is not None and self.best_of < self.n:
            raise ValidationError(f"best_of ({self.best_of}) must be at least n ({self.n}).", param="best_of")
        if 1 < self.num_beams < self.n:
            raise ValidationError(f"num_beams ({self.num_beams}) must be at least n ({self.n}).", param="num_beams")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise ValidationError(
                f"min_new_tokens ({self.min_new_tokens}) must be at most max_new_tokens ({self.max_new_tokens}).",
                param="min_new_tokens",
            )
        if any(token_id < 0 for token_id in self.logit_bias):
            raise ValidationError("logit_bias holds a negative token id.", param="logit_bias")
        if not all(self.bad_words_ids):
            raise ValidationError("bad_words_ids holds an empty list of token ids.", param="bad_words_ids")


def _refuse_unless_neutral(name: str, value: object) -> None:
    neutral = _RETIRED_FIELDS[name]
    field = Field(name=name, type=bool if isinstance(neutral, bool) else float)
    if field.convert(value) not in (None, neutral):
        cure = "set num_beams instead" if name == "use_beam_search" else f"leave it out or set it to {neutral}"
        raise UnsupportedError(f"{name} is not supported: {cure}.", param=name)
