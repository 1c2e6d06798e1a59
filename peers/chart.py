"""Draws a report: for each case, every contender's speed against M, relative to the same layer in 16 bits."""

import math
from pathlib import Path

from contenders import CONTENDERS
from matplotlib.figure import Figure
from report import Row, headline

COLUMNS = 4


def draw(report: Row, path: Path) -> None:
    rows = math.ceil(len(report["cases"]) / COLUMNS)
    figure = Figure(figsize=(4.2 * COLUMNS, 3.2 * rows + 0.5), layout="constrained")
    figure.suptitle(headline(report))
    for index, case in enumerate(report["cases"]):
        times: dict[str, dict[int, float]] = {name: {} for name in CONTENDERS}
        for row in report["results"]:
            if row["case"] == case["name"] and row["status"] == "ok":
                times[row["contender"]][row["m"]] = row["microseconds"]
        base = next((name for name in ("cublas", "torch", *CONTENDERS) if times[name]), "cublas")

        axes = figure.add_subplot(rows, COLUMNS, index + 1)
        axes.set_title(case["name"], fontsize="medium")
        axes.set(xlabel="M", ylabel=f"speed relative to {base}")
        for colour, (name, own) in enumerate(times.items()):
            if ms := [m for m in own if m in times[base]]:
                speeds = [times[base][m] / own[m] for m in ms]
                axes.plot(ms, speeds, ".-", color=f"C{colour}", label=name, linewidth=2.5 if name == "bittile" else 1)
        if axes.lines:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
    figure.savefig(path)
