"""Two ranks of the real vLLM over gloo, against transformers on the dequantized weights."""

import importlib

import pytest
import tiny
from in_vllm import assert_serves, assert_serves_and_reloads, serving
from vllm.lora.request import LoRARequest

# Imported once here, and not again by each forked rank.
for name in "v1.worker.cpu_worker", "v1.worker.cpu.standalone_model_runner", "model_executor.models.qwen3_moe":
    importlib.import_module(f"vllm.{name}")

TWO = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("model", "format", "split", "reloading"),
    [
        ("dense", "gptq", "tensor", "direct"),
        ("moe", "int4", "tensor", "layerwise"),
        ("moe", "awq", "tensor", "direct"),
        ("moe", "fp8-block", "tensor", "layerwise"),
        ("moe", "nvfp4a16", "expert", "direct"),
        ("moe", "gptq", "expert", "layerwise"),
        # Its 96 inner columns are three groups, so one rank's share is padded.
        ("gpt-oss", "mxfp4", "tensor", "direct"),
    ],
)
def test_two_ranks_serve_and_reload(tmp_path, monkeypatch, model, format, split, reloading):
    monkeypatch.setenv("VLLM_RELOAD_MODE", reloading)
    assert_serves_and_reloads(tmp_path, model, format, **TWO, enable_expert_parallel=split == "expert")


def test_lora_follows_experts_to_their_ranks(tmp_path):
    model = tiny.write(tmp_path / "model", "moe", "gptq")
    adapter = tiny.adapted(tmp_path / "adapter", model)
    with serving(model, **TWO, enable_expert_parallel=True, enable_lora=True, max_lora_rank=8) as llm:
        assert_serves(llm, adapter, lora_request=LoRARequest("adapter", 1, adapter.folder))


def refusals(model):
    layer, found = model.model.layers[0].mlp.experts.routed_experts, []
    for packing in "the same", f"that of rank {layer.moe_config.ep_rank}":
        try:
            layer.quant_method._expect_one_packing([packing])
        except RuntimeError as error:
            found.append("different packings" in str(error))
    return found


def test_rebalancing_needs_the_same_packing_on_all_ranks(tmp_path):
    with serving(tiny.write(tmp_path, "moe", "gptq"), **TWO, enable_expert_parallel=True) as llm:
        assert llm.apply_model(refusals) == [[True], [True]]
