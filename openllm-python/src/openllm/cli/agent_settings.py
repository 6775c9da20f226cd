"""The settings by which each coding agent uses a server, in that agent's own format."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

KEY_VARIABLE = "OPENLLM_API_KEY"
"""The settings name this variable and never hold a key, so they may be shared."""

_MAX_REPLY_TOKENS = 32_000
"""What Claude Code and opencode ask for by default."""


class Target(NamedTuple):
    address: str
    model: str
    context_length: int
    needs_key: bool
    sees: bool

    @property
    def reply_length(self) -> int:
        """Agents keep this much of the context free, so their default would leave a small model no room."""
        return min(_MAX_REPLY_TOKENS, self.context_length // 4)


class Agent(NamedTuple):
    settings: Callable[[Target], str]
    usage: str
    """Where the settings go, and how to start the agent with them."""
    least_context_length: int = 32_768
    """Below this its own instructions and tools, and what it keeps free, leave little for a task."""


def _codex(target: Target) -> str:
    top = {
        "model": target.model,
        "model_provider": "openllm",
        "model_context_window": target.context_length,
        "web_search": "disabled",
    }
    provider = {"name": "OpenLLM", "base_url": f"{target.address}/v1", "wire_api": "responses"}
    if target.needs_key:
        provider["env_key"] = KEY_VARIABLE
    return f"{_toml(top)}\n\n[model_providers.openllm]\n{_toml(provider)}"


def _toml(table: Mapping[str, object]) -> str:
    """JSON's strings and whole numbers are TOML's too, but for the escapes of surrogates."""
    return "\n".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in table.items())


def _claude(target: Target) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": target.address,
        # Both are set, so that no key or login of Anthropic's is sent to this server.
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_AUTH_TOKEN": "" if target.needs_key else "unused",
        "ANTHROPIC_MODEL": target.model,
        # Its subagents and background tasks ask for a model by one of these names.
        **{f"ANTHROPIC_DEFAULT_{name}_MODEL": target.model for name in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_length),
    }
    key = {"apiKeyHelper": f"printenv {KEY_VARIABLE}"} if target.needs_key else {}
    # Only Anthropic's servers can run its search.
    return json.dumps({"env": variables, **key, "permissions": {"deny": ["WebSearch"]}}, indent=2)


def _opencode(target: Target) -> str:
    key = {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if target.needs_key else {}
    # Unless it is told, it keeps images back. The other agents send them to any model.
    sight = {"attachment": True, "modalities": {"input": ["text", "image"], "output": ["text"]}} if target.sees else {}
    provider = {
        "name": "OpenLLM",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.address}/v1", **key},
        "models": {target.model: {"limit": {"context": target.context_length, "output": target.reply_length}, **sight}},
    }
    model = f"openllm/{target.model}"
    return json.dumps({"model": model, "small_model": model, "provider": {"openllm": provider}}, indent=2)


AGENTS: Mapping[str, Agent] = {
    "codex": Agent(_codex, "Save this as ~/.codex/openllm.config.toml, and run `codex --profile openllm`."),
    "claude": Agent(
        _claude, "Save this as ~/.claude/openllm.json, and run `claude --settings ~/.claude/openllm.json`.", 65_536
    ),
    "opencode": Agent(_opencode, "Save this as opencode.json in your project, and run `opencode` there."),
}
