"""Rows for people: aligned columns, which a narrow window wraps but never cuts, so that they can be copied."""

import sys
from collections.abc import Sequence

import click

from openllm.cli.terminal import harmless, styled


def show_table(headers: Sequence[str], rows: Sequence[Sequence[str]], *, err: bool = False) -> None:
    from wcwidth import wcswidth

    table = [headers, *([harmless(cell) for cell in row] for row in rows)]
    widths = [max(map(wcswidth, column)) for column in zip(*table, strict=True)]
    header, *lines = [
        "  ".join(cell + " " * (width - wcswidth(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in table
    ]
    click.echo("\n".join([styled(header, sys.stderr if err else sys.stdout, dim=True), *lines]), err=err)


def readable_size(num_bytes: int) -> str:
    size = float(num_bytes)
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
