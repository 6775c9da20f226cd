"""Flags, made from the documented fields of the settings classes, and help that shows them in groups."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypeVar

import click
from click.shell_completion import CompletionItem

from openllm.cli.completion import complete_model
from openllm.settings import CatalogSettings, ModelSettings, ServerSettings
from openllm_core import GenerationConfig
from openllm_core.conversion import ByteSize
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.fields import Field
from openllm_core.settings import Settings, fields_of
from openllm_core.suggestions import did_you_mean

Function = TypeVar("Function", bound=Callable[..., Any])
Output = Literal["pretty", "json", "porcelain"]

GROUP_TITLES: Mapping[type[Settings], str] = {
    ModelSettings: "Model",
    ServerSettings: "Server",
    EngineConfig: "Engine",
    GenerationConfig: "Generation",
}
"""The groups of `openllm start`."""
ALL_GROUP_TITLES: Mapping[type[Settings], str] = {**GROUP_TITLES, CatalogSettings: "Catalog"}

_METAVARS: Mapping[Any, str] = {int: "N", float: "X", ByteSize: "SIZE"}


class SettingFlag(click.Option):
    """The flag of one field. Its value is None unless it is given, so that variables and defaults show through."""

    def __init__(self, declarations: Iterable[str], *, field: Field, group: str) -> None:
        self.field = field
        self.group = group
        super().__init__(
            [field.name, *(f"{flag}/--no-{flag[2:]}" if field.is_switch else flag for flag in declarations)],
            type=click.Path(exists=True, dir_okay=False) if field.metavar == "FILE" else None,
            default=None,
            multiple=field.is_repeatable,
            metavar=field.metavar or "|".join(field.choices) or _METAVARS.get(field.type, "TEXT"),
            help=_help_for(field, show_default=group != GROUP_TITLES[GenerationConfig]),
            callback=lambda context, flag, value: self._convert(value),
        )

    def _convert(self, value: Any) -> Any:
        if value is None or value == ():
            return None
        if self.field.type == tuple[int, ...]:
            value = ",".join(value)  # so that one flag may hold several ids
        try:
            return self.field.convert(value, source=self.opts[0])
        except ValidationError as error:
            hint = did_you_mean(value, self.field.choices) if self.field.choices else ""
            raise click.UsageError(f"{error}{hint}") from error

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if self.field.metavar == "MODEL":
            return complete_model(ctx, self, incomplete)
        choices = [CompletionItem(choice) for choice in self.field.choices if choice.startswith(incomplete)]
        return choices or super().shell_complete(ctx, incomplete)


def _help_for(field: Field, *, show_default: bool) -> str:
    # A generation field's default is the model's, not the neutral one that the field declares.
    text = field.description + (" Repeatable." if field.is_repeatable else "")
    if not show_default or field.default in (None, (), {}, False):
        return text
    default = "on" if field.default is True else str(field.default).removesuffix(".0")
    return f"{text} [default: {default}]"


def setting_flags(
    *classes: type[Settings], only: Collection[str] | None = None, but: Collection[str] = (), title: str | None = None
) -> Callable[[Function], Function]:
    """Give a command a flag for each field of the classes. Its function gets the values by the fields' names."""

    def decorate(function: Function) -> Function:
        # Decorators apply from the bottom up.
        for settings in reversed(classes):
            for name, field in reversed(list(fields_of(settings).items())):
                if (only is None or name in only) and name not in but:
                    group = title or ALL_GROUP_TITLES[settings]
                    function = click.option(*field.flags, cls=SettingFlag, field=field, group=group)(function)
        return function

    return decorate


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings whose flags were used."""
    return {name: value for name, value in settings.items() if value is not None}


output_flag = click.option(
    "--output",
    "-o",
    type=click.Choice(["pretty", "json", "porcelain"]),
    metavar="pretty|json|porcelain",
    default="pretty",
    help="pretty is for people; json and porcelain are for scripts. [default: pretty]",
)


class GroupedCommand(click.Command):
    """A command whose help lists the flags of each settings class under its title."""

    def flag_groups(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        groups: dict[str, list[click.Option]] = {"Options": []}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option):
                groups.setdefault(flag.group if isinstance(flag, SettingFlag) else "Options", []).append(flag)
        return groups

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, flags in self.flag_groups(ctx).items():
            with formatter.section(title):
                formatter.write_dl([record for flag in flags if (record := flag.get_help_record(ctx))], col_max=26)
