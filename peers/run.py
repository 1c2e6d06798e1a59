#!/usr/bin/env python3
"""Checks and times bittile beside Humming, DeepGEMM, GemLite, cuBLAS and torch's kernels, on one GPU."""

import argparse
import json
import re
import sys
import time
from pathlib import Path

import cases
import chart
import report
import schedule
import torch
from contenders import CONTENDERS, Settings
from session import Session
from worker import Failed, Worker

# The part of the time in which peers may compile ahead.
COMPILE_SHARE = 0.25


def parse() -> tuple[argparse.Namespace, list[cases.Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--device", default="cuda:0", help="cuda:N, or sim:G for a rehearsal on small shapes")
    add("--output", type=Path, default="bench-results", help="the folder for results.json and chart.svg")
    add("--cases", nargs="+", default=[""], metavar="TEXT", help="only cases whose names contain one of these")
    usual = [name for name, contender in CONTENDERS.items() if contender.by_default]
    add("--contenders", nargs="+", default=usual, choices=CONTENDERS, help="who runs")
    add("--seconds", type=float, default=450, help="what is not measured by then is skipped")
    add("--patience", type=float, default=75, metavar="SECONDS", help="a contender that is silent for longer has hung")
    add("--tune", type=float, default=12, metavar="SECONDS", help="bittile's tuning budget for each headline case")
    options = parser.parse_args()

    if options.device == "cuda":
        options.device = "cuda:0"
    if not (device := re.fullmatch(r"cuda:(\d+)|sim:\w+", options.device)):
        parser.error(f"--device is cuda:N or sim:G, not {options.device}")
    if device[1] and int(device[1]) >= torch.cuda.device_count():
        sys.exit(f"torch sees no {options.device}. Without a GPU, --device sim:h100 rehearses the benchmark.")
    known = cases.full() if device[1] else cases.rehearsal()
    if not (chosen := [case for case in known if any(text in case.name for text in options.cases)]):
        parser.error("no case matches; they are:\n  " + "\n  ".join(case.name for case in known))
    return options, chosen


def save(document: report.Row, folder: Path) -> None:
    """By renaming, so that a run that is killed leaves a whole file."""
    partial = folder / ".results.json"
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(folder / "results.json")


def main() -> int:
    started, (options, chosen) = time.monotonic(), parse()
    options.output.mkdir(parents=True, exist_ok=True)
    settings = Settings(options.device, options.tune)
    planned = schedule.points(chosen, [name for name in CONTENDERS if name in options.contenders])

    print("the peers compile their kernels", file=sys.stderr)
    schedule.compile_ahead(planned, settings, COMPILE_SHARE * options.seconds)

    worker = Worker(settings)
    results: list[report.Row] = []
    try:
        machine = worker.call(options.seconds, Session.describe)
        for result in schedule.measure(planned, worker, started + options.seconds, options.patience + options.tune):
            results.append(result)
            if result["status"] != "skipped":
                save(report.build(machine, chosen, results, time.monotonic() - started), options.output)
    except Failed as failure:
        sys.exit(f"cannot use {options.device}: {failure}")
    finally:
        worker.stop()

    document = report.build(machine, chosen, results, time.monotonic() - started)
    save(document, options.output)
    print(report.text(document))
    chart.draw(document, options.output / "chart.svg")
    print(f"wrote results.json and chart.svg in {options.output}", file=sys.stderr)
    return int(any(row["contender"] == "bittile" and row["status"] in ("wrong", "failed") for row in results))


if __name__ == "__main__":
    sys.exit(main())
