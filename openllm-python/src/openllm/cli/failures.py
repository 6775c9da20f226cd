"""Every failure ends as one line on standard error, and an exit status."""

import io
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

import click

from openllm.cli import terminal
from openllm.settings import ServerSettings
from openllm_core.exceptions import OpenLLMException, ValidationError
from openllm_core.settings import fields_of

FAILED = 1
MISUSED = 2
SOME_FAILED = 3
INTERRUPTED = 130


def run_reporting_failures(command: click.Command, arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what a legacy locale cannot show
    try:
        return command.main(arguments, "openllm", standalone_mode=False) or 0
    except click.Abort:
        return INTERRUPTED
    except click.UsageError as error:
        terminal.show_error(_with_a_pointer_to_help(error))
        return MISUSED
    except Exception as error:
        if "--debug" in arguments or debug_in_environment():
            traceback.print_exc()
        terminal.show_error(_describe(error))
        return FAILED


def _with_a_pointer_to_help(error: click.UsageError) -> str:
    message = error.format_message()
    # A bare UsageError is one of ours, which give their own cure.
    if type(error) is click.UsageError or error.ctx is None or message.endswith(("?", "?)")):
        return message
    return f"{message} See `{error.ctx.command_path} --help`."


def _describe(error: Exception) -> str:
    if isinstance(error, OpenLLMException):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    return f"Unexpected {type(error).__name__}: {str(error).rstrip('.')}. Set OPENLLM_DEBUG=1 to see the traceback."


def debug_in_environment() -> bool:
    with suppress(ValidationError):  # a bad OPENLLM_DEBUG must not hide the error in hand
        return bool(fields_of(ServerSettings)["debug"].read_environment())
    return False
