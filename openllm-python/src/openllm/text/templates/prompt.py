"""A rendered conversation."""

from collections.abc import Callable, Sequence

from openllm.text.images.picture import Picture
from openllm.text.replies.parser import Parser
from openllm.text.templates.literal_text import CutText


class ChatPrompt(CutText):
    """It is a string, so that it can pass through a subclass's `generate`."""

    has_special_tokens: bool = True
    turn_ends: tuple[str, ...] = ()
    is_unfinished: bool = False
    """It ends within a message, which the reply continues."""
    is_thinking: bool = False
    """It ends within the reply's thoughts."""
    pictures: Sequence[Picture] = ()
    placeholder: str = ""
    """It stands for each of the `pictures` in turn, except where it has a cut within it."""
    forks: tuple[int, ...] = ()
    """How many of its characters later prompts are likely to share."""
    call_token: int | None = None
    """The token with which a call begins, if there is one."""
    marker_ids: frozenset[int] = frozenset()
    """What the reply's parser must see, even where it is a special token."""
    new_parser: Callable[[], Parser] | None = None
    """For a reply that may hold more than its answer."""
    has_free_answer: bool = False
    """A constraint, if there is one, is only for the thoughts and the calls."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)
