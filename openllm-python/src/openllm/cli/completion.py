"""Shell completion."""

import click
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ZshComplete

from openllm_core import CONFIG_MAPPING

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)), metavar="|".join(_SHELLS))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script for Tab completion.

    It completes commands, flags and models. Put the line for your shell in its start-up file.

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
    return [CompletionItem(name, help=kind) for name, kind in names.items() if name.startswith(incomplete)]
