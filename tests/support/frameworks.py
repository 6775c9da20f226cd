"""For tests of the LangChain and LlamaIndex adapters. Import the fixture `no_tracing` into a conftest.py."""

from typing import Literal

import pydantic
import pytest

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
"""SmolLM's greedy answer."""

NOTES = {
    "ferry.txt": "The ferry to Skarvik leaves from pier 9.\nIt carries bicycles, but no cars.\n",
    "kitchen/soup.md": "# Lentil soup\n\nSimmer red lentils with cumin for twenty minutes.\n",
    "garden.txt": "Tulip bulbs are planted in October, in a sunny bed.\n",
}
NOTES_QUESTION = "From which pier does the ferry to Skarvik leave?"


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Paris"]


def write_notes(folder, *, newline="\n", encoding="utf-8"):
    for name, text in NOTES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding=encoding, newline=newline)
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_tracing():
    """Whatever the developer's own settings are: LangSmith reads this variable before its others."""
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("LANGSMITH_TRACING_V2", "false")
        yield
