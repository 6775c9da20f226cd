"""Help with a name that was nearly right."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with a space before it. It is empty if no known name is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.75)
    return f" Did you mean {by_lower_case[matches[0]]!r}?" if matches else ""
