"""Checks and times one contender at one M. Everything that touches the GPU happens here, in a worker process."""

import importlib
import math
import platform
import statistics
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from cases import Case
from contenders import CONTENDERS, Loaded, Settings
from data import Block, Dense, worst_row_error
from timing import GraphTimer, HostTimer, Timer, limits


@dataclass(frozen=True)
class Point:
    case: Case
    contender: str
    m: int


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._on_gpu = settings, settings.device.startswith("cuda")
        self._device = torch.device(settings.device if self._on_gpu else "cpu")
        if self._on_gpu:
            torch.cuda.set_device(self._device)
        self._timer: Timer = GraphTimer(self._device) if self._on_gpu else HostTimer()
        self._held: dict[tuple[Case, str], tuple[Dense | Block, Loaded]] = {}

    def describe(self) -> dict[str, Any]:
        return {
            "device": self._settings.device,
            "gpu": torch.cuda.get_device_name() if self._on_gpu else None,
            "python": platform.python_version(),
            **limits(self._timer, self._device, 8192 if self._on_gpu else 64),
        }

    def compile(self, point: Point) -> None:
        """Leaves the point's kernels in its contender's cache on disk."""
        data, loaded = self._load(point)
        loaded(data.input(point.m)).run()

    def measure(self, point: Point) -> dict[str, Any]:
        data, loaded = self._load(point)
        x = data.input(point.m)
        call = loaded(x)
        samples, output = self._timer.measure(call.run)
        error, tolerance = worst_row_error(call.finish(output), data.expected(x)), point.case.scheme.tolerance
        result = {"version": _module(point).VERSION, "error": error if math.isfinite(error) else None} | call.details
        if not error <= tolerance:
            return result | {"status": "wrong", "reason": f"a row's error is {error:.1e}, over {tolerance:.0e}"}
        times = {"microseconds": statistics.median(samples), "fastest": min(samples), "slowest": max(samples)}
        return result | {"status": "ok"} | times

    def check_health(self) -> None:
        """Raises if a fault, or a capture that was left open, has made the GPU unusable in this process."""
        self._timer.measure(lambda: torch.zeros(1, device=self._device))

    def _load(self, point: Point) -> tuple[Dense | Block, Loaded]:
        key = case, _ = point.case, point.contender
        if key not in self._held:
            module = _module(point)
            self._held.clear()
            if self._on_gpu:
                # bittile allocates beside torch, and cannot use what torch has cached.
                torch.cuda.empty_cache()
            data = Block(case, self._device) if case.experts else Dense(case, self._device)
            self._held[key] = data, (module.moe if case.experts else module.dense)(data, self._settings)
        return self._held[key]


def _module(point: Point) -> ModuleType:
    return importlib.import_module(f"contenders.{CONTENDERS[point.contender].module}")
