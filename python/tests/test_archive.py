"""The archive's Python step, with only what the archive holds."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from support import ROOT

import bittile


def test_the_hardware_check_finds_and_imports_the_gpu_tests(tmp_path):
    stage, report = tmp_path / "stage", tmp_path / "report"
    subprocess.run([ROOT / "scripts/stage.sh", stage], check=True)
    (stage / "peers/bittile").symlink_to(Path(bittile.__file__).parent)
    (stage / "bittile").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m bittile "$@"\n')
    (stage / "bittile").chmod(0o755)

    command = [stage / "hardware-check.sh", "--steps", "torch", "sim:h100", report]
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(stage / "peers")}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
    output = subprocess.check_output(["tar", "-xOf", report / "report.tar.gz", "./torch.txt"], text=True)
    for name in ("test_cuda.py", "test_capture.py"):
        assert f"{name}::test_on_a_gpu" in output
