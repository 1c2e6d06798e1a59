"""The benchmark, as far as it goes without a GPU."""

import collections
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cases
import pytest
import report
import run
import schedule
import timing
import torch
from contenders import CONTENDERS, Call, Settings, aten, cublas
from data import Dense, Weights
from session import Point, Session
from torch._subclasses.fake_tensor import FakeTensorMode
from worker import Failed, Hung, Lost, Worker

# Through the link that keeps the first release's path.
RUN = Path(__file__).parents[2] / "bench/run.py"
REHEARSAL = Settings("sim:h100", 0)
# What DeepGEMM's two functions take and give, on the CPU.
DEEP_GEMM = """
import torch
__version__ = "stand-in"
def get_mn_major_tma_aligned_tensor(scales):
    return torch.nn.functional.pad(scales.T, (0, -len(scales) % 4)).contiguous().T[: len(scales)]
def fp8_gemm_nt(a, b, d, *, disable_ue8m0_cast):
    assert (a[0].dtype, b[0].dtype, d.dtype) == (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16)
    assert a[1].dtype == b[1].dtype == torch.float32 and a[1].stride(1) % 4 == 0 and a[1].stride(0) == 1
    weights = b[0].float() * b[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
    d.copy_((a[0].float() * a[1].repeat_interleave(128, 1)) @ weights.T)
"""


def test_a_rehearsal_outlives_a_peer_that_crashes_and_one_that_does_not_start(tmp_path):
    # It crashes once ahead of time and once when it is timed. After that it only fails to import.
    crash = "import os, pathlib\nfor mark in map(pathlib.Path, ['first', 'second']):\n"
    (tmp_path / "humming.py").write_text(crash + "    if not mark.exists(): mark.touch(); os._exit(7)")
    (tmp_path / "gemlite.py").write_text("raise ImportError('no triton')")
    (tmp_path / "deep_gemm.py").write_text(DEEP_GEMM)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    options = ["--device", "sim:h100", "--output", tmp_path, "--tune", "0.01"]
    ran = subprocess.run([sys.executable, RUN, *options], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    document = json.loads((tmp_path / "results.json").read_text())

    def rows(contender):
        return [row for row in document["results"] if row["contender"] == contender]

    assert [row["status"] for row in rows("bittile")] == ["ok"] * 12
    # The budget of 0.01 s leaves ranges untuned, and the results say which.
    untuned = [row for row in rows("bittile") if row["tuned"] != "fully"]
    assert untuned and all(any(not problem["finished"] for problem in row["tuning"]) for row in untuned)
    assert f"not fully tuned for {untuned[0]['case']} at M = [{untuned[0]['m']}" in ran.stdout
    assert [row["status"] for row in rows("cublas")] == ["ok"] * 8
    assert all(row["status"] == "ok" for row in rows("torch") if "moe" in row["case"] or "w4a8" in row["case"])
    assert all(row["bittile_speedup"] > 0 for row in rows("cublas"))
    assert [(row["status"], row["version"]) for row in rows("deepgemm")] == [("ok", "stand-in")] * 2
    assert [target["measured"] for target in document["targets"] if target["against"] == "deepgemm"] == [2]
    assert rows("humming")[0]["reason"] == "the process ended with status 7"
    assert all("no triton" in row["reason"] for row in rows("gemlite"))
    assert {target["status"] for target in document["targets"] if target["against"] == "humming"} == {"unmeasured"}
    assert (document["version"], document["basis"]) == (1, "rehearsal")
    assert "gemlite failed at 6 points" in ran.stdout
    assert ran.stdout.startswith("REHEARSAL")
    assert "REHEARSAL" in (tmp_path / "chart.svg").read_text()


def test_results_are_on_disk_before_the_next_point_is_measured(monkeypatch, tmp_path):
    def measure(planned, *_):
        yield {"case": planned[0].case.name, "contender": "bittile", "m": 1, "status": "ok", "microseconds": 5.0}
        raise KeyboardInterrupt

    machine = {"gpu": None, "copy_gb_per_s": 1.0}
    monkeypatch.setattr(run, "Worker", lambda settings: SimpleNamespace(call=lambda *_: machine, stop=lambda: None))
    monkeypatch.setattr(schedule, "measure", measure)
    monkeypatch.setattr(sys, "argv", ["run", "--device=sim:h100", "--contenders=bittile", f"--output={tmp_path}"])
    with pytest.raises(KeyboardInterrupt):
        run.main()
    assert [row["microseconds"] for row in json.loads((tmp_path / "results.json").read_text())["results"]] == [5.0]


def test_deepgemm_runs_unasked_only_where_it_is_installed(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run", "--device=sim:h100"])
    assert ("deepgemm" in run.parse()[0].contenders) == bool(importlib.util.find_spec("deep_gemm"))


def test_a_hang_costs_one_process_and_no_more():
    worker = Worker(REHEARSAL)
    with pytest.raises(Hung, match="no answer in 0 s"):
        worker.call(0, Session.describe)
    with pytest.raises(Failed, match="KeyError: 'nobody'"):
        worker.call(100, Session.measure, Point(cases.rehearsal()[0], "nobody", 1))
    assert worker.call(100, Session.describe)["copy_gb_per_s"] > 0
    worker.stop()


def test_a_contender_that_keeps_crashing_is_given_up_unless_it_has_worked():
    def call(seconds, method, point):
        if point.contender == "bittile" and point.m == 1:
            return {"status": "ok"}
        raise {"humming": Hung, "cublas": Failed}.get(point.contender, Lost)("broken")

    planned = schedule.points(cases.full()[:3], ["bittile", "cublas", "humming", "gemlite"])
    rows = schedule.measure(planned, SimpleNamespace(call=call), float("inf"), 1)
    tried = collections.Counter(row["contender"] for row in rows if row["status"] != "skipped")
    assert tried == {"bittile": 3 * 3, "cublas": 3 * 16, "humming": 2, "gemlite": 2 * 2}


def test_what_the_time_does_not_cover_is_skipped_and_is_the_least_important():
    planned = schedule.points(cases.full(), CONTENDERS)
    assert {row["reason"] for row in schedule.measure(planned, Worker(REHEARSAL), 0, 1)} == {"out of time"}
    assert (planned[0].case.name, planned[0].contender) == ("square 8192x8192 int4-f16", "bittile")
    assert (planned[-1].case.headline, planned[-1].contender) == (False, "gemlite")
    assert len({case.name for case in cases.full()}) == len(cases.full())


@pytest.mark.parametrize("damage", [0.0, torch.nan])
def test_one_bad_row_is_a_wrong_answer_and_gets_no_time(monkeypatch, damage):
    def dense(data, settings):
        return lambda x: Call(lambda: data.expected(x).index_fill_(0, torch.tensor(999), damage))

    monkeypatch.setattr(cublas, "dense", dense)
    result = Session(REHEARSAL).measure(Point(cases.rehearsal()[0], "cublas", 2000))
    assert result["status"] == "wrong"
    assert "microseconds" not in result
    json.dumps(result, allow_nan=False)


def test_targets_are_judged_on_the_ratios():
    case = cases.Case("square", cases.INT4_F16, 8192, 8192, (1, 16, 256))
    times = {"bittile": [10, 20, 100], "humming": [13, 24, 100], "cublas": [40, 40]}
    results = [
        {"case": case.name, "contender": name, "m": m, "status": "ok", "microseconds": time}
        for name, own in times.items()
        for m, time in zip(case.ms, own, strict=False)
    ]
    targets = report.build({"gpu": "H200", "copy_gb_per_s": 4000}, [case], results, 1)["targets"]
    assert [(t["against"], t["ratio"], t["status"], t["met"]) for t in targets[:5]] == [
        ("humming", 1.25, "missed", 1),
        ("copy", 0.85, "missed", 1),
        ("humming", 1, "met", 3),
        ("cublas", 1, "partial", 2),
        ("humming", 1, "unmeasured", 0),
    ]
    assert targets[0]["worst"] == {"ratio": 1.2, "case": case.name, "m": 16}


def test_the_graph_timer_takes_out_the_flushes(monkeypatch):
    """On a make-believe GPU, where a flush takes 40 microseconds, a call 25, and starting a graph 7."""
    gpu = SimpleNamespace(clock=0.0, graph=None)

    def spend(microseconds):
        if gpu.graph:
            gpu.graph.length += microseconds
        else:
            gpu.clock += microseconds

    class Graph:
        length = 7

        def replay(self):
            spend(self.length)

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self):
            self.at = gpu.clock

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return (end.at - self.at) / 1e3

    @contextlib.contextmanager
    def capture(graph):
        gpu.graph = graph
        yield
        gpu.graph = None

    monkeypatch.setattr(torch, "ones", lambda size, device: SimpleNamespace(sum=lambda: spend(40)))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=1 << 20))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    samples, captured_in = timing.GraphTimer(torch.device("cuda")).measure(lambda: spend(25) or gpu.graph)
    assert samples == pytest.approx([25] * timing.SAMPLES)
    assert captured_in.length == 7 + timing.MOST_REPEATS * 65


@pytest.mark.parametrize(
    "case", [c for c in cases.full() if not c.experts and CONTENDERS["torch"].runs(c)][:3], ids=lambda case: case.name
)
def test_torchs_gpu_kernels_accept_their_arguments(case):
    """By torch's own shape functions, at the real sizes."""
    with FakeTensorMode():
        fp8, data = case.scheme.weights == "e4m3", Dense.__new__(Dense)
        codes = torch.empty(case.n, case.k, dtype=torch.float8_e4m3fn if fp8 else torch.uint8)
        scales = torch.empty(case.n // 128 if fp8 else case.n, case.k // 128, dtype=None if fp8 else torch.bfloat16)
        data.case, data.weights = case, Weights(case.scheme, codes, scales)
        for m in (1, 8192):
            call = aten.dense(data, REHEARSAL)(torch.empty(m, case.k, dtype=case.scheme.dtype))
            assert call.finish(call.run()).shape == (m, case.n)
