"""The commands, together. A new one needs a line in `SECTIONS`."""

import click

from openllm.cli.build import build
from openllm.cli.catalog import ps, pull, stop
from openllm.cli.completion import completion
from openllm.cli.connect import connect
from openllm.cli.models import import_, models, prune
from openllm.cli.remote import embed, query
from openllm.cli.run import run
from openllm.cli.start import serve, start, start_grpc
from openllm_core.suggestions import did_you_mean

SECTIONS: dict[str, list[click.Command]] = {
    "Use a model": [run, start, serve, start_grpc],
    "Call a server": [query, embed, connect, ps, stop],
    "Manage the store": [pull, import_, models, prune],
    "Deploy": [build],
    "Set up": [completion],
}

_NAMES_IN_OTHER_TOOLS = {
    "chat": "run",
    "download": "pull",
    "list": "models",
    "ls": "models",
    "rm": "prune",
    "help": "--help",
    "version": "--version",
}


class CommandGroup(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = super().get_command(ctx, cmd_name)
        if command is None and not ctx.resilient_parsing and not cmd_name.startswith("-"):
            raise click.UsageError(f"There is no command {cmd_name!r}.{self._suggest(cmd_name)}")
        return command

    def _suggest(self, name: str) -> str:
        if name in _NAMES_IN_OTHER_TOOLS:
            return f" Did you mean {_NAMES_IN_OTHER_TOOLS[name]!r}?"
        return did_you_mean(name, self.commands) or f" The commands are {', '.join(self.commands)}."

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:{width}}", each.get_short_help_str(100)) for each in commands])


@click.group(
    cls=CommandGroup,
    commands=[command for commands in SECTIONS.values() for command in commands],
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="`openllm COMMAND --help` lists a command's flags.",
)
@click.version_option(package_name="openllm", message="%(prog)s %(version)s")
@click.pass_context
def program(context: click.Context) -> None:
    """Run open language models, in the terminal or as a server."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
