"""From a model's id or path to versioned files on disk. Importing this loads neither BentoML nor the hub client."""

from openllm.store.importing import (
    import_model,
    import_with,
    local_gguf,
    make_tag,
    names_gguf,
    resolve,
    resolve_adapter,
)
from openllm.store.inventory import list_models
from openllm.store.pruning import prune
from openllm.store.stored_model import StoredModel

__all__ = [
    "StoredModel",
    "import_model",
    "import_with",
    "list_models",
    "local_gguf",
    "make_tag",
    "names_gguf",
    "prune",
    "resolve",
    "resolve_adapter",
]
