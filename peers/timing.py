"""The one method by which every contender is timed, and the GPU's own limits measured by it."""

import statistics
import time
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

SAMPLES = 9
# A graph repeats its call until it lasts about this long, so that the cost of starting it does not count.
GRAPH_MICROSECONDS = 2000
MOST_REPEATS = 20


class Timer(Protocol):
    def measure(self, call: Callable[[], Tensor]) -> tuple[list[float], Tensor]:
        """Samples of the call's time in microseconds, and the output of the last run that was timed."""


class GraphTimer:
    """Replays a CUDA graph in which each call follows a flush of the L2 cache, and subtracts the flushes' own time.

    The flush reads. One that wrote would leave dirty lines, and the call would pay for writing them back.
    """

    def __init__(self, device: torch.device) -> None:
        self._filler = torch.ones(4 * torch.cuda.get_device_properties(device).L2_cache_size // 4, device=device)
        self._filler.sum()
        self._flushes: dict[int, torch.cuda.CUDAGraph] = {}

    def measure(self, call: Callable[[], Tensor]) -> tuple[list[float], Tensor]:
        call()  # Compiles and tunes.
        repeats = max(1, min(MOST_REPEATS, round(GRAPH_MICROSECONDS / self._elapsed(call))))
        if repeats not in self._flushes:
            self._flushes[repeats], _ = self._capture(lambda: self._filler, repeats)
        flushes, (graph, output) = self._flushes[repeats], self._capture(call, repeats)
        samples = [(self._elapsed(graph.replay) - self._elapsed(flushes.replay)) / repeats for _ in range(1 + SAMPLES)]
        return samples[1:], output

    def _capture(self, call: Callable[[], Tensor], repeats: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                self._filler.sum()
                output = call()
        return graph, output

    def _elapsed(self, work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        # This keeps the GPU busy while the host queues the work.
        self._filler.sum()
        start.record()
        work()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end))


class HostTimer:
    """For a rehearsal: the host's clock around the simulator, which says nothing of a GPU's speed."""

    def measure(self, call: Callable[[], Tensor]) -> tuple[list[float], Tensor]:
        start = time.perf_counter()
        output = call()
        return [1e6 * (time.perf_counter() - start)], output


def limits(timer: Timer, device: torch.device, side: int) -> dict[str, float]:
    """The bandwidth of a copy, counting bytes read and written, and the rate of a square float16 product."""
    source = torch.randn(4 * side, side, device=device)
    copy, matrix = torch.empty_like(source), source[:side].half()
    copy_time = statistics.median(timer.measure(lambda: copy.copy_(source))[0])
    product_time = statistics.median(timer.measure(lambda: matrix @ matrix.T)[0])
    return {"copy_gb_per_s": 2 * source.nbytes / copy_time / 1e3, "f16_tflop_per_s": 2 * side**3 / product_time / 1e6}
