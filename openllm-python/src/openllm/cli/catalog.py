"""`openllm ps`, `openllm stop` and `openllm pull`: the models of a server."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import click

from openllm import store
from openllm.cli import terminal
from openllm.cli.catalog_client import CatalogClient, Model
from openllm.cli.completion import complete_stored_model
from openllm.cli.flags import GroupedCommand, Output, output_flag
from openllm.cli.remote import address_flags
from openllm.cli.tables import readable_size, show_table
from openllm.store.references import checked_hub_id


@click.command(cls=GroupedCommand)
@click.option("--all", "-a", "shows_all", is_flag=True, help="List the models that are not loaded too.")
@address_flags
@output_flag
def ps(shows_all: bool, endpoint: str | None, api_key: str | None, output: Output) -> None:
    """List the models that a running server has in memory.

    MEMORY is a model's share of the budget. UNTIL is when it leaves, if no further request comes.
    """
    with CatalogClient(endpoint, api_key=api_key) as client:
        models = [each for each in client.own_models() if shows_all or _state(each) not in ("stored", "unusable")]
    if output == "json":
        click.echo(json.dumps(models))
    elif output == "porcelain":
        click.echo("".join(f"{terminal.harmless(model['id'])}\n" for model in models), nl=False)
    elif models:
        show_table(["MODEL", "KIND", "STATE", "MEMORY", "CONTEXT", "RUNNING", "WAITING", "UNTIL"], [*map(_row, models)])
        for model in models:
            if model["problem"]:
                click.echo(terminal.harmless(f"\n{model['id']} is unusable. {model['problem']}"))
    elif shows_all:
        click.echo("The server offers no model yet. `openllm pull` gets one.")
    else:
        click.echo("No model is loaded. `openllm ps --all` lists those that a request may name.")


def _row(model: Model) -> list[str]:
    memory = readable_size(model["memory"]) if model["memory"] else "-"
    counts = (str(model[name]) for name in ("max_model_len", "requests_running", "requests_waiting"))
    return [model["id"], model["kind"], _state(model), memory, *counts, _until(model)]


def _state(model: Model) -> str:
    if model["problem"]:
        return "unusable"
    if model["state"] == "stored" and model["requests_waiting"]:
        return "waiting for room"
    return "leaving" if model["leaving"] and model["state"] == "loaded" else str(model["state"])


def _until(model: Model) -> str:
    if _state(model) != "loaded":
        return "-"
    if model["expires_at"] is None:
        return "no limit"
    seconds = max(0, model["expires_at"] - time.time())
    unit, size = next((pair for pair in (("h", 3600), ("min", 60)) if seconds >= 2 * pair[1]), ("s", 1))
    return f"in {seconds / size:.0f} {unit}"


@click.command(cls=GroupedCommand)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, shell_complete=complete_stored_model)
@address_flags
def stop(models: Sequence[str], endpoint: str | None, api_key: str | None) -> None:
    """Unload a model from a running server.

    Its running requests finish first, and this waits for that. The next request for it loads it again.
    """
    with CatalogClient(endpoint, api_key=api_key) as client:
        for name in models:
            click.echo(terminal.harmless(f"Stopped {client.unload(name)['id']}."))


@click.command(cls=GroupedCommand)
@click.argument("model")
@click.option("--endpoint", metavar="URL", help="Have this server download it. Unset, OPENLLM_ENDPOINT or no server.")
@click.option("--api-key", help="The server's key. Unset, OPENLLM_API_KEY.")
def pull(model: str, endpoint: str | None, api_key: str | None) -> None:
    """Download a model from Hugging Face.

    It goes into this machine's store, where `openllm serve` offers it at once. A server that is named downloads it
    into its own store, if it runs with --allow-pull. `openllm import` takes folders and Ollama's models too.

    \b
      openllm pull HuggingFaceTB/SmolLM2-360M-Instruct
      openllm pull bartowski/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M
    """
    hub_id = checked_hub_id(model)
    if not (endpoint or os.environ.get("OPENLLM_ENDPOINT")):
        size = readable_size(store.import_model(hub_id).size)
        click.echo(f"Pulled {hub_id} ({size}).")
        return
    with CatalogClient(endpoint, api_key=api_key) as client, contextlib.closing(client.pull(hub_id)) as events:
        _show_progress(events)
        click.echo(f"Pulled {hub_id} to {client.address}.")


def _show_progress(events: Generator[Mapping[str, Any], None, None]) -> None:
    from tqdm import tqdm

    for file, steps in itertools.groupby(events, lambda event: event["file"]):
        # With `disable` unset, it shows only on a terminal.
        with tqdm(desc=terminal.harmless(file), unit="B", unit_scale=True, disable=None) as bar:
            for step in steps:
                bar.total = step["total"]
                bar.update(step["completed"] - bar.n)
