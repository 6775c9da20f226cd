"""The race as an SVG chart: a panel for each load, a bar for each server."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from tools.bench.report import Row
from tools.race import LOADS

OUR_COLOUR, PEER_COLOUR = "#1f6feb", "#a8b1bb"


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    speeds: dict[str, dict[str, float]] = {}
    for row in rows:
        speeds.setdefault(row.details["load"], {}).update(row.figures)
    # vLLM is every mode's rival, so it goes last rather than beside the first.
    names = sorted(next(iter(speeds.values())), key=lambda name: name == "vLLM")
    colours = [OUR_COLOUR if name.startswith("OpenLLM") else PEER_COLOUR for name in names]

    figure = Figure(figsize=(1.8 + 2.2 * len(speeds), 1.1 + 0.3 * len(names)), layout="constrained")
    figure.suptitle(f"{title}: output tokens a second", fontweight="bold")
    panels = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for panel, (load, speed) in zip(panels, speeds.items(), strict=True):
        bars = panel.barh(names, [speed[name] for name in names], color=colours)
        panel.bar_label(bars, fmt=lambda value: f"{value:.0f}" if value >= 10 else f"{value:.2g}", padding=3)
        users, _, shared_words, own_words, _ = LOADS[load]
        panel.set_title(f"{load}\n{users} at once, {shared_words + own_words:,} words", fontsize="medium")
        panel.margins(x=0.22)
        panel.tick_params(left=False, bottom=False, labelbottom=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    # Text stays text, and the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(path, format="svg", metadata={"Date": None})
