"""Results: as rows, as a Markdown table and as JSON files."""

import json
import platform
import shlex
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import psutil

from openllm.machine.cpus import usable_cpus
from tools.race import Json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """What the value was made from. The table shows these."""
    details: Json = field(default_factory=dict)
    """For the JSON file only."""

    @property
    def is_missed(self) -> bool:
        if self.at_least is not None:
            return not self.value >= self.at_least
        return self.at_most is not None and not self.value <= self.at_most

    @property
    def verdict(self) -> str:
        outcome = "MISSED" if self.is_missed else "met"
        if self.at_least is not None:
            return f"≥ {self.at_least:g}: {outcome}"
        return "" if self.at_most is None else f"≤ {self.at_most:g}: {outcome}"


def print_table(rows: Iterable[Row]) -> None:
    print("| Measurement | Result | Target | From |\n|---|---|---|---|", flush=True)
    for row in rows:
        figures = ", ".join(f"{name} {value:.5g}" for name, value in row.figures.items())
        print(f"| {row.name} | {row.value:.4g} | {row.verdict} | {figures} |", flush=True)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = psutil.virtual_memory().total / 2**30
    return f"{next(names, platform.machine())}, {usable_cpus()} cores, {memory:.0f} GiB, {platform.system()}"


def save(path: Path, rows: Iterable[Row], seed: str) -> None:
    result = {
        "format_version": FORMAT_VERSION,
        "command": f"python -m tools.bench {shlex.join(sys.argv[1:])}",
        "seed": seed,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": hardware(),
        "rows": [asdict(row) for row in rows],
    }
    path.write_text(json.dumps(result, indent=1), encoding="utf-8")


def read(path: Path) -> list[Row]:
    if not path.is_file():
        raise SystemExit(f"{path} does not exist. Run that benchmark first, or give its folder with --out.")
    result = json.loads(path.read_text(encoding="utf-8"))
    if result.get("format_version") != FORMAT_VERSION:
        raise SystemExit(f"{path} is not a result in format {FORMAT_VERSION}. Run that benchmark again.")
    return [Row(**row) for row in result["rows"]]
