"""Python programs written against the release still run. `release/` has its signatures and its own programs."""

import inspect
import json
import operator
import re

import pytest
import torch
from support import ROOT, random_expert, random_layer, run_on_two_ranks

import bittile

RELEASE = ROOT / "python/tests/release"
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text())
ATTRIBUTES = {
    "Linear": "name dtype out_dtype device in_features out_features scheme",
    "Moe": "name dtype out_dtype device hidden_size num_experts top_k",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds(name):
    """The list has each parameter as `name` or `name=default`, with `*` before those that need their keyword."""
    item, released = operator.attrgetter(name)(bittile), SIGNATURES[name]
    if released is None:
        return
    signature, listed = inspect.signature(item), released.split(", ")
    positional = [text.split("=")[0] for text in listed[: listed.index("*") if "*" in listed else None]]
    parameters = dict(text.partition("=")[::2] for text in listed if text not in ("", "*"))
    bound = signature.bind_partial(*filter(None, positional)).arguments
    assert list(bound) == list(bound.values()), "a parameter has moved"
    for given in (parameters, [key for key, default in parameters.items() if not default]):
        signature.bind(*[None] * ("self" in given), **{key: None for key in given if key != "self"})
    defaults = {key: default for key, default in parameters.items() if default}
    assert {key: repr(signature.parameters[key].default) for key in defaults} == defaults


def test_modules_keep_their_attributes_and_classes_their_bases():
    block = bittile.MoeBlock([random_expert()], 1)
    for module in (bittile.Linear(random_layer(), device="cpu"), bittile.Moe(block, device="cpu")):
        assert isinstance(module, torch.nn.Module)
        assert [name for name in ATTRIBUTES[type(module).__name__].split() if not hasattr(module, name)] == []
    assert issubclass(bittile.Error, RuntimeError)
    assert issubclass(bittile.Report, dict)


def test_the_documented_programs_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks, names = re.findall(r"```python\n(.*?)```", (RELEASE / "programs.md").read_text(), re.DOTALL), {}
    assert len(blocks) == 6
    for block in blocks:
        if torch.cuda.is_available() or "torch.cuda" not in block:
            exec(block, names)


def test_the_example_runs():
    assert max(run_on_two_ranks(RELEASE / "parallel.py")) < 1e-3
