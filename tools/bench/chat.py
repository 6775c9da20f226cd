"""Greedy chat, for the measurements that need a model to follow an instruction."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from tools.race import Json, events, served_model

QUESTIONS = [
    "Explain how a rainbow forms.",
    "Write a Python function that checks whether a number is prime.",
    "Give me some advice for a first job interview.",
    "What caused the fall of the Roman Empire?",
    "How do I bake a simple loaf of bread?",
    "Describe how vaccines work.",
    "What should I see on a weekend in Lisbon?",
    "Why is the sea salty?",
    "Write a short story about a lighthouse keeper.",
    "How does compound interest work?",
]


class Reply(NamedTuple):
    text: str
    usage: Json
    seconds: float
    first_token_s: float


def ask(url: str, turns: Sequence[str], max_tokens: int, system: str = "You are a helpful assistant.") -> Reply:
    """`turns` are the user's and the assistant's, alternately."""
    messages = [{"role": "system", "content": system}]
    messages += [{"role": "assistant" if i % 2 else "user", "content": turn} for i, turn in enumerate(turns)]
    body = {"model": served_model(url), "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    start, first, text = time.perf_counter(), 0.0, ""
    last: Json = {}
    for last in events(f"{url}/v1/chat/completions", body):
        text += "".join(choice["delta"].get("content") or "" for choice in last.get("choices", []))
        if text and not first:
            first = time.perf_counter() - start
    if not last.get("usage"):
        raise SystemExit(f"{url} did not finish its reply; last event: {str(last)[:200]}")
    return Reply(text, last["usage"], time.perf_counter() - start, first)
