"""The formats of `writers.py` in the real vLLM, against transformers on the dequantized weights."""

import importlib
import shutil

import pytest
import tiny
import torch
from in_vllm import assert_serves, assert_serves_and_reloads, reload, serving
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from writers import WRITERS

import bittile

# Imported once here, and not again by each forked rank.
for name in "v1.worker.cpu_worker", "v1.worker.cpu.standalone_model_runner", "model_executor.models.qwen3_moe":
    importlib.import_module(f"vllm.{name}")


@pytest.mark.parametrize(
    ("model", "format", "ranks", "reloading"),
    [
        # Ranks are forked, so they come before this process has run a model.
        ("moe", "quark-int4", 2, "direct"),
        ("gpt-oss", "quark-gpt-oss-mxfp4", 2, "direct"),
        ("dense", "torchao-int4", 2, "layerwise"),
        ("dense", "torchao-nvfp4", 2, "direct"),
        ("unbiased", "quip", 2, "layerwise"),
        ("dense", "modelopt-fp8-block", 2, "layerwise"),
        ("moe", "quark-uint4", 1, "layerwise"),
        ("moe", "quark-int8", 1, "layerwise"),
        ("moe", "quark-fp8", 1, "direct"),
        ("moe", "quark-mxfp6", 1, "direct"),
        ("moe", "quark-nvfp4", 1, "layerwise"),
        ("gpt-oss", "quark-gpt-oss-fp8", 1, "direct"),
        ("dense", "torchao-int4", 1, "direct"),
        ("unbiased", "quip-whole", 1, "direct"),
        ("moe", "modelopt-mixed", 1, "direct"),
        ("moe", "mxfp8", 1, "layerwise"),
        ("moe", "fp8-with-mxfp4", 1, "direct"),
        ("moe", "auto-round-mxfp4", 1, "layerwise"),
    ],
)
def test_it_serves_and_reloads(tmp_path, monkeypatch, model, format, ranks, reloading):
    monkeypatch.setenv("VLLM_RELOAD_MODE", reloading)
    assert_serves_and_reloads(tmp_path, model, WRITERS[format], tensor_parallel_size=ranks)


def changed(model, folder, suffix, change):
    """A copy of the model, with other values in the tensors that end so."""
    file = shutil.copytree(model.folder, folder) / "model.safetensors"
    stored = {name: change(own) if name.endswith(suffix) else own.clone() for name, own in load_file(file).items()}
    save_file(stored, file, safe_open(file, "pt").metadata())
    return model._replace(folder=str(folder))


@pytest.mark.parametrize(("format", "name"), [("spinquant", "R4_input.weight"), ("torchao-int4", "act_pre_scale")])
def test_a_transform_is_traced_and_no_reload_changes_it(tmp_path, format, name):
    model = tiny.write(tmp_path / "model", "dense", WRITERS[format])
    compiled = {"mode": "DYNAMO_TRACE_ONCE", "backend": "aot_eager", "custom_ops": ["none"]}
    with serving(model, enforce_eager=False, compilation_config=compiled) as llm:
        assert_serves(llm, model)
        with pytest.raises(bittile.Error, match=f"{name} is not the one that the model started with"):
            reload(llm, changed(model, tmp_path / "other", name, torch.neg))


@pytest.mark.parametrize(("kind", "format"), [("moe", "quark-int4"), ("moe", "mxfp8"), ("dense", "torchao-int4")])
def test_a_dummy_start_takes_real_weights(tmp_path, kind, format):
    model = tiny.write(tmp_path, kind, WRITERS[format])
    with serving(model, load_format="dummy") as llm:
        llm.llm_engine.vllm_config.load_config.load_format = "auto"
        reload(llm, model)
        assert_serves(llm, model)


def test_torchaos_files_are_found_by_the_models_name(tmp_path):
    entry, commit = tmp_path / "models--tiny--fp8", 40 * "a"
    model = tiny.write(entry / "snapshots" / commit, "dense", WRITERS["torchao-fp8"])
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(commit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        with serving(model._replace(folder="tiny/fp8")) as llm:
            assert_serves(llm, model)


@pytest.mark.parametrize(
    ("kind", "format", "suffix", "change", "cause"),
    [
        (
            "dense",
            "quark-int4",
            "up_proj.weight_zero_point",
            torch.ones_like,
            "symmetric, but weight_zero_point is not",
        ),
        ("moe", "quark-fp8", "2.up_proj.weight", torch.Tensor.half, "implies a weight of torch.float8_e4m3fn"),
        ("moe", "mxfp8", "o_proj.weight_scale", torch.Tensor.float, "implies powers of two"),
        ("moe", "spinquant", "none", None, "rotating the inputs or outputs of experts"),
        ("dense", "quip", "none", None, "qkv_proj is rotated by a stored matrix, and bittile cannot run it: vLLM adds"),
    ],
)
def test_what_would_give_a_wrong_answer_stops_the_start(tmp_path, kind, format, suffix, change, cause):
    model = changed(tiny.write(tmp_path / "model", kind, WRITERS[format]), tmp_path / "other", suffix, change)
    with pytest.raises(bittile.Error, match=cause), serving(model):
        pass
