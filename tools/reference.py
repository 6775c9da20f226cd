"""Write docs/reference/settings.md from the commands and the settings' fields: `python tools/reference.py`."""

import inspect
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from openllm.cli.flags import ALL_GROUP_TITLES, SettingFlag
from openllm.cli.program import SECTIONS, program
from openllm_core import GenerationConfig
from openllm_core.fields import Field
from openllm_core.settings import Settings, fields_of

REFERENCE = Path(__file__).resolve().parents[1] / "docs/reference/settings.md"

INTRODUCTION = """\
# Commands and settings

This page lists every command, flag, variable and generation field. [The command line](cli.md) shows them in use.
`python tools/reference.py` writes the page from the code, so do not edit it by hand."""

SETTINGS_INTRODUCTION = """\
A setting's name is its keyword in Python, and its flag and variable follow from that name. A flag wins over a
variable, and an empty variable is unset. In a variable, write a list of several items as JSON."""

GENERATION_INTRODUCTION = """\
A request may set each of these, within [the server's caps](../operations.md#caps-on-a-request), and its value wins
over the flag's. A default below applies only if neither the model's family nor its `generation_config.json` has one."""

OTHER_VARIABLES = {
    "OPENLLM_CONFIG": "A model's config as JSON: generation fields, and a family's own fields.",
    "OPENLLM_ENDPOINT": "The server that the clients and the commands call.",
    "OPENLLM_API_KEY": "The key that the clients send, as well as the one that a server demands.",
    "OPENLLM_USE_LOCAL_LATEST": "With 0, every start asks the hub for a newer version. With 1, no import does.",
    "CUDA_VISIBLE_DEVICES": "The GPUs that may be used, by index or UUID.",
    "BENTOML_HOME": "The folder that holds the model store. Unset, `~/bentoml`.",
    "BENTOML_CONFIG_OPTIONS": "BentoML's own options. They apply beside those that `start` sets.",
    "HF_TOKEN": "A Hugging Face token, for gated and private models.",
    "HF_HUB_OFFLINE": "Never ask the hub.",
    "SSL_CERT_FILE": "The certificate authorities that the clients trust.",
    "NO_COLOR": "Print no colour.",
}


def render() -> str:
    blocks = [INTRODUCTION, "## Commands"]
    for commands in SECTIONS.values():
        for command in commands:
            blocks += describe_command(command)
    blocks += ["## Settings", SETTINGS_INTRODUCTION]
    for settings in ALL_GROUP_TITLES:
        blocks += describe_settings(settings)
    variables = ([code(name), meaning] for name, meaning in OTHER_VARIABLES.items())
    blocks += ["## Other variables", table(["Variable", "Meaning"], variables)]
    return "\n\n".join(blocks) + "\n"


def describe_command(command: click.Command) -> Iterator[str]:
    context = click.Context(command, click.Context(program, info_name="openllm"), command.name)
    prose, _, examples = inspect.cleandoc(command.help or "").partition("\b\n")
    yield f"### {context.command_path}"
    yield code(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
    yield prose.strip()
    if examples:
        yield f"```sh\n{textwrap.dedent(examples)}\n```"
    flags = [flag for flag in command.params if isinstance(flag, click.Option)]
    records = [flag.get_help_record(context) for flag in flags if not isinstance(flag, SettingFlag)]
    if rows := [[code(record[0]), record[1]] for record in records if record]:
        yield table(["Flag", "Meaning"], rows)
    taken = {flag.field.name for flag in flags if isinstance(flag, SettingFlag)}
    if groups := [line for settings in ALL_GROUP_TITLES if (line := describe_share(settings, taken))]:
        yield "It takes these settings:\n\n" + "\n".join(groups)


def describe_share(settings: type[Settings], taken: set[str]) -> str:
    """Which of a class's flags a command has, by the shorter list."""
    fields = fields_of(settings).values()
    present = [code(field.flags[0]) for field in fields if field.name in taken]
    absent = [code(field.flags[0]) for field in fields if field.name not in taken]
    if not present:
        return ""
    share = ", ".join(present) if len(present) <= len(absent) else f"all but {', '.join(absent)}" if absent else "all"
    title = ALL_GROUP_TITLES[settings]
    return f"- [{title}](#{title.lower()}): {share}"


def describe_settings(settings: type[Settings]) -> Iterator[str]:
    yield f"### {ALL_GROUP_TITLES[settings]}"
    if settings is GenerationConfig:
        yield GENERATION_INTRODUCTION
    yield table(["Name", "Flag", "Variable", "Default", "Meaning"], map(describe_field, fields_of(settings).values()))


def describe_field(field: Field) -> list[str]:
    flags = [*field.flags, f"--no-{field.flags[0][2:]}"] if field.is_switch else field.flags
    values = "" if field.is_switch or field.accepts == "text" else f" Takes {field.accepts}."
    return [
        ", ".join(map(code, [field.name, *field.aliases])),
        ", ".join(map(code, flags)) + (" (repeatable)" if field.is_repeatable else ""),
        ", ".join(map(code, field.variables)),
        "" if field.default in (None, (), {}) else code(json.dumps(field.default).strip('"')),
        field.description + values,
    ]


def code(text: str) -> str:
    return f"`{text}`"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    REFERENCE.write_text(render(), encoding="utf-8", newline="\n")
