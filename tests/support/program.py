"""Run the real `openllm` program, through pipes or on a pseudo-terminal."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import pexpect

COMMAND = [sys.executable, "-m", "openllm"]
PATIENCE = 600

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]|\r")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def ok(self):
        """Standard output, of a run that must have succeeded in silence."""
        assert (self.status, self.err) == (0, "")
        return self.out

    @property
    def error(self):
        """The message, of a run that must have failed with one line and nothing else."""
        assert self.status != 0
        assert self.out == ""
        assert re.fullmatch(r"Error: [^\n\x1b]+\n", self.err), self.err
        assert "Unexpected" not in self.err
        return self.err.removeprefix("Error: ").rstrip()


def openllm(*arguments, stdin=b"", **variables):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=os.environ | variables, timeout=PATIENCE
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


@contextmanager
def on_terminal(*arguments, **variables):
    # Nothing behind this terminal would answer a question about the cursor's position.
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PROMPT_TOOLKIT_NO_CPR": "1"} | variables
    with pexpect.spawn(
        COMMAND[0], [*COMMAND[1:], *map(str, arguments)], env=environment, encoding="utf-8", timeout=PATIENCE
    ) as terminal:
        yield terminal


def until_exit(terminal):
    """The exit status, and the rest of the output."""
    output = terminal.read()
    return terminal.wait(), output


def plain(output):
    return _ESCAPE_SEQUENCE.sub("", output)
