"""Run open language models, as a library or a server. Importing this loads no tensor library and no server."""

import importlib
from typing import TYPE_CHECKING, Any

import openllm_client as client
from openllm.llm.auto import AutoFlaxLLM, AutoLLM, AutoTFLLM, AutoVLLM, Runner
from openllm.llm.llm import LLM
from openllm.store import import_model, list_models
from openllm.text.images.picture import ImageCaps
from openllm_core import (
    CONFIG_MAPPING,
    AdapterType,
    AutoConfig,
    Backend,
    ChatOutput,
    CompletionChunk,
    Constraint,
    ContextLengthError,
    EmbeddingsOutput,
    EngineConfig,
    FineTuneConfig,
    ForbiddenAttributeError,
    GenerationConfig,
    GenerationError,
    GenerationInput,
    GenerationOutput,
    GpuNotAvailableError,
    LiteralBackend,
    LiteralSerialisation,
    LLMConfig,
    LLMRunnable,
    LLMRunner,
    MetadataOutput,
    MissingDependencyError,
    ModelLoadError,
    NotFoundError,
    OpenLLMException,
    OverloadedError,
    RerankOutput,
    RerankResult,
    ToolCall,
    UnsupportedError,
    Usage,
    ValidationError,
    import_model_protocol,
    llm_post_init_protocol,
    load_model_protocol,
    load_tokenizer_protocol,
)

if TYPE_CHECKING:
    import bentoml

    from openllm import testing

__all__ = [
    "CONFIG_MAPPING",
    "LLM",
    "AdapterType",
    "AutoConfig",
    "AutoFlaxLLM",
    "AutoLLM",
    "AutoTFLLM",
    "AutoVLLM",
    "Backend",
    "ChatOutput",
    "CompletionChunk",
    "Constraint",
    "ContextLengthError",
    "EmbeddingsOutput",
    "EngineConfig",
    "FineTuneConfig",
    "ForbiddenAttributeError",
    "GenerationConfig",
    "GenerationError",
    "GenerationInput",
    "GenerationOutput",
    "GpuNotAvailableError",
    "ImageCaps",
    "LLMConfig",
    "LLMRunnable",
    "LLMRunner",
    "LiteralBackend",
    "LiteralSerialisation",
    "MetadataOutput",
    "MissingDependencyError",
    "ModelLoadError",
    "NotFoundError",
    "OpenLLMException",
    "OverloadedError",
    "RerankOutput",
    "RerankResult",
    "Runner",
    "ToolCall",
    "UnsupportedError",
    "Usage",
    "ValidationError",
    "build",
    "client",
    "import_model",
    "import_model_protocol",
    "list_models",
    "llm_post_init_protocol",
    "load_model_protocol",
    "load_tokenizer_protocol",
    "serve",
    "start",
    "start_grpc",
    "testing",
]


def start(model_id: str | None = None, **settings: Any) -> None:
    """Serve a model until SIGINT or SIGTERM. The keywords are the flags of `openllm start`."""
    from openllm.server.start import start as run

    run(model_id, **settings)


def serve(**settings: Any) -> None:
    """Serve every stored model until SIGINT or SIGTERM. The keywords are the flags of `openllm serve`."""
    from openllm.server.catalog import launch

    launch.serve(**settings)


def start_grpc(model_id: str | None = None, **settings: Any) -> None:
    """`start`, over gRPC. The keywords are the flags of `openllm start-grpc`."""
    from openllm.server.grpc import launch

    launch.start_grpc(model_id, **settings)


def build(
    model_id: str | None = None,
    *,
    bento_version: str | None = None,
    overwrite: bool = False,
    containerize: bool = False,
    push: bool = False,
    **settings: Any,
) -> "bentoml.Bento":
    """Pack a model and its settings as a Bento. The keywords are the flags of `openllm build`."""
    from openllm.bundle import building, handover
    from openllm.store.entries import import_bentoml

    tag = building.build({"model_id": model_id, **settings}, bento_version=bento_version, overwrite=overwrite)
    if containerize:
        handover.containerize(tag)
    if push:
        handover.push(tag)
    bento: bentoml.Bento = import_bentoml().get(tag)
    return bento


def __getattr__(name: str) -> Any:
    if name == "testing":  # It imports the server.
        return importlib.import_module("openllm.testing")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
