"""From a Bento's files to its service. Every Bento imports `open_service` from here, so neither may ever move."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import bentoml

from openllm.bundle.manifest import CODE_FOLDER, WHEELS_FOLDER, Manifest
from openllm.bundle.packing import PACKING_VARIABLE
from openllm.server.config import ServiceSettings
from openllm.server.http.service import create_service
from openllm.settings import ServerSettings
from openllm.store import pins
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError
from openllm_core.generation import GenerationConfig

logger = logging.getLogger("openllm.server")

_NOT_UNDER_BENTOML = {
    "ssl_certfile": "pass --ssl-certfile and --ssl-keyfile to `bentoml serve`",
    "replicas": "use `openllm start --replicas`",
}


def open_service(folder: Path) -> "bentoml.Service[Any]":
    manifest = Manifest.read(folder)
    service = _service_to_pack(manifest) if PACKING_VARIABLE in os.environ else _service_to_serve(manifest, folder)
    service.name = manifest.service_name
    return service


def _service_to_serve(manifest: Manifest, folder: Path) -> "bentoml.Service[Any]":
    if os.environ.get("BENTOML_DO_NOT_TRACK", "").lower() != "true":
        # Its command reads the variable, once, before it imports any service.
        logger.warning("`bentoml serve` itself sends usage reports. Start it with --do-not-track to stop them.")
    pins.pin(manifest.models, folder.parent / "models")
    pins.pin(manifest.adapters, folder.parent / "models", are_adapters=True)
    sys.path.append(str(folder / CODE_FOLDER))
    if manifest.config:
        os.environ.setdefault("OPENLLM_CONFIG", json.dumps(manifest.config))
    return create_service(settings_to_serve(manifest, folder))


def settings_to_serve(manifest: Manifest, folder: Path) -> ServiceSettings:
    """Variables tune a Bento, which has no flags. They cannot replace a model or a class that it holds."""
    settings = dict(manifest.settings)
    for group in (EngineConfig, ServerSettings, GenerationConfig):
        settings |= group.read_environment(skip=frozenset(["llm_class"]))
    for name in sorted(settings.keys() & _NOT_UNDER_BENTOML.keys()):
        message = f"A Bento cannot honour OPENLLM_{name.upper()}: unset it, and {_NOT_UNDER_BENTOML[name]}."
        raise UnsupportedError(message, param=name)
    if "chat_template" in settings:
        settings["chat_template"] = str(folder / settings["chat_template"])
    return ServiceSettings.of(**settings)


def _service_to_pack(manifest: Manifest) -> "bentoml.Service[Any]":
    """Without the settings that ask for GPUs or cores, which the machine that builds need not have."""
    settings = {name: manifest.settings.get(name) for name in ("model_id", "server_timeout")}
    service = create_service(ServiceSettings.of(**settings, api_workers=1))
    # The versions are pinned already. Locking them would take the network, and look for our names on an index.
    service.image = bentoml.images.Image(lock_python_packages=False).build_include(WHEELS_FOLDER)
    return service
