"""`openllm import`, `openllm models` and `openllm prune`: the model store."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from openllm import store
from openllm.cli import terminal
from openllm.cli.completion import complete_stored_model
from openllm.cli.flags import GroupedCommand, Output, output_flag, setting_flags
from openllm.cli.model_argument import chosen_model, model_argument
from openllm.cli.tables import readable_size, show_table
from openllm.settings import ModelSettings
from openllm.store.pruning import Pruning, plan_pruning
from openllm_core import CONFIG_MAPPING, AutoConfig
from openllm_core.exceptions import NotFoundError
from openllm_core.suggestions import did_you_mean

_stored_model_argument = click.argument("model", required=False, shell_complete=complete_stored_model)


@click.command("import", cls=GroupedCommand)
@model_argument
@output_flag
@setting_flags(ModelSettings, only=["model_id", "model_version", "serialisation", "mmproj", "trust_remote_code"])
def import_(model: str | None, model_id: str | None, output: Output, **flags: Any) -> None:
    """Download a model into the store, or add a folder to it.

    `run` and `start` download what they need by themselves and then keep to that version, so this is for taking the
    hub's newer one, or for getting ready to work offline.

    \b
      openllm import HuggingFaceTB/SmolLM2-135M-Instruct
      openllm import ./my-model --model-version v2
    """
    settings = ModelSettings.from_env(model_id=chosen_model(model, model_id), **flags)
    if not settings.model_id:
        raise click.UsageError("Name the model to import, as in `openllm import smollm`.")
    stored = store.import_model(
        settings.model_id,
        model_version=settings.model_version,
        serialisation=settings.serialisation,
        mmproj=settings.mmproj,
        trust_remote_code=settings.trust_remote_code,
    )
    if output == "json":
        click.echo(json.dumps(stored.model_dump()))
    elif output == "porcelain":
        click.echo(stored.tag)
    else:
        click.echo(terminal.harmless(f"Stored {stored.model_id} ({readable_size(stored.size)}) as\n{stored.tag}"))


@click.command(cls=GroupedCommand)
@_stored_model_argument
@click.option("--families", is_flag=True, help="List the family names instead, each with its default model.")
@output_flag
def models(model: str | None, families: bool, output: Output) -> None:
    """List the stored models and their sizes, the newest first.

    DERIVED is the size of the packed, quantised and converted files that were made from a model. PROMPTS is the part
    of that which `--disk-cache-size` has kept.
    `--output porcelain` gives their tags, which every command takes as MODEL. A Bento's tag lists what it needs.
    """
    if families:
        _show_families(model, output)
        return
    found = store.list_models(model)
    if model is not None and not found:
        raise _not_stored(model)
    if output != "pretty":
        _show_for_scripts([each.model_dump() for each in found], output)
    elif found:
        _show_models(found)
    else:
        click.echo("No model is stored yet. `openllm run` gets one, and `openllm models --families` suggests others.")


@click.command(cls=GroupedCommand)
@_stored_model_argument
@click.option("--derived-only", is_flag=True, help="Keep the models. Delete their derived files and cached prompts.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@output_flag
def prune(model: str | None, derived_only: bool, yes: bool, output: Output) -> None:
    """Delete a stored model, or all of them.

    Unfinished downloads go too. Your own folders, and what other programs stored, are never touched. A model that a
    Bento needs stays. Given a Bento's tag, this deletes the Bento and the models that no other one needs.
    """
    plan = plan_pruning(model, derived_only=derived_only)
    doomed = plan.doomed
    if not yes and (question := _question(plan)):
        _confirm(doomed, question)
    records = [each.model_dump() for each in doomed]  # while their files can still be measured
    num_bytes = plan.carry_out()
    if model is not None and not plan.models and not num_bytes:
        raise _not_stored(model)
    if output == "pretty":
        click.echo(f"Freed {readable_size(num_bytes)}." if doomed or num_bytes else "There is nothing to delete.")
    else:
        _show_for_scripts(records, output)


def _question(plan: Pruning) -> str | None:
    num_models = len(plan.doomed)
    things = [f"the Bento {plan.bento.tag}"] if plan.bento else []
    if num_models:
        which = "this model" if num_models == 1 else f"these {num_models} models"
        things.append(f"the derived files of {which}" if plan.derived_only else which)
    if plan.has_leftovers:
        things.append("unfinished downloads and cached files")
    return f"Delete {' and '.join(things)}?" if things else None


def _confirm(doomed: Sequence[store.StoredModel], question: str) -> None:
    if not terminal.is_terminal(sys.stdin):
        raise click.UsageError("prune asks before it deletes, and there is no terminal to ask on. Pass --yes.")
    if doomed:
        _show_models(doomed, err=True)
    if not click.confirm(question, err=True):
        terminal.show_note("Nothing was deleted.")
        click.get_current_context().exit(1)


def _not_stored(model: str) -> NotFoundError:
    names = [name for each in store.list_models() for name in (each.model_id, each.tag)]
    hint = did_you_mean(model, names) or " `openllm models` lists what is."
    return NotFoundError(f"{model!r} is not in the store.{hint}")


def _show_models(found: Sequence[store.StoredModel], *, err: bool = False) -> None:
    rows = [
        [
            each.model_id,
            _short_version(each),
            each.format,
            readable_size(each.size) if each.in_store else "-",
            readable_size(each.derived_size),
            readable_size(size) if (size := each.prompts_size) else "-",
        ]
        for each in found
    ]
    show_table(["MODEL", "VERSION", "FORMAT", "SIZE", "DERIVED", "PROMPTS"], rows, err=err)


def _short_version(model: store.StoredModel) -> str:
    """A commit is cut as git cuts it, and `id:revision` takes it so."""
    version = model.tag.partition(":")[2]
    return version[:7] if re.fullmatch("[0-9a-f]{40}", version) else version


def _show_for_scripts(records: Sequence[Mapping[str, Any]], output: Output, key: str = "tag") -> None:
    if output == "json":
        click.echo(json.dumps(records))
    else:
        click.echo("".join(f"{record[key]}\n" for record in records), nl=False)


def _show_families(name: str | None, output: Output) -> None:
    configs = {name: AutoConfig.infer_class_from_name(name)} if name else CONFIG_MAPPING
    records = [
        {"name": name, "default_id": config.family.default_id, "model_ids": config.family.model_ids}
        for name, config in configs.items()
    ]
    if output == "pretty":
        show_table(["FAMILY", "DEFAULT MODEL"], [[name, config.family.default_id] for name, config in configs.items()])
    else:
        _show_for_scripts(records, output, key="name")
