"""What a matcher's process is asked, what it answers, and what it may spend."""

from typing import NamedTuple

from openllm_core.backend import Constraint
from openllm_core.exceptions import OverloadedError, ValidationError

COMPILE_SECONDS = 5.0
TOKEN_SECONDS = 0.4
"""Both are processor time, so a busy machine refuses no more than an idle one."""
MEMORY_BYTES = 256 * 2**20


class Compile(NamedTuple):
    """The first message. It makes matcher 0, and is answered by `Compiled`, or by an error."""

    constraint: Constraint
    seconds: float
    is_follower: bool
    """Whether another program's llguidance will mask the logits. Ours then tries the grammar first, and follows."""


class Advance(NamedTuple):
    """It is answered by a `Position`, or by an error."""

    source: int
    target: int
    """The matcher that takes the token. If it is not `source`, it begins as a copy of that."""
    token_id: int
    unused: list[int]


class Position(NamedTuple):
    """Where a matcher stands."""

    mask: bytes
    """One bit for each token that may come next."""
    is_accepting: bool
    is_complete: bool
    failure: str | None
    """Why there is no mask. It matters only if the output goes on."""
    seconds: float
    """What llguidance took to get here: to compile, or for the last token."""
    is_large: bool
    """Whether the process holds too much memory to be kept for further requests."""


class Compiled(NamedTuple):
    position: Position
    lark: str
    """For a follower: the grammar for the other program. What is added to its end continues its start rule."""


class ConstraintError(ValidationError):
    """A constraint cannot be enforced. That may show only within a reply, and is still the request's fault."""

    def __init__(self, message: str, *, param: str | None = "response_format") -> None:
        super().__init__(message, param=param)


def refusal(constraint: Constraint, reason: str) -> ConstraintError:
    name = {"json_schema": "JSON schema", "reply": "format of the reply"}.get(constraint.kind, constraint.kind)
    return ConstraintError(f"The {name} cannot be enforced: {one_line(reason)}")


def no_room(error: OSError) -> OverloadedError:
    return OverloadedError(f"No process could be started for the constraint: {error.strerror}.")


def one_line(message: str) -> str:
    return " ".join(message.split())[:300].encode(errors="backslashreplace").decode()
