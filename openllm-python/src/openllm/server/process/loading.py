"""From a service's settings to its loaded `LLM`."""

import pkgutil
import sys
from pathlib import Path

from openllm.llm.llm import LLM
from openllm.machine.devices import Placement
from openllm.server.config import ServiceSettings
from openllm.store import pins
from openllm_core.exceptions import ValidationError


def load_llm(settings: ServiceSettings, placement: Placement) -> LLM:
    """Confine this process to its share of the machine, then download and load the version that its server serves."""
    placement.apply()
    pins.join_server()
    llm = find_class(settings.server.llm_class)(**settings.llm_keywords(placement))
    llm.load()
    return llm


def find_class(name: str | None) -> type[LLM]:
    if name is None:
        return LLM
    # Last, so that a file in the working folder cannot stand in for an installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        message = f"Cannot import {name!r} ({error}): give module:Class, for a module that is installed or lies here."
        raise ValidationError(message, param="llm_class") from error
    if not (isinstance(found, type) and issubclass(found, LLM)):
        raise ValidationError(f"{name!r} is not a subclass of openllm.LLM: give module:Class.", param="llm_class")
    return found
