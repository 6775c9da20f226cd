"""`openllm connect`, which points a coding agent at a running server."""

import click

from openllm.cli import terminal
from openllm.cli.agent_settings import AGENTS, KEY_VARIABLE, Target
from openllm.cli.catalog_client import CatalogClient
from openllm.cli.flags import GroupedCommand
from openllm.cli.remote import address_flags
from openllm_core.exceptions import NotFoundError


def _target(client: CatalogClient, name: str | None) -> Target:
    """The first model that generates, unless one is named."""
    models = {model["id"]: model for model in client.models("context length", id=str, max_model_len=int)}
    if not models:
        raise NotFoundError(f"{client.address} offers no model yet: get one with `openllm pull`.")
    name = name or min(models, key=lambda each: models[each].get("kind", "generates") != "generates")
    if name not in models:
        raise NotFoundError(f"The model {name!r} is not served there: ask for {' or '.join(models)}.")
    model = models[name]
    return Target(client.address, name, model["max_model_len"], client.has_key, sees=bool(model.get("images")))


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
    with CatalogClient(endpoint, api_key=api_key) as client:
        target = _target(client, model)
    click.echo(terminal.harmless(AGENTS[agent].settings(target)))
    terminal.show_note(AGENTS[agent].usage)
    if target.needs_key:
        terminal.show_note(f"Set {KEY_VARIABLE} to the key, where the agent runs.")
    if target.context_length < (least := AGENTS[agent].least_context_length):
        terminal.show_note(
            f"The context has {target.context_length} tokens, and {agent} needs {least} or more. "
            "Raise --max-model-len, or serve another model."
        )
