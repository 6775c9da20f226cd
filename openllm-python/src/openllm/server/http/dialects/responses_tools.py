"""The tools of /v1/responses. The model sees each as a function, and its calls go back as the kind that was offered."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field
from pydantic_core import from_json

from openllm.server.http.body import Body, Items, only_types
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.translation import function_tool
from openllm.server.limits import MAX_NAMESPACE_CHARS, MAX_TOOLS

SEARCH = "tool_search"
CUSTOM_PARAMETER = "input"

_DEFAULT_NAMESPACE = "functions"

Namespace = Annotated[str, Field(max_length=MAX_NAMESPACE_CHARS)]
HostedType = Literal[
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
]


class Offer(NamedTuple):
    """One tool that the model may call."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    @property
    def function_name(self) -> str:
        return function_name(self.name, self.namespace)

    def chat_tool(self) -> JsonObject:
        return function_tool(self.function_name, self.description, self.parameters, self.strict)


def function_name(name: str, namespace: str | None) -> str:
    """Without a dot, which some models' call formats cannot hold."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class FunctionTool(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def offers(self) -> Iterator[Offer]:
        yield Offer("function", self.name, None, self.description, self.parameters, self.strict)


class TextInput(Body):
    type: Literal["text"]


class GrammarInput(Body):
    """The model reads it, but is not held to it."""

    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Body):
    """It takes free text, which the model gives as a function's one argument."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[TextInput | GrammarInput, Field(discriminator="type")] | None = None

    def offers(self) -> Iterator[Offer]:
        about = "The tool's whole input, as plain text."
        if isinstance(self.format, GrammarInput):
            about += f" It must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_PARAMETER: {"type": "string", "description": about}},
            "required": [CUSTOM_PARAMETER],
        }
        yield Offer("custom", self.name, None, self.description, parameters)


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: Namespace
    description: str | None = None
    tools: Annotated[
        Items[
            Annotated[FunctionTool | CustomTool, Field(discriminator="type"), only_types("tools", "function", "custom")]
        ],
        Field(max_length=MAX_TOOLS),
    ]

    def offers(self) -> Iterator[Offer]:
        about = self.description and f"About all the tools of {self.name}: {self.description}"
        for tool in self.tools:
            (offer,) = tool.offers()
            description = "\n\n".join(filter(None, [offer.description, about]))
            yield offer._replace(namespace=self.name, description=description or None)
            about = None  # It may be long, so the model reads it once.


class SearchTool(Body):
    """The client's own search is callable. A hosted one is not needed, since deferred tools are offered at once."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: JsonObject | None = None

    def offers(self) -> Iterator[Offer]:
        if self.execution == "client":
            yield Offer("tool_search", SEARCH, None, self.description, self.parameters)


class HostedTool(Body):
    """Only OpenAI can run it, so it is left out."""

    type: HostedType

    def offers(self) -> Iterator[Offer]:
        return iter(())


Tool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | SearchTool | HostedTool,
    Field(discriminator="type"),
    only_types("tools", "function", "custom", "namespace", SEARCH, left_out=get_args(HostedType)),
]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


def offers_of(tools: Iterable[Tool]) -> list[Offer]:
    return [offer for tool in tools for offer in tool.offers()]


class ToolName(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: Namespace | None = None

    def chat_tool(self) -> JsonObject:
        return function_tool(function_name(self.name, self.namespace))


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        Items[Annotated[ToolName, only_types("tool_choice", "function", "custom")]],
        Field(min_length=1, max_length=MAX_TOOLS),
    ]

    def chat_tool(self) -> JsonObject:
        allowed = {"mode": self.mode, "tools": [tool.chat_tool() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


NamedTools = Annotated[
    ToolName | AllowedTools,
    Field(discriminator="type"),
    only_types("tool_choice", "function", "custom", "allowed_tools"),
]


def custom_input(arguments: str) -> str:
    """The text of a custom call, as far as it got. Arguments of another shape go to the tool as they are."""
    with contextlib.suppress(ValueError):
        value = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(value, dict) and isinstance(text := value.get(CUSTOM_PARAMETER), str):
            return text
    return arguments
