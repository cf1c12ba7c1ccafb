"""Draws the charts of docs/performance.md from the tables in benchmarks/README.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
OURS, THEIRS = "#1f6fb2", "#a5adb5"


def column(table: str, heading: str) -> dict[str, float]:
    """The values under `heading` by their row, in the table whose first heading is `table`."""
    page = (HERE / "README.md").read_text("utf-8")
    (text,) = re.findall(rf"^\| {re.escape(table)} \|.*?\n\n", page, re.MULTILINE | re.DOTALL)
    lines = re.sub(r'[*`"]', "", text).strip().splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: float(row[headings.index(heading)].replace(",", "")) for row in rows}


def draw(name: str, table: str, panels: dict[str, str], ours: set[str]) -> None:
    """`panels` has a title for each heading. Rows that begin with one of `ours` are coloured."""
    size = 9, 1 + 0.32 * len(column(table, next(iter(panels))))
    figure, axes = plt.subplots(1, len(panels), figsize=size, sharey=True, layout="constrained")
    for axis, (heading, title) in zip(axes, panels.items(), strict=True):
        values = column(table, heading)
        colours = [OURS if row.startswith(tuple(ours)) else THEIRS for row in values]
        bars = axis.barh(list(values), list(values.values()), color=colours)
        axis.bar_label(bars, fmt="{:,g}", padding=3)
        axis.set_title(title, loc="left", fontsize=10)
        axis.set(xticks=[], xlim=(0, 1.25 * max(values.values())), ylim=(len(values) - 0.5, -0.5))
        axis.tick_params(length=0)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(HERE.parent / "docs/images" / f"{name}.png", dpi=110)


if __name__ == "__main__":
    speed, size = "Thousand steps a second", "Bytes a step"
    draw("libraries", "Reader", {"Walker: speed": speed, "Walker: size": size}, {"collector"})
    panels = {"1 frame": "Random frames a second", "Bytes a frame": "Bytes a frame"}
    draw("cameras", "224x224", panels, {"h264", "av1", "jpeg"})
