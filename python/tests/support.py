import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from bittile import Layer

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests/data/checkpoints"


def expected_of(case):
    return load_file(CHECKPOINTS / case / "expected.safetensors")


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.cpu().double() - expected.double()).norm() / expected.double().norm())


def random_layer(n=64, k=256, scheme="W4A16", bias=False, name=""):
    return Layer.quantize(scheme, torch.randn(n, k) / k**0.5, bias=torch.randn(n) if bias else None, name=name)


def random_expert(hidden=128, inner=128):
    return random_layer(inner, hidden), random_layer(inner, hidden), random_layer(hidden, inner)


def tokens(*shape):
    return torch.randn(shape).half()


def run_on_two_ranks(example):
    """Gives the two errors that the example prints."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ran = subprocess.run([*torchrun, *loopback, example], env=environment, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    errors = re.findall(r"(?:MLP|MoE) on 2 ranks .* relative error (\S+)", ran.stdout)
    assert len(errors) == 2
    return [float(text) for text in errors]
