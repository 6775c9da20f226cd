"""`openllm connect`, which points a coding agent at a running server."""

from typing import Any

import click

from openllm.cli import terminal
from openllm.cli.agent_settings import AGENTS, KEY_VARIABLE, Target
from openllm.cli.flags import GroupedCommand
from openllm.cli.remote import address_flags
from openllm_client import HTTPClient
from openllm_client.blocking import finish
from openllm_core.exceptions import NotFoundError, OpenLLMException


class _Client(HTTPClient):
    def target(self, name: str | None) -> Target:
        """The first model that generates, unless one is named."""
        reply: Any = finish(self._twin._call("models"))
        if reply == {"object": "list", "data": []}:
            raise NotFoundError(f"{self.address} offers no model yet: get one with `openllm pull`.")
        try:
            lengths = {str(model["id"]): int(model["max_model_len"]) for model in reply["data"]}
            name = name or min(reply["data"], key=lambda model: model.get("kind", "generates") != "generates")["id"]
        except (LookupError, TypeError, ValueError):
            raise OpenLLMException(f"{self.address} tells no context length. Is it an OpenLLM server?") from None
        if name not in lengths:
            raise NotFoundError(f"The model {name!r} is not served there: ask for {' or '.join(lengths)}.")
        return Target(self.address, name, lengths[name], needs_key=self._options.api_key is not None)


@click.command(cls=GroupedCommand)
@click.argument("agent", type=click.Choice(list(AGENTS)), metavar="|".join(AGENTS))
@address_flags
@click.option("--model", metavar="NAME", help="A served name or an adapter. Unset, the server's first.")
def connect(agent: str, endpoint: str | None, api_key: str | None, model: str | None) -> None:
    """Print the settings that point a coding agent at a running server.

    They hold the server's address, its model and the context length. A key is never printed: the agent reads it from
    OPENLLM_API_KEY.

    \b
      openllm connect codex > ~/.codex/openllm.config.toml
      openllm connect claude > ~/.claude/openllm.json
      openllm connect opencode > opencode.json
    """
    with _Client(endpoint, api_key=api_key) as client:
        target = client.target(model)
    click.echo(terminal.harmless(AGENTS[agent].settings(target)))
    terminal.show_note(AGENTS[agent].usage)
    if target.needs_key:
        terminal.show_note(f"Set {KEY_VARIABLE} to the key, where the agent runs.")
    if target.context_length < (least := AGENTS[agent].least_context_length):
        terminal.show_note(
            f"The context has {target.context_length} tokens, and {agent} needs {least} or more. "
            "Raise --max-model-len, or serve another model."
        )
