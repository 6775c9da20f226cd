"""The OpenAPI document, made from the routes' own types."""

import inspect
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from openllm.server.http.body import BODY_METHODS
from openllm.server.http.route import Route


def openapi_document(routes: Sequence[Route]) -> dict[str, Any]:
    kinds = dict.fromkeys(
        kind for route in routes for kind in (route.body, route.reply, route.event, route.errors.schema) if kind
    )
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "OpenLLM", "version": version("openllm")},
        "paths": {
            compile_path(route.path)[1]: {name.lower(): _operation(route, name, schemas) for name in route.methods}
            for route in routes
        },
        "components": {
            "schemas": shared.get("$defs", {}),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, method: str, schemas: Mapping[Any, object]) -> dict[str, Any]:
    content = {}
    if route.reply is not None:
        content["text/plain" if route.reply is str else "application/json"] = {"schema": schemas[route.reply]}
    if route.event is not None:
        content[route.errors.stream_format.media_type] = {"schema": schemas[route.event]}
    error = {"application/json": {"schema": schemas[route.errors.schema]}}
    operation = {
        "summary": (inspect.getdoc(route.handler) or route.path).partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in compile_path(route.path)[2]
        ],
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "An error", "content": error},
        },
        # The empty choice stands for a server that was started without a key.
        "security": [] if route.public else [{"key": []}, {}],
    }
    if method in BODY_METHODS and route.body is not None:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schemas[route.body]}}}
    return operation
