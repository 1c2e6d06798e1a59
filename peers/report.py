"""Turns results into ratios, holds those against the targets, and prints them."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cases import FP8_BLOCK, INT4_BF16, INT4_F16, W4A8, Case

# It changes only when a key is removed or changes its meaning.
VERSION = 1
REHEARSAL = "REHEARSAL: these times are the host's, around the simulator. They say nothing of any GPU."

Row = dict[str, Any]


@dataclass(frozen=True)
class Target:
    """bittile's speed should be at least `ratio` times that of `against`, a contender or the copy of the weights."""

    subject: str
    covers: Callable[[Case], bool]
    against: str
    ratio: float
    first_m: int = 1
    last_m: float = math.inf


def _int4(case: Case) -> bool:
    return not case.experts and case.scheme in (INT4_F16, INT4_BF16)


def _fp8(case: Case) -> bool:
    return case.scheme == FP8_BLOCK


def _moe(case: Case) -> bool:
    return bool(case.experts) and case.headline


TARGETS = [
    Target("int4 x 16-bit, M <= 16", _int4, "humming", 1.25, last_m=16),
    Target("int4 x 16-bit, M <= 16", _int4, "copy", 0.85, last_m=16),
    *(Target("int4 x 16-bit", _int4, peer, 1) for peer in ("humming", "cublas")),
    *(Target("FP8 block", _fp8, peer, 1) for peer in ("humming", "deepgemm", "torch")),
    *(Target("W4A8", lambda case: case.scheme == W4A8, peer, 1) for peer in ("humming", "torch")),
    Target("MoE, M <= 64", _moe, "humming", 1.25, last_m=64),
    Target("MoE, M > 64", _moe, "humming", 1, first_m=65),
]


def build(machine: Row, cases: list[Case], results: list[Row], seconds: float) -> Row:
    times = {(r["case"], r["m"], r["contender"]): r["microseconds"] for r in results if r["status"] == "ok"}
    for case in filter(_int4, cases):
        for m in case.ms:
            moved = case.n * case.k * (4 + 16 / 128) / 8 + 2 * m * (case.n + case.k)
            times[case.name, m, "copy"] = moved / machine["copy_gb_per_s"] / 1e3

    def speedup(case: str, m: int, against: str) -> float | None:
        ours, theirs = times.get((case, m, "bittile")), times.get((case, m, against))
        return theirs / ours if ours and theirs else None

    def judge(target: Target) -> Row:
        wanted = [
            (c.name, m) for c in filter(target.covers, cases) for m in c.ms if target.first_m <= m <= target.last_m
        ]
        found = sorted((ratio, case, m) for case, m in wanted if (ratio := speedup(case, m, target.against)))
        met = sum(ratio >= target.ratio for ratio, _, _ in found)
        complete = len(found) == len(wanted)
        return {
            "subject": target.subject,
            "against": target.against,
            "ratio": target.ratio,
            "status": "unmeasured" if not found else "missed" if met < len(found) else "met" if complete else "partial",
            "points": len(wanted),
            "measured": len(found),
            "met": met,
            "worst": dict(zip(("ratio", "case", "m"), found[0], strict=True)) if found else None,
        }

    return {
        "version": VERSION,
        "basis": "measured" if machine["gpu"] else "rehearsal",
        "seconds": seconds,
        "machine": machine,
        "cases": [_describe(case) for case in cases],
        "results": [r | {"bittile_speedup": speedup(r["case"], r["m"], r["contender"])} for r in results],
        "targets": [judge(target) for target in TARGETS],
    }


def _describe(case: Case) -> Row:
    sizes = {"n": case.n, "k": case.k, "experts": case.experts, "top_k": case.top_k}
    return {"name": case.name, "scheme": case.scheme.spelling, "headline": case.headline} | sizes


def headline(report: Row) -> str:
    machine = report["machine"]
    if report["basis"] != "measured":
        return REHEARSAL
    return f"{machine['gpu']}: copy {machine['copy_gb_per_s']:.0f} GB/s, f16 {machine['f16_tflop_per_s']:.0f} TFLOP/s"


def text(report: Row) -> str:
    lines = [headline(report), "Microseconds per call, and in brackets how many times faster bittile is."]
    for case in report["cases"]:
        rows = [r for r in report["results"] if r["case"] == case["name"]]
        names = dict.fromkeys(r["contender"] for r in rows)
        lines += ["", case["name"], f"{'M':>6}" + "".join(f"{name:>20}" for name in names)]
        for m in dict.fromkeys(r["m"] for r in rows):
            lines.append(f"{m:>6}" + "".join(f"{_cell(r):>20}" for r in rows if r["m"] == m))

    problems = collections.defaultdict(list)
    for row in report["results"]:
        if row["status"] != "ok":
            problems[row["contender"], row["status"], row["reason"].splitlines()[0]].append(row)
    lines.append("")
    for (name, status, reason), rows in problems.items():
        lines.append(f"{name} {status} at {len(rows)} points, from {rows[0]['case']}, M = {rows[0]['m']}: {reason}")
    for case in filter(lambda case: case["headline"], report["cases"]):
        rows = [r for r in report["results"] if r["case"] == case["name"] and r.get("tuned") in ("no", "partly")]
        if rows:
            lines.append(f"bittile was not fully tuned for {case['name']} at M = {[row['m'] for row in rows]}")

    lines += ["", "Targets" if report["basis"] == "measured" else "Targets (a rehearsal proves none of them)"]
    for target in report["targets"]:
        line = f"{target['status']:>10}  {target['subject']}: {target['ratio']:g} x {target['against']}"
        if worst := target["worst"]:
            line += f"; {target['met']} of {target['measured']} met, {target['points']} planned"
            line += f"; worst {worst['ratio']:.2f} at {worst['case']}, M = {worst['m']}"
        lines.append(line)
    return "\n".join(lines)


def _cell(row: Row) -> str:
    if row["status"] != "ok":
        return str(row["status"])
    compared = row["contender"] != "bittile" and row["bittile_speedup"]
    return f"{row['microseconds']:.1f}" + (f" ({row['bittile_speedup']:.2f})" if compared else "")
