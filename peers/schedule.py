"""Spends the run's time: peers compile on all cores first, then one process times every point in turn."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cases import Case
from contenders import CONTENDERS, Settings
from session import Point, Session
from worker import Failed, Hung, Lost, Worker

# Each of them holds a CUDA context and one layer.
MOST_COMPILERS = 12
# A contender gives up a case that has cost this many processes, or one hang. If it gives up this many cases before
# anything has worked, it gives up all.
MOST_LOSSES = 2


def points(cases: Iterable[Case], contenders: Iterable[str]) -> list[Point]:
    """In order of importance, since the time may run out."""
    pairs = [(case, name) for case in cases for name in contenders if CONTENDERS[name].runs(case)]
    pairs.sort(key=lambda pair: (not pair[0].headline, CONTENDERS[pair[1]].searches))
    return [Point(case, name, m) for case, name in pairs for m in case.ms]


def compile_ahead(planned: list[Point], settings: Settings, seconds: float) -> None:
    """Failures are ignored here: each shows again, and is reported, when its point is timed."""
    deadline, lost = time.monotonic() + seconds, set()
    queue = collections.deque(point for point in planned if CONTENDERS[point.contender].compiles_slowly)

    def drain(worker: Worker) -> None:
        with contextlib.suppress(IndexError):
            while (left := deadline - time.monotonic()) > 0:
                if (point := queue.popleft()).contender not in lost:
                    try:
                        worker.call(left, Session.compile, point)
                    except Lost:
                        lost.add(point.contender)
                    except Failed:
                        pass
        worker.stop()

    count = max(1, min(MOST_COMPILERS, len(os.sched_getaffinity(0)) - 1))
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(drain, [Worker(settings) for _ in range(count)]))


def measure(planned: list[Point], worker: Worker, deadline: float, patience: float) -> Iterator[dict[str, Any]]:
    """One result for each point, whatever happens to it. No point gets more than `patience` seconds."""
    losses: dict[str, collections.Counter[Case]] = collections.defaultdict(collections.Counter)
    working: set[str] = set()

    def attempt(point: Point) -> dict[str, Any]:
        lost = losses[point.contender]
        given_up = [case for case, count in lost.items() if count >= MOST_LOSSES]
        if point.case in given_up or (len(given_up) >= MOST_LOSSES and point.contender not in working):
            return {"status": "skipped", "reason": "it crashed or hung earlier"}
        if (left := deadline - time.monotonic()) > 0:
            try:
                result = worker.call(min(left, patience), Session.measure, point)
                working.add(point.contender)
                return result
            except Failed as failure:
                if time.monotonic() < deadline:
                    lost[point.case] += MOST_LOSSES if isinstance(failure, Hung) else isinstance(failure, Lost)
                    return {"status": "failed", "reason": str(failure)}
        return {"status": "skipped", "reason": "out of time"}

    for point in planned:
        if point.m == point.case.ms[0] and time.monotonic() < deadline:
            print(f"{point.case.name}: {point.contender}", file=sys.stderr)
        yield {"case": point.case.name, "contender": point.contender, "m": point.m} | attempt(point)
