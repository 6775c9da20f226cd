"""Inside a matcher's process: one constraint's matchers, one for each output that it holds."""

import re
import resource
import time

import llguidance

from openllm.engine.constraints.lark import to_lark
from openllm.engine.constraints.messages import Advance, Compile, Compiled, ConstraintError, Position, refusal
from openllm.engine.constraints.replies import ReplyConstraint
from openllm.engine.constraints.schemas import OBJECTION
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm_core.backend import Constraint

_OWN_LIMITS = llguidance.LLParserLimits(
    # Far above the defaults, which refuse what takes a few milliseconds. The process's timer is the bound.
    max_items_in_row=100_000,
    step_max_items=2_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
_DEFAULT_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LARGE_BYTES = 64 * 2**20
_TOO_COMPLEX = "it is too complex. Make it less ambiguous, or lower its counts of repeats."
_CAUSES = {
    "oneOf constraints are not supported": (
        "one value may fit two alternatives of a oneOf, or they are behind $ref. Use anyOf, or write each out "
        "with its own type, or with a required property that has its own const."
    ),
    "NoExtensionBias": "it leads to a place from which no token of this model can go on.",
    "recursion limit exceeded": "it nests too deeply.",
    **dict.fromkeys(["Too many items", "Current row has", "lexer error", "lexer_fuel", "too big"], _TOO_COMPLEX),
}
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)
_PLACE = re.compile(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?")


class Matchers:
    def __init__(self, vocabulary: Vocabulary, order: Compile) -> None:
        self._vocabulary = vocabulary
        self._order = order
        self._matchers: dict[int, llguidance.LLMatcher] = {}

    def compile(self) -> Compiled:
        constraint, is_follower = self._order.constraint, self._order.is_follower
        reply = ReplyConstraint(constraint.source) if constraint.kind == "reply" else None
        if reply and reply.begun and is_follower:
            raise refusal(constraint, "this backend cannot go on within JSON that the last message has begun.")
        try:
            token_id = self._vocabulary.token_id
            lark = reply.to_lark(token_id, self._find_fault) if reply else to_lark(constraint, token_id)
            if is_follower:
                # The other tokenizer would force tokens that it then rejects, and work out fixed text of any length.
                lark = f'start: %lark {{{lark}\n%llguidance {{"no_forcing": true}}\n}}'
            began = time.process_time()
            limits = _DEFAULT_LIMITS if is_follower else _OWN_LIMITS
            matcher = llguidance.LLMatcher(self._vocabulary.tokenizer, lark, log_level=0, limits=limits)
        except ConstraintError:
            raise
        except ValueError as error:
            raise refusal(constraint, str(error)) from None
        except RecursionError:
            raise refusal(constraint, "it nests too deeply.") from None
        if reply and reply.begun and not matcher.consume_tokens(self._vocabulary(reply.begun.encode())):
            raise refusal(constraint, "the last message begins JSON that does not fit the schema.")
        seconds = time.process_time() - began
        position = self._position(matcher, began, with_mask=True)  # some limits are only met here
        if position.failure:
            raise refusal(constraint, position.failure)
        self._matchers[0] = matcher
        return Compiled(position._replace(seconds=seconds), lark if is_follower else "")

    def advance(self, order: Advance) -> Position:
        for number in order.unused:
            self._matchers.pop(number, None)
        if order.target != order.source:
            self._matchers[order.target] = self._matchers[order.source].deep_copy()
        matcher, began = self._matchers[order.target], time.process_time()
        if not matcher.consume_token(order.token_id):
            # A follower meets this when the other program's matcher has failed, and allows nothing but its end token.
            raise refusal(self._order.constraint, _TOO_COMPLEX if self._order.is_follower else self._cause_of(matcher))
        # A follower's masks only serve to meet the limits. JSON needs none, since an early end shows there.
        is_followed_json = self._order.is_follower and self._order.constraint.kind == "json_schema"
        return self._position(matcher, began, with_mask=not is_followed_json)

    def _find_fault(self, constraint: Constraint) -> str | None:
        try:
            lark = to_lark(constraint, self._vocabulary.token_id)
        except ValueError as error:
            return str(error)
        is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(
            lark, self._vocabulary.tokenizer, limits=_OWN_LIMITS
        )
        return _cause(messages[0], constraint) if is_error else None

    def _position(self, matcher: llguidance.LLMatcher, began: float, *, with_mask: bool) -> Position:
        is_complete = matcher.is_stopped() and not matcher.is_error()
        is_accepting = matcher.is_accepting()
        self._vocabulary.unspellable = None
        mask = matcher.compute_bitmask() if with_mask else b""
        failure = self._cause_of(matcher) if matcher.is_error() else None
        if (byte := self._vocabulary.unspellable) is not None:
            failure = f"it demands the byte {byte:#04x}, for which this model has no token."
        touched = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()  # since the fork
        return Position(mask, is_accepting, is_complete, failure, time.process_time() - began, touched > _LARGE_BYTES)

    def _cause_of(self, matcher: llguidance.LLMatcher) -> str:
        return _cause(matcher.get_error(), self._order.constraint)


def _cause(error: str, constraint: Constraint) -> str:
    """llguidance's own words name options that a request cannot set, and places in the Lark that we wrote."""
    error = _QUOTED_SOURCE.sub("", error)
    if OBJECTION in error:
        return error.partition(OBJECTION)[2]
    if constraint.kind != "grammar":
        error = _PLACE.sub("", error)
    return next((cause for sign, cause in _CAUSES.items() if sign in error), error)
