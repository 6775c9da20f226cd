"""`start`: on workers of our own, or on Ray's replicas."""

from typing import Any

from openllm.server.config import ServiceSettings
from openllm.server.process.launch import serve


def start(model_id: str | None = None, **settings: Any) -> None:
    """Serve a model until SIGINT or SIGTERM. The keywords are the flags of `openllm start`."""
    checked = ServiceSettings.of(model_id=model_id, **settings)
    if checked.server.replicas is None:
        serve(checked)
    else:
        from openllm.server.ray.launch import serve_replicas

        serve_replicas(checked)
