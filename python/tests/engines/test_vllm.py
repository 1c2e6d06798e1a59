"""One rank of the real vLLM, against transformers on the dequantized weights."""

import json
import pickle
import re
from types import SimpleNamespace

import pytest
import tiny
import torch
from in_vllm import PROMPT, assert_serves, assert_serves_and_reloads, generate, methods, reload, serving
from safetensors.torch import load_file
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

ON_GPU = SimpleNamespace(is_cpu=lambda: False)


def experts_of(llm):
    return llm.apply_model(lambda model: model.model.layers[-1].mlp.experts.routed_experts)[0]


@pytest.mark.parametrize(("index", "format"), list(enumerate(tiny.FORMATS)))
def test_experts_serve_and_reload(tmp_path, monkeypatch, index, format):
    # On a CPU, vLLM would take AutoRound's experts for unquantized ones.
    monkeypatch.setattr("vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_moe.current_platform", ON_GPU)
    monkeypatch.setenv("VLLM_RELOAD_MODE", ("direct", "layerwise")[index % 2])
    assert_serves_and_reloads(tmp_path, "gpt-oss" if format == "mxfp4" else "moe", format)


@pytest.mark.parametrize(("index", "format"), list(enumerate([*tiny.FORMATS][:5] + ["auto-round"])))
def test_a_dense_model_serves_and_reloads(tmp_path, monkeypatch, index, format):
    monkeypatch.setenv("VLLM_RELOAD_MODE", ("layerwise", "direct")[index % 2])
    assert_serves_and_reloads(tmp_path, "dense", format)


def test_a_model_of_transformers_with_a_shared_expert_serves_and_reloads(tmp_path):
    assert_serves_and_reloads(tmp_path, "shared-expert", "gptq")


@pytest.mark.parametrize("format", ["fp8-static", "modelopt-nvfp4"])
def test_a_dummy_start_takes_real_weights_over_lost_ones(tmp_path, monkeypatch, format):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    model = tiny.write(tmp_path, "moe", format)
    with serving(model, load_format="dummy") as llm:
        assert generate(llm)[1].isfinite().all()
        # As after the deepest sleep.
        llm.apply_model(lambda model: [own.random_() for own in model.parameters() if own.dtype == torch.uint8])
        llm.llm_engine.vllm_config.load_config.load_format = "auto"
        reload(llm, model)
        assert_serves(llm, model)


def test_one_copy_of_the_weights_is_kept_and_rebalancing_moves_whole_experts(tmp_path):
    model = tiny.write(tmp_path, "moe", "fp8-static")
    with serving(model) as llm:
        layer = experts_of(llm)
        held = {own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in layer.parameters()}
        assert 1 < sum(held.values()) / (4 * 3 * 128 * 256) < 1.05

        x, factors, ids = torch.randn(3, 128).half(), torch.rand(3, 2), torch.tensor([[0, 1], [2, 3], [3, 0]]).int()
        before = layer.forward_modular(x, factors, ids)
        for rows in layer.get_expert_weights():
            rows.data.copy_(rows.roll(1, 0))
        assert torch.equal(layer.forward_modular(x, factors, (ids + 1) % 4), before)


def test_packed_weights_are_updated_by_name(tmp_path):
    first, second = (tiny.write(tmp_path / str(seed), "moe", "gptq", seed) for seed in (0, 1))
    with serving(first) as llm:
        packed = llm.apply_model(lambda model: [(name, own.clone()) for name, own in model.named_parameters()])[0]
        reload(llm, second)
        with torch.no_grad():
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": packed, "is_checkpoint_format": False})
        assert_serves(llm, first)


@pytest.mark.parametrize(("model", "format"), [("moe", "gptq"), ("gpt-oss", "mxfp4")])
def test_batched_experts_agree_with_the_routed_ones(tmp_path, model, format):
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    from bittile.vllm._experts import BittileBatchedExperts

    with serving(tiny.write(tmp_path, model, format)) as llm:
        layer = experts_of(llm)
        method, x = layer.quant_method, 4 * torch.randn(3, 128, dtype=layer.params_dtype)
        routing = torch.rand(3, 2), torch.tensor([[0, 1], [3, 1], [1, 0]]).int()
        routed = layer.forward_modular(x, *routing).float()
        experts = BittileBatchedExperts(method.weights, method.moe, method.moe_quant_config, 8, 1)
        method.moe_kernel = FusedMoEKernel(BatchedPrepareAndFinalize(8, 4, 1, 0), experts)
        assert (layer.forward_modular(x, *routing) - routed).norm() < 2 * torch.finfo(x.dtype).eps * routed.norm()


def test_lora_on_linear_layers_and_experts_survives_a_reload(tmp_path):
    first, second = (tiny.write(tmp_path / str(seed), "moe", "gptq", seed) for seed in (0, 1))
    with serving(first, enable_lora=True, max_lora_rank=8) as llm:
        for number, model in enumerate((first, second), 1):
            adapter = tiny.adapted(tmp_path / f"adapter{number}", model)
            assert_serves(llm, adapter, lora_request=LoRARequest(str(number), number, adapter.folder))
            assert_serves(llm, model)
            # With LoRA, vLLM expects the names that PEFT gives to the experts' own weights.
            stored = load_file(f"{second.folder}/model.safetensors").items()
            renamed = [(re.sub(r"experts\.\d\.\w+", r"\g<0>.base_layer", name), own) for name, own in stored]
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": renamed})


def test_a_compiled_model_is_traced_once_and_follows_a_reload(tmp_path):
    from torch._dynamo.utils import counters

    first, second = (tiny.write(tmp_path / str(seed), "moe", "gptq", seed) for seed in (0, 1))
    compiled = {"mode": "DYNAMO_TRACE_ONCE", "backend": "aot_eager", "custom_ops": ["none"]}
    graphs = counters["aot_autograd"]["ok"]
    with serving(first, enforce_eager=False, compilation_config=compiled) as llm:
        assert_serves(llm, first)
        reload(llm, second)
        assert_serves(llm, second)
        assert counters["aot_autograd"]["ok"] == graphs + 1
        assert "bittile" in llm.llm_engine.vllm_config.additional_config


def test_batch_invariance_reaches_every_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # The stand-in attends to one request at a time, and vLLM's replacements for torch's operators need a GPU.
    monkeypatch.setattr(
        "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend.supports_batch_invariance", lambda: True
    )
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.enable_batch_invariant_mode", lambda: None)
    with serving(tiny.write(tmp_path, "moe", "gptq")) as llm:
        held = llm.apply_model(lambda model: [getattr(own, "quant_method", None) for own in model.modules()])[0]
        modules = [own.weights.module for own in held if hasattr(own, "weights")]
        assert len(modules) == 3 and all(own._batch_invariant for own in modules)
        assert torch.equal(generate(llm)[1], generate(llm, [PROMPT, list(range(11))])[1])


def test_a_layer_that_cannot_run_goes_to_vllms_own_method(tmp_path, monkeypatch):
    from bittile._engines import config

    lines = []
    monkeypatch.setattr("bittile.vllm._takeover.logger.warning", lambda text, *values: lines.append(text % values))
    # As on a GPU that has no kernel for these shapes.
    monkeypatch.setattr(config, "why_unsupported", lambda _, k, n, **__: "no such kernel" if n == 768 else None)
    model = tiny.write(tmp_path, "moe", "fp8-static")
    with serving(model) as llm:
        left = {name for name, own in llm.apply_model(methods)[0].items() if not own.startswith("Bittile")}
        assert left == {"model.layers.0.self_attn.qkv_proj"}
        assert_serves(llm, model)
    assert lines == ["bittile leaves model.layers.*.self_attn.qkv_proj to the engine's own method: no such kernel"]


@pytest.mark.parametrize("format", ["fp8-static", "gptq"])
def test_latent_attention_reads_no_weights_through_a_quantized_input(tmp_path, format):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    with serving(tiny.write(tmp_path, "dense", format)) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        config = llm.llm_engine.vllm_config.quant_config
        # GPTQ's config lists the layers that the checkpoint has.
        vars(config)["modules_in_block_to_quantize"] = ["kv_b_proj"]
        layer = ColumnParallelLinear(128, 256, params_dtype=torch.float16, quant_config=config, prefix="a.kv_b_proj")
        assert type(layer.quant_method).__name__.startswith("Bittile") == (format == "gptq")


def test_the_config_stays_vllms_own_in_other_processes_and_without_the_flag(tmp_path):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    def config(**options):
        return EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config().quant_config

    tiny.write(tmp_path, "dense", "fp8-block")
    copied = pickle.loads(pickle.dumps(config(quantization="bittile")))
    assert isinstance(copied, Fp8Config) and (copied.get_name(), copied.weight_block_size) == ("fp8", [128, 128])
    assert copied.declarations.of_linear("layers.0.qkv_proj", {}, torch.float16).block == [128, 128]
    assert type(config()) is Fp8Config

    file = tmp_path / "config.json"
    plain = {key: own for key, own in json.loads(file.read_text()).items() if key != "quantization_config"}
    for extra, cause in (
        ({}, "no quantization_config"),
        ({"quantization_config": {"quant_method": "bittile"}}, "packed"),
    ):
        file.write_text(json.dumps(plain | extra))
        with pytest.raises(ValueError, match=cause):
            config(quantization="bittile")


def test_mixed_precision_may_list_its_layers_in_modelopts_own_file(tmp_path):
    model = tiny.write(tmp_path, "dense", "modelopt-nvfp4", quant_algo="MIXED_PRECISION")
    names = [name.rpartition(".")[0] for name in load_file(tmp_path / "model.safetensors") if "weight_scale_2" in name]
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in names}
    listed = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None, "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": listed})
    )
    with serving(model) as llm:
        assert set(llm.apply_model(methods)[0].values()) == {"BittileLinearMethod"}
        assert_serves(llm, model)
