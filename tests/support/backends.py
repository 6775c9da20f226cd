"""Load a backend and read its events, with no text layer between."""

import asyncio
from functools import cache

from tokenizers import Tokenizer

from openllm.backends import load_backend
from openllm.backends.preflight import preflight
from openllm_core.backend import ModelFiles, ModelSpec, Request
from openllm_core.engine_config import EngineConfig
from openllm_core.generation import GenerationConfig
from tests.support.models import checkpoint


@cache
def tokenizer_of(model_id):
    return Tokenizer.from_file(str(checkpoint(model_id) / "tokenizer.json"))


def open_backend(path, cache_dir, *, name="pt", draft=None, adapters=None, **engine):
    tokenizer = path / "tokenizer.json"
    spec = ModelSpec(
        files=ModelFiles(path, cache_dir / "model"),
        engine=EngineConfig(**engine),
        draft=draft and ModelFiles(draft, cache_dir / "draft"),
        adapters=adapters or {},
        tokenizer_json=(lambda: tokenizer.read_text("utf-8")) if tokenizer.exists() else None,
    )
    preflight(
        name,
        spec.engine,
        path,
        [key for key, value in {"draft_model": draft, "adapter_map": adapters}.items() if value],
    )
    return load_backend(name, spec)


def request(token_ids, *, adapter=None, constraint=None, **fields):
    """Greedy and 12 tokens long, unless the fields say otherwise."""
    config = GenerationConfig(**{"max_new_tokens": 12, "temperature": 0} | fields)
    return Request(id="test", token_ids=token_ids, config=config, adapter=adapter, constraint=constraint)


def generate(backend, *requests):
    """Submit the requests together, and return each one's events."""

    async def run():
        streams = [await backend.submit(each) for each in requests]
        return [[event async for event in stream] for stream in streams]

    return asyncio.run(run())


def outputs_of(events):
    """The token ids of each choice."""
    indices = sorted({event.index for event in events})
    return [[token for event in events if event.index == index for token in event.token_ids] for index in indices]


def complete(backend, token_ids, **fields):
    """The token ids of each choice of one request."""
    return outputs_of(*generate(backend, request(token_ids, **fields)))
