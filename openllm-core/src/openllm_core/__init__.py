"""Configs, schemas, protocols and errors of OpenLLM. Nothing here needs a tensor library."""

from openllm_core.auto import CONFIG_MAPPING, AutoConfig
from openllm_core.backend import Backend, Constraint
from openllm_core.configuration import LLMConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import (
    ContextLengthError,
    ForbiddenAttributeError,
    GenerationError,
    GpuNotAvailableError,
    MissingDependencyError,
    ModelLoadError,
    NotFoundError,
    OpenLLMException,
    OverloadedError,
    UnsupportedError,
    ValidationError,
)
from openllm_core.fine_tune import FineTuneConfig
from openllm_core.generation import GenerationConfig
from openllm_core.literals import AdapterType, LiteralBackend, LiteralSerialisation
from openllm_core.protocols import (
    LLMRunnable,
    LLMRunner,
    import_model_protocol,
    llm_post_init_protocol,
    load_model_protocol,
    load_tokenizer_protocol,
)
from openllm_core.schemas import (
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
)

__all__ = [
    "CONFIG_MAPPING",
    "AdapterType",
    "AutoConfig",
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
    "ToolCall",
    "UnsupportedError",
    "Usage",
    "ValidationError",
    "import_model_protocol",
    "llm_post_init_protocol",
    "load_model_protocol",
    "load_tokenizer_protocol",
]
