"""The public names, and the schemas' JSON."""

import json

import pydantic
import pytest

import openllm_core
from openllm_core import (
    ChatOutput,
    CompletionChunk,
    EmbeddingsOutput,
    GenerationInput,
    GenerationOutput,
    MetadataOutput,
    RerankOutput,
    RerankResult,
    ToolCall,
    Usage,
    ValidationError,
)

PUBLIC = """
AutoConfig CONFIG_MAPPING EngineConfig FineTuneConfig GenerationConfig LLMConfig
AdapterType LiteralBackend LiteralSerialisation
Backend Constraint LLMRunnable LLMRunner
import_model_protocol llm_post_init_protocol load_model_protocol load_tokenizer_protocol
ChatOutput CompletionChunk EmbeddingsOutput GenerationInput GenerationOutput MetadataOutput RerankOutput RerankResult
ToolCall Usage
ContextLengthError ForbiddenAttributeError GenerationError GpuNotAvailableError MissingDependencyError ModelLoadError
NotFoundError OpenLLMException OverloadedError UnsupportedError ValidationError
"""


def test_the_public_names():
    assert sorted(openllm_core.__all__) == sorted(PUBLIC.split())
    assert all(hasattr(openllm_core, name) for name in openllm_core.__all__)


@pytest.mark.parametrize(
    "record",
    [
        GenerationInput("Hi", {"top_k": 1}, "stop"),
        GenerationInput("Hi", stop=["a", "b"]),
        GenerationOutput(
            "a\u2028", True, [CompletionChunk(0, "b", [5], -0.5, [{5: -0.5}], "stop")], [1, 2], [None, {2: -1.0}]
        ),
        ChatOutput(tool_calls=[ToolCall(0, "id", "f", "{}")], finish_reason="tool_calls", usage=Usage(3, 2, 1)),
        EmbeddingsOutput([[0.5, 1.0]], 3),
        RerankOutput([RerankResult(1, 0.9)], 3),
        MetadataOutput("org/model", "generic", "pt", 60.0, "{}"),
    ],
)
def test_schemas_come_back_from_one_line_of_json(record):
    (line,) = record.model_dump_json().splitlines()
    assert type(record).model_validate(json.loads(line) | {"from_a_later_version": 1}) == record


def test_a_parsed_reply_is_dumped():
    class City(pydantic.BaseModel):
        name: str

    assert json.loads(ChatOutput(parsed=City(name="Oslo")).model_dump_json())["parsed"] == {"name": "Oslo"}


def test_a_missing_field_is_named():
    with pytest.raises(ValidationError, match="num_tokens"):
        EmbeddingsOutput.model_validate({"embeddings": []})
