"""Shell completion."""

from collections.abc import Mapping

import click
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ZshComplete

from openllm import store
from openllm.store import bentos
from openllm_core import CONFIG_MAPPING

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)), metavar="|".join(_SHELLS))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script for Tab completion.

    It completes commands, flags, models and Bentos. Put the line for your shell in its start-up file.

    \b
      eval "$(openllm completion bash)"    # ~/.bashrc
      eval "$(openllm completion zsh)"     # ~/.zshrc, after compinit
      openllm completion fish | source     # ~/.config/fish/config.fish
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "openllm", "_OPENLLM_COMPLETE").source())


def complete_model(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """Families, their models and stored models; and the shell's own file names for what looks like a path."""
    if incomplete.startswith((".", "/", "~")):
        return [CompletionItem(incomplete, type="file")]
    names = dict.fromkeys(CONFIG_MAPPING, "family")
    if incomplete:  # on a bare Tab, these would bury the rest
        names |= {model_id: name for name, config in CONFIG_MAPPING.items() for model_id in config.family.model_ids}
    return _matching(names | {model.model_id: "stored" for model in store.list_models()}, incomplete)


def complete_stored_model(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[CompletionItem]:
    stored = store.list_models()
    tags = {model.tag: model.model_id for model in stored} if incomplete else {}
    built = {bento.tag: "Bento" for bento in bentos.find_all() if bento.is_ours}
    return _matching({model.model_id: "stored" for model in stored} | tags | built, incomplete)


def _matching(help_by_name: Mapping[str, str], incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(name, help=text) for name, text in help_by_name.items() if name.startswith(incomplete)]
