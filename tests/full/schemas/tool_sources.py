"""Tools as real programs describe them: pydantic, zod and MCP servers."""

import datetime
import decimal
import enum
import ipaddress
import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from anthropic.types import MessageCreateParams
from openai.types.chat import ChatCompletion

from tests.support import npm

PACKAGES = {
    "zod": "4.6.7",
    "zod-to-json-schema": "3.25.2",
    "@modelcontextprotocol/server-everything": "2026.8.31",
    "@modelcontextprotocol/server-filesystem": "2026.8.31",
    "@modelcontextprotocol/server-memory": "2026.8.31",
    "@modelcontextprotocol/server-sequential-thinking": "2026.8.31",
    "@playwright/mcp": "0.0.88",
}
SERVERS = {
    "everything": ["mcp-server-everything"],
    "filesystem": ["mcp-server-filesystem", "."],
    "memory": ["mcp-server-memory"],
    "thinking": ["mcp-server-sequential-thinking"],
    "playwright": ["playwright-mcp"],
}
"""They are only asked for their tools, over pipes."""


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=0, le=9)] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tricks: set[str]


class Tree(pydantic.BaseModel):
    name: str
    children: list["Tree"] = []


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2**62 + 1


_TYPES = {
    "discriminated": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "recursive": Tree,
    "enum": Level,
    "by_enum": dict[Level, Cat],
    "by_uuid": dict[uuid.UUID, int],
    "by_pattern": dict[Annotated[str, pydantic.Field(pattern="^x-")], str],
    "tuple": tuple[int, str, float],
    "set": frozenset[Literal["a", "b"]],
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, pydantic.Field(max_digits=6, decimal_places=2)],
    "steps": Annotated[float, pydantic.Field(gt=0, multiple_of=0.05)],
    "moment": datetime.datetime | None,
    "span": datetime.timedelta,
    "path": Path,
    "url": pydantic.HttpUrl,
    "network": ipaddress.IPv6Network,
    "secret": pydantic.SecretStr,
    "bytes": pydantic.Base64Bytes,
    "json": pydantic.Json[Cat],
    "any": Any,
    "long": Annotated[str, pydantic.Field(max_length=100_000)],
    "completion": ChatCompletion,
    "message": MessageCreateParams,
}


def from_pydantic():
    models = {name: pydantic.create_model(name, value=(kind, ...)) for name, kind in _TYPES.items()}
    return {name: model.model_json_schema() for name, model in models.items()}


def from_zod():
    script = Path(__file__).with_name("zod_tools.mjs").read_text()
    return json.loads(_run(["node", "--input-type=module"], script, npm.install(PACKAGES)))


def from_server(name, folder):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/list"},
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(SERVERS[name], cwd=folder, env=_environment(folder), **pipes) as server:
        try:
            for message in messages:
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            listed = next(reply for reply in map(json.loads, server.stdout) if reply.get("id") == 2)
        finally:
            server.kill()
    return {tool["name"]: tool["inputSchema"] for tool in listed["result"]["tools"]}


def _run(command, text, folder):
    options = {"cwd": folder, "env": _environment(folder), "text": True, "input": text}
    return subprocess.check_output(command, **options)


def _environment(home):
    folders = [npm.install(PACKAGES) / "node_modules" / ".bin", Path(shutil.which("node")).parent]
    return {"PATH": os.pathsep.join(map(str, folders)), "HOME": str(home)}
