"""The adapter that a request names."""

from collections.abc import Collection

from openllm_core.exceptions import NotFoundError
from openllm_core.suggestions import did_you_mean


def check_adapter(name: object, loaded: Collection[str]) -> None:
    if not isinstance(name, str) or name not in loaded:
        name = str(name)[:200]  # Looking for a near miss costs time for each character.
        hint = did_you_mean(name, loaded) or f" Loaded: {', '.join(loaded) or 'none'}."
        raise NotFoundError(f"There is no adapter named {name!r}.{hint}")
