"""The weight checker, the tuner, the command, and the promises of the stubs and the manual."""

import json
import re
import shutil
import subprocess
import sys
import types

import pytest
import torch
from support import CHECKPOINTS, ROOT, random_expert, random_layer, run_on_two_ranks

import bittile
from bittile import Checkpoint, Linear, Moe, MoeBlock, check


def command(*arguments, flags=()):
    return subprocess.run([sys.executable, *flags, "-m", "bittile", *arguments], capture_output=True, text=True)


def test_the_checker_finds_what_an_update_forgot():
    layer, block = random_layer(bias=True), MoeBlock([random_expert(), random_expert()], 1, router=torch.randn(2, 128))
    parts = {"up": Linear(layer, device="cpu"), "head": Linear(layer, device="cpu"), "moe": Moe(block, device="cpu")}
    model = torch.nn.ModuleDict(parts | {"norm": torch.nn.BatchNorm1d(4)})
    before, state = check.snapshot(model), {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def differing():
        return {failure["name"] for failure in check.compare(before, model)["failures"]}

    assert check.scramble(model, skip=["head.", "nothing"]) == ['the skip "nothing" matches no entry']
    everything = set(check.checksum(model)["ranks"][0]["checksums"])
    assert {"up.weight", "up.bias", "moe.experts.1.down_proj.weight", "norm.num_batches_tracked"} <= everything
    assert differing() == everything - {"head.weight", "head.bias"}

    model.load_state_dict({name: state[name] for name in state if name.startswith("norm.")}, strict=False)
    model.moe.reload(block)
    assert differing() == {"up.weight", "up.bias"}
    assert check.compare(before, model, skip="up.")
    model.up.reload(layer)
    assert str(check.compare(before, model)) == f"all {len(everything)} entries are equal"


def test_live_layers_hash_as_the_command_hashes_their_checkpoint():
    folder = CHECKPOINTS / "ct-w4-sym-g128"
    checkpoint = Checkpoint(folder)
    model = torch.nn.ModuleList(Linear(checkpoint.layer(name), device="cpu") for name in checkpoint.layer_names())
    printed = json.loads(command("check", "checksum", folder, "--json").stdout)
    assert check.checksum(checkpoint) | {"version": printed["version"]} == printed
    assert check.checksum(model)["ranks"][0]["checksums"] == printed["ranks"][0]["checksums"]
    assert check.compare(model, checkpoint)["success"]
    model.append(Linear(checkpoint.layer(model[0].name), device="cpu"))
    with pytest.raises(bittile.Error, match="two entries are named"):
        check.snapshot(model)


def test_tuning_covers_layers_and_blocks_and_resumes():
    weights = [random_layer(), random_layer(), MoeBlock([random_expert()] * 2, 1, router=torch.randn(2, 128))]
    report = bittile.tune(weights, m=[1, 8], candidates=1, device="cpu")
    assert report["basis"] == "modelled"
    assert report["results"][0]["uses"] == 2
    assert len(report["results"]) > 1
    assert all(result["winner"] and result["rows"] == [1, 8] for result in report["results"])
    assert "modelled" in str(report)
    assert bittile.tune(weights, m=[1], candidates=1, device="cpu")["compiled"] == 0
    assert not bittile.tune(Checkpoint(CHECKPOINTS / "ct-moe-mixtral-w5"), budget=0, device="cpu")["finished"]


def test_tuning_takes_the_experts_of_an_unknown_model_as_layers(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "ct-moe-mixtral-w5", tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    with pytest.warns(UserWarning, match="taking experts as single layers"):
        report = bittile.tune(Checkpoint(folder), m=1, candidates=1, device="cpu")
    assert sum(result["uses"] for result in report["results"]) == len(Checkpoint(folder).layer_names())


FORKING = """
import os, signal, torch, bittile
torch.set_num_threads(1)

def work(generations):
    signal.alarm(120)
    layer = bittile.Layer.quantize("W4A16", torch.ones(64, 256))
    linear = bittile.Linear(layer, device="cpu")
    linear.prepare(2)
    assert torch.allclose(linear(torch.ones(1, 256).half()).float(), layer.dequantize().sum(1), rtol=1e-2)
    assert bittile.check.compare(linear, linear)
    assert bittile.tune(layer, m=1, candidates=1, device="cpu")["finished"]
    if generations:
        if os.fork() == 0:
            work(generations - 1)
            os._exit(0)
        assert os.wait()[1] == 0

work(2)
"""


def test_a_forked_child_and_its_own_child_work():
    ran = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_command_keeps_its_exit_statuses_and_imports_no_torch():
    passed = command("verify", CHECKPOINTS / "ct-w4-sym-g128", "--device", "sim:a100", flags=["-X", "importtime"])
    assert passed.returncode == 0
    assert "bittile._native" in passed.stderr
    assert " torch" not in passed.stderr
    assert command("verify", CHECKPOINTS / "nothing").returncode == 1
    misused = command("verify")
    assert misused.returncode == 2
    assert "Usage: bittile verify" in misused.stderr


def test_the_stubs_describe_the_extension():
    def members(module):
        public = {name: item for name, item in vars(module).items() if callable(item) and not name.startswith("_")}
        own = {name: item for name, item in public.items() if item.__module__.startswith("bittile")}
        return {name: {member for member in dir(item) if not member.startswith("_")} for name, item in own.items()}

    stubs = types.ModuleType("bittile.stubs")
    source = (ROOT / "python/bittile/_native.pyi").read_text()
    exec("from __future__ import annotations\n" + re.sub(r"(?m)^_[A-Z]\w+ = .*", "", source), vars(stubs))
    assert members(stubs) == members(bittile._native)


def test_the_manuals_code_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL), {}
    assert len(blocks) >= 4
    for block in blocks:
        if torch.cuda.is_available() or "torch.cuda" not in block:
            exec(block, names)


def test_two_ranks_match_one():
    assert max(run_on_two_ranks(ROOT / "python/examples/parallel.py")) < 1e-3
