"""Import a package that OpenLLM does not require."""

import importlib
from types import ModuleType

from openllm_core.exceptions import MissingDependencyError


def import_optional(package: str) -> ModuleType:
    """Import `package`, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise MissingDependencyError(f"This needs {package}: run `pip install {package}`.") from error
