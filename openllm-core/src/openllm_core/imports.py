"""Import a package that OpenLLM does not require."""

import importlib
import importlib.util
import re
import sys
from types import ModuleType

from openllm_core.exceptions import MissingDependencyError


def import_optional(package: str) -> ModuleType:
    """Import `package`, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise MissingDependencyError(f"This needs {package}: run `{pip_install(package)}`.") from error


def pip_install(*arguments: str) -> str:
    """The command that installs into this very environment. The `pip` on the user's PATH may be another's."""
    has_pip = importlib.util.find_spec("pip") is not None  # uv leaves it out of the environments that it makes.
    start = (
        [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", sys.executable]
    )
    # Double quotes are the ones that every shell knows.
    return " ".join(word if re.fullmatch(r"[\w./:\\-]+", word) else f'"{word}"' for word in [*start, *arguments])
