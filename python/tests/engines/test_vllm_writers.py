"""The formats of `writers.py` in the real vLLM, against transformers on the dequantized weights."""

import importlib
import shutil
import sys
from unittest.mock import MagicMock

import pytest
import tiny
import torch
from in_vllm import assert_serves, assert_serves_and_reloads, methods, reload, serving
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest
from writers import WRITERS, rotated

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
        ("unbiased", "torchao-intx", 2, "direct"),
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
        ("dense", "quip", "none", None, "qkv_proj is rotated, vLLM's own method takes no bias, and bittile cannot"),
    ],
)
def test_what_would_give_a_wrong_answer_stops_the_start(tmp_path, kind, format, suffix, change, cause):
    model = changed(tiny.write(tmp_path / "model", kind, WRITERS[format]), tmp_path / "other", suffix, change)
    with pytest.raises(bittile.Error, match=cause), serving(model):
        pass


@pytest.mark.parametrize(
    ("format", "name", "change", "cause"),
    [
        ("torchao-int4", "_weight_act_pre_scale", torch.neg, "is not the one"),
        ("quip", "u_output.weight", torch.neg, "is not the one"),
        ("quark-int4", "weight_zero_point", torch.ones_like, "is not 0"),
    ],
)
def test_a_layerwise_reload_checks_what_follows_a_layers_last_weight(tmp_path, format, name, change, cause):
    model = tiny.write(tmp_path, "unbiased", WRITERS[format])
    stored = load_file(tmp_path / "model.safetensors")
    # A shared matrix is stored by the last layer.
    right = stored.get(f"model.layers.0.self_attn.v_proj.{name}", stored.get(f"model.layers.0.mlp.down_proj.{name}"))

    def weights(llm):
        # As the many models do that list their parameters before they read any tensor.
        parameter = llm.apply_model(lambda own: own.get_parameter(f"model.layers.0.self_attn.qkv_proj.{name}"))[0]
        yield from stored.items()
        for tensor in right, change(right):
            parameter.weight_loader(parameter, tensor, "v")

    with serving(model) as llm, pytest.raises(bittile.Error, match=cause):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights(llm)})


def test_quarks_gpt_oss_refuses_the_reload_that_would_keep_its_old_experts(tmp_path):
    model = tiny.write(tmp_path, "gpt-oss", WRITERS["quark-gpt-oss-mxfp4"])
    with serving(model) as llm, pytest.raises(bittile.Error, match="only with VLLM_RELOAD_MODE=direct"):
        reload(llm, model)


def test_fused_parts_share_an_input_range_that_covers_theirs(tmp_path):
    model = tiny.write(tmp_path / "model", "moe", WRITERS["quark-int8"])
    model = changed(model, tmp_path / "k", "k_proj.input_zero_point", lambda own: own + 51)
    model = changed(model, tmp_path / "up", "1.up_proj.input_scale", lambda own: own / 2)
    with serving(model) as llm:
        assert_serves(llm, model)
        qkv = llm.apply_model(lambda model: model.model.layers[0].self_attn.qkv_proj)[0]
        # From 170 steps of 0.06 below zero to 136 above, in 255 steps of 0.072.
        x = torch.zeros(2, 128).half()
        x[:, 0] = torch.tensor([-10.2, 8.16])
        expected = model.twin.model.layers[0].self_attn.q_proj(x.float())
        assert torch.allclose(qkv(x)[0][:, :256].float(), expected, rtol=0.005)


@pytest.mark.parametrize("format", ["torchao-int4", "quip"])
def test_lora_goes_around_a_layers_transforms(tmp_path, format):
    model = tiny.write(tmp_path / "model", "unbiased", WRITERS[format])
    adapter = tiny.adapted(tmp_path / "adapter", model)
    with serving(model, enable_lora=True, max_lora_rank=8) as llm:
        assert_serves(llm, adapter, lora_request=LoRARequest("1", 1, adapter.folder))


def refuse_outputs(monkeypatch, count):
    """As on a GPU that has no kernel for such layers."""
    reasons = {count: "no such kernel"}
    monkeypatch.setattr("bittile._engines.config.why_unsupported", lambda _, k, n, **__: reasons.get(n))


def test_a_rotated_layer_that_stays_with_vllm_gets_the_matrix_that_another_stores(tmp_path, monkeypatch):
    module = "vllm.model_executor.layers.quantization.compressed_tensors.transform.module"
    monkeypatch.setattr(f"{module}.HadamardTransform.scaled_data_ptrs", set())
    monkeypatch.setattr(f"{module}.dispatch_unquantized_gemm", lambda: lambda _, x, weight, bias: x @ weight.T)
    format, plain, calls = WRITERS["quip"], "model.layers.0.self_attn.o_proj", []

    def make(n, k):
        calls.append(None)
        stored, weight = format.make(n, k)
        if len(calls) != 4:
            return stored, weight
        v, u = (torch.block_diag(*[stored[name].float() / 8] * (width // 64)) for name, width in sides(n, k))
        return {"weight": (u.T @ weight @ v).half()}, weight

    def sides(n, k):
        return ("v_input.weight", k), ("u_output.weight", n)

    model = tiny.write(tmp_path, "unbiased", format._replace(make=make), ignore=["lm_head", plain])
    with serving(model) as llm:
        assert {name for name, own in llm.apply_model(methods)[0].items() if "Bittile" not in own} == {plain}
        assert_serves(llm, model)


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (rotated({"input": "v"}, 64, ignore=()), "lm_head is rotated at run time"),
        (rotated({"input": "v"}, 64, type="random-matrix"), "own method scales every matrix"),
        (rotated({"input": "v"}, 64, type="hadamard", requires_grad=True), "would not use the learned matrix"),
    ],
)
def test_a_rotation_that_vllm_would_get_wrong_stops_the_start(tmp_path, monkeypatch, format, cause):
    if "lm_head" not in cause:
        refuse_outputs(monkeypatch, 512)
    monkeypatch.setattr(
        "vllm.model_executor.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16.choose_mp_linear_kernel",
        MagicMock(),
    )
    with pytest.raises(bittile.Error, match=cause), serving(tiny.write(tmp_path, "unbiased", format)):
        pass


@pytest.mark.parametrize(("kind", "cause"), [("dense", "no such kernel"), ("moe", "does not take torchao's experts")])
def test_one_layer_that_cannot_run_leaves_all_of_torchaos_to_vllm(tmp_path, monkeypatch, kind, cause):
    lines = []
    monkeypatch.setattr("bittile.vllm._takeover.logger.warning", lambda text, *values: lines.append(text % values))
    monkeypatch.setitem(sys.modules, "torchao.core.config", None)
    refuse_outputs(monkeypatch, 128)
    with (
        pytest.raises(ImportError, match="install torchao"),
        serving(tiny.write(tmp_path, kind, WRITERS["torchao-fp8"])),
    ):
        pass
    assert len(lines) == 1 and "leaves every layer" in lines[0] and cause in lines[0]


def test_a_stored_layer_that_is_several_parts_gives_each_its_factors(tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    model = tiny.write(tmp_path, "unbiased", WRITERS["torchao-int4"])
    stored, prefix = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn"
    with serving(model) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        config = llm.llm_engine.vllm_config.quant_config
        config.packed_modules_mapping = {"both": ["q_proj", "k_proj"]}
        options = {"params_dtype": torch.float16, "quant_config": config, "prefix": f"{prefix}.both"}
        layer = MergedColumnParallelLinear(128, [192, 64, 128], False, **options)
        for part, shard in ("q_proj", (0, 1)), ("k_proj", 2):
            for name, parameter in layer.named_parameters():
                parameter.weight_loader(parameter, stored[f"{prefix}.{part}.{name}"], shard)
        layer.quant_method.process_weights_after_loading(layer)
        x, twin = torch.randn(3, 128).half(), model.twin.model.layers[0].self_attn
        expected = torch.cat([twin.q_proj(x.float()), twin.k_proj(x.float())], 1)
        assert (layer(x)[0] - expected).norm() < 2 * torch.finfo(x.dtype).eps * expected.norm()


def test_a_torchao_layer_that_vllm_knows_by_another_name_is_not_taken_for_a_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr("bittile._engines.config._parts", lambda prefix, _: [prefix])
    with pytest.raises(bittile.Error, match="gate_up_proj is quantized, but under another name"):
        with serving(tiny.write(tmp_path, "unbiased", WRITERS["torchao-fp8"])):
            pass


@pytest.mark.parametrize("format", ["torchao-fp8", "torchao-int4"])
def test_a_model_may_put_its_own_prefix_before_torchaos_names(tmp_path, monkeypatch, format):
    """As GPT-2, BLOOM and the EAGLE drafts do."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    def load_weights(model, weights, load=LlamaForCausalLM.load_weights):
        return load(model, (("model." * (name != "lm_head.weight") + name, own) for name, own in weights))

    monkeypatch.setattr(LlamaForCausalLM, "load_weights", load_weights)
    model, file = tiny.write(tmp_path, "dense", WRITERS[format]), tmp_path / "model.safetensors"
    with safe_open(file, "pt") as stored:
        notes = {name.removeprefix("model."): own.replace('"model.', '"') for name, own in stored.metadata().items()}
    save_file({name.removeprefix("model."): own.clone() for name, own in load_file(file).items()}, file, notes)
    with serving(model) as llm:
        assert set(llm.apply_model(methods)[0].values()) == {"BittileLinearMethod"}
        assert_serves(llm, model)
