"""The `openllm` command. Its modules import what is slow inside the command that needs it, so that help is quick."""

import sys

from openllm.cli.failures import run_reporting_failures
from openllm.cli.program import program

__all__ = ["main"]


def main() -> None:
    sys.exit(run_reporting_failures(program, sys.argv[1:]))
