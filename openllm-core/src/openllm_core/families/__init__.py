"""The built-in families. Each is data: a name, its models, and whatever their checkpoints do not say themselves."""

from openllm_core.configuration import LLMConfig
from openllm_core.families import base, chat, instruction

BUILT_IN: tuple[type[LLMConfig], ...] = tuple(
    family
    for module in (base, chat, instruction)
    for family in vars(module).values()
    if isinstance(family, type) and family.__module__ == module.__name__
)
