"""SGLang's model runner with `--quantization bittile`, against transformers on the dequantized weights."""

# ruff: noqa: I001
from in_sglang import assert_serves, run  # First, since transformers has to find its torchvision.

import itertools
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from writers import WRITERS, rotated

import bittile


def update(runner, tensors):
    runner.weight_updater.begin_weight_update()
    try:
        runner.weight_updater.update_weights_from_tensor(list(tensors.items()))
    finally:
        assert runner.weight_updater.end_weight_update(run_post_load=False) is None


def addresses(runner):
    return {name: own.data_ptr() for name, own in runner.model.named_parameters() if own.numel()}


@pytest.mark.parametrize(
    ("kind", "format", "ranks", "flags"),
    [
        ("dense", "gptq", 1, ""),
        ("scaled", "awq", 1, ""),
        ("moe", "int8", 1, ""),
        ("moe", "fp8-static", 1, "--load-format dummy"),
        ("moe", "modelopt-nvfp4", 1, ""),
        ("moe", "int4", 2, ""),
        ("moe", "fp8-block", 2, "--ep 2"),
        ("moe", "auto-round", 1, ""),
        ("moe", "quark-fp8", 1, ""),
        ("moe", "mxfp8-inv", 1, ""),
        ("moe", "gptq-act-order", 1, ""),
        ("dense", "gptq-act-order", 2, ""),
        ("unbiased", "quip", 1, ""),
    ],
)
def test_it_serves_and_updates_from_disk(tmp_path, kind, format, ranks, flags):
    first, second = (tiny.write(tmp_path / str(seed), kind, WRITERS.get(format, format), seed) for seed in (0, 1))

    def test(runner):
        layers = [own for name, own in runner.model.named_modules() if name.endswith(("_proj", ".experts"))]
        assert layers and all(type(own.quant_method).__name__.startswith("Bittile") for own in layers)
        before = addresses(runner)
        if "dummy" not in flags:
            assert_serves(runner, first)
        succeeded, message = runner.weight_updater.update_weights_from_disk(second.folder, "auto")
        assert succeeded, message
        assert_serves(runner, second)
        assert addresses(runner) == before

    run(test, first, flags, ranks)


def test_its_checker_sees_the_packed_weights_and_an_update_brings_whole_layers(tmp_path):
    model = tiny.write(tmp_path, "moe", "awq")
    stored = load_file(tmp_path / "model.safetensors")

    def only(keep):
        return {name: own for name, own in stored.items() if keep(name)}

    def test(runner):
        checker = runner._weight_checker
        checker.handle("snapshot", role="target")
        checker.handle("reset_tensors", role="target")
        update(runner, only(lambda name: "experts" not in name))
        with pytest.raises(Exception, match="experts.packed_down_codes") as failure:
            checker.handle("compare", role="target")
        assert "self_attn" not in str(failure.value)
        update(runner, only(lambda name: "experts" in name))
        checker.handle("compare", role="target")
        assert_serves(runner, model)

        with pytest.raises(bittile.Error, match="only after `begin_weight_update`"):
            runner.weight_updater.update_weights_from_tensor(list(stored.items()))
        assert_serves(runner, model)
        for left_out, cause in ("k_proj.qweight", "lacks all or some of qweight"), ("experts.2.", "not finite"):
            with pytest.raises(bittile.Error, match=cause):
                update(runner, only(lambda name, left_out=left_out: left_out not in name))
        with pytest.raises(bittile.Error, match="not finite"):
            update(runner, {})
        update(runner, stored)
        assert_serves(runner, model)

    run(test, model)


def test_experts_that_move_between_ranks_are_declined(tmp_path):
    def test(runner):
        from bittile._engines.formats import Declined
        from bittile.sglang import _methods

        layer = runner.model.model.layers[0].mlp.experts
        _methods.get_exec = lambda: SimpleNamespace(moe=SimpleNamespace(enable_eplb=True))
        with pytest.raises(Declined, match="between ranks"):
            _methods.BittileMoEMethod(layer.quant_config, layer, layer.layer_name)

    run(test, tiny.write(tmp_path, "moe", "awq"))


def test_an_update_passes_through_a_models_own_loader(tmp_path):
    first, second = (tiny.write(tmp_path / str(seed), "dense", "gptq", seed) for seed in (0, 1))

    def test(runner):
        from sglang.srt.model_loader.loader import DefaultModelLoader
        from sglang.srt.layers.linear import RowParallelLinear

        old = runner.model.model.layers[0].mlp.down_proj
        layer = RowParallelLinear(256, 128, False, params_dtype=old.params_dtype, quant_config=old.quant_config)
        for source in layer.qweight, layer.scales:
            source._weight_loader = lambda param, loaded_weight: param.data.copy_(loaded_weight)
        x = torch.randn(3, 256).half()
        for model in first, second:
            stored = load_file(f"{model.folder}/model.safetensors")
            DefaultModelLoader.restore_weights_before_loading(layer, torch.device("cpu"))
            for name in "qweight", "scales":
                source = layer.get_parameter(name)
                source.weight_loader(source, stored[f"model.layers.0.mlp.down_proj.{name}"])
            layer.quant_method.process_weights_after_loading(layer)
            assert torch.allclose(layer(x)[0].float(), model.twin.model.layers[0].mlp.down_proj(x.float()), atol=0.01)

    run(test, first)


@pytest.mark.parametrize(("method", "prefix"), [("bittile", ""), ("awq", "Quant")])
def test_mixtral_keeps_its_routed_experts(method, prefix):
    from sglang.srt.model_loader.utils import get_model_architecture

    stored = SimpleNamespace(architectures=["MixtralForCausalLM"], quantization_config={"quant_method": "awq"})
    config = SimpleNamespace(hf_config=stored, quantization=method, model_impl="auto")
    assert get_model_architecture(config)[1] == f"{prefix}MixtralForCausalLM"
    assert config.quantization == method


def test_the_checkpoint_engine_updates_whole_layers(tmp_path):
    first, second = (tiny.write(tmp_path / str(seed), "moe", "awq", seed) for seed in (0, 1))
    stored = load_file(f"{second.folder}/model.safetensors")

    def test(runner):
        # Stands in for the transport, which needs a GPU.
        def worker(runner):
            return SimpleNamespace(update_weights_from_ipc=lambda sent: runner.model.load_weights(sent.items()))

        module = SimpleNamespace(SGLangCheckpointEngineWorkerExtensionImpl=worker)
        sys.modules["sglang.srt.checkpoint_engine.checkpoint_engine_worker"] = module
        part = {name: own for name, own in stored.items() if "k_proj.qweight" not in name}
        succeeded, message = runner.weight_updater.update_weights_from_ipc(SimpleNamespace(zmq_handles=part))
        assert not succeeded and "lacks all or some of qweight" in message
        assert runner.weight_updater.update_weights_from_ipc(SimpleNamespace(zmq_handles=stored))[0]
        assert_serves(runner, second)

    run(test, first)


def test_gpt_osss_experts_are_padded_and_updated(tmp_path):
    """Its attention needs a GPU or AMX. Its 96 inner columns are three groups, so one rank's share is padded."""
    first, second = (tiny.write(tmp_path / str(seed), "gpt-oss", "mxfp4", seed) for seed in (0, 1))
    x = 4 * torch.randn(3, 128).bfloat16()

    def test(runner):
        block = runner.model.model.layers[0].mlp
        assert block.experts.quant_method.weights.shape == (4, 128, 64)
        assert block.experts.intermediate_size_per_partition == 48
        for model in first, second:
            if model is second:
                succeeded, message = runner.weight_updater.update_weights_from_disk(second.folder, "auto")
                assert succeeded, message
            twin = model.twin.model.layers[0].mlp
            share = block.experts(x, block.topk(x, twin.router(x.float())[0])).float()
            torch.distributed.all_reduce(share)
            expected = twin(x.float()[None])[0][0]
            assert (share - expected).norm() < 2 * torch.finfo(x.dtype).eps * expected.norm()

    run(test, first, "--attention-backend intel_amx --disable-hybrid-swa-memory", ranks=2)


def test_gpt_oss_gets_no_runner_of_sglangs_unless_the_user_names_one():
    from sglang.srt.arg_groups.overrides import collect_model_override_declarations
    from sglang.srt.server_args import ServerArgs

    def runner(**options):
        on_hopper = MagicMock(is_sm90=True, is_sm100=False, is_sm120=False, is_xpu=False)
        model = SimpleNamespace(quantization_config={"quant_method": "mxfp4"})
        with patch("sglang.srt.arg_groups.model_overrides.gpt_oss.get_platform", lambda: on_hopper):
            found = collect_model_override_declarations(
                "GptOssForCausalLM", ServerArgs(model_path="dummy", **options), model
            )
        return [own["moe_runner_backend"] for _, own in found if "moe_runner_backend" in own][-1:]

    assert (runner(), runner(quantization="bittile")) == (["marlin"], ["auto"])
    assert runner(quantization="bittile", moe_runner_backend="triton") == []


@pytest.mark.parametrize(
    ("format", "name", "change", "cause"),
    [
        ("gptq-act-order", "self_attn.k_proj.g_idx", lambda own: own.flip(0), "their g_idx cannot differ"),
        ("gptq-act-order", "mlp.down_proj.scales", torch.zeros_like, "its codes, but no scales"),
        ("quip", "mlp.down_proj.weight_scale", torch.clone, "a bias before the rotation"),
    ],
)
def test_what_would_give_a_wrong_answer_is_an_error(tmp_path, format, name, change, cause):
    model = tiny.write(tmp_path, "dense", WRITERS[format])
    stored = {key: own.clone() for key, own in load_file(tmp_path / "model.safetensors").items()}
    name = f"model.layers.0.{name}"
    save_file(stored | {name: change(stored[name])}, tmp_path / "model.safetensors")
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=cause):
        run(lambda runner: assert_serves(runner, model), model)


def test_a_rotated_weight_that_is_not_quantized_is_an_error(tmp_path):
    model = tiny.write(tmp_path, "unbiased", rotated({"input": "v"}, 64, ignore=()))
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="lm_head is not quantized and is rotated"):
        run(lambda runner: None, model)


def test_only_a_layer_without_a_rotation_may_stay_with_sglang(tmp_path):
    spared = "model.layers.0.self_attn.o_proj"
    format, calls = rotated({"input": "v"}, 64, ignore=("lm_head", spared)), itertools.count(1)
    format = format._replace(make=lambda n, k, make=format.make: (tiny.packed_int4 if next(calls) == 4 else make)(n, k))
    model = tiny.write(tmp_path, "unbiased", format)

    def test(runner):
        assert_serves(runner, model)
        layer = runner.model.model.layers[0].self_attn.o_proj
        config = layer.quant_config
        config._own_method = lambda *_: "its own"
        with patch("bittile._engines.config.why_unsupported", return_value="no such kernel"):
            assert config.get_quant_method(layer, spared) == "its own"
            with pytest.raises(bittile.Error, match="applies no rotations: no such kernel"):
                config.get_quant_method(layer, "model.layers.0.mlp.down_proj")

    run(test, model)
