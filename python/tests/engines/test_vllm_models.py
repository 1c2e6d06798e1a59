"""Models with loaders of their own, whose attention needs a GPU. They are built and loaded by vLLM's code, and each
layer is then run by itself against the dequantized weights."""

# ruff: noqa: I001
import without_torchvision  # noqa: F401

import contextlib
import functools
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import tiny
import torch
import transformers
import writers
from in_vllm import one_rank
from vllm import ModelRegistry
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.dequant_linear import bf16_linear
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.llama4 import Llama4ForCausalLM
from vllm.model_executor.models.mimo_v2 import MiMoV2ForCausalLM
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4ForCausalLM
from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config
from vllm.models.minimax_m3 import MiniMaxM3SparseForCausalLM
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN, INNER, EXPERTS = 256, 128, 4
SIZES = {"vocab_size": 64, "hidden_size": HIDDEN, "num_hidden_layers": 1, "num_experts_per_tok": 2}
SIZES |= {"max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
# Of one product, or of an expert's two, by the type of the inputs. The reference does not round those.
TOLERANCES = {"e4m3": 0.1, "e2m1": 0.35}


@pytest.fixture(autouse=True)
def deepseeks_config_of_gpus(monkeypatch):
    monkeypatch.setattr("vllm.models.deepseek_v4.DeepseekV4FP8Config", DeepseekV4FP8Config)


@contextlib.contextmanager
def loaded(folder, kind, architecture, options, layers):
    """Gives the model, and the weights of `layers`, which are a maker and a shape by each stored name."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | options).to_diff_dict()
    config |= {"architectures": [architecture.__name__], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    # Else vLLM would import it in a new process.
    ModelRegistry.register_model(architecture.__name__, architecture)
    small = {"max_model_len": 16, "max_num_batched_tokens": 16, "max_num_seqs": 2, "enforce_eager": True}
    on_cpu = {"skip_tokenizer_init": True, "compilation_config": {"custom_ops": ["none"]}}
    arguments = EngineArgs(str(folder), quantization="bittile", **small, **on_cpu)
    made = {name: make(*shape) for name, (make, *shape) in layers.items()}
    with one_rank(arguments.create_engine_config()) as config, torch.no_grad():
        with set_default_torch_dtype(torch.bfloat16):
            model = initialize_model(config)
        model.load_weights((f"{name}.{key}", own) for name, (stored, _) in made.items() for key, own in stored.items())
        yield model, {name: weight for name, (_, weight) in made.items()}


def assert_close(layer, actual, expected):
    tolerance = TOLERANCES[layer.quant_method.weights.format.scheme.split("a=")[1][:4]]
    assert (actual - expected).norm() < tolerance * expected.norm()


def assert_multiplies(layer, *parts):
    layer.quant_method.process_weights_after_loading(layer)
    x = torch.randn(3, parts[0].size(1)).bfloat16()
    assert_close(layer, layer.quant_method.apply(layer, x), x.float() @ torch.cat(parts).T)
    return layer.quant_method.weights.module.read_back().dequantize()


def assert_holds(layer, *parts):
    assert torch.equal(assert_multiplies(layer, *parts), torch.cat(parts))


def assert_mixes(layer, weights, prefix, activation):
    layer.quant_method.process_weights_after_loading(layer)
    x, factors, ids = torch.randn(2, HIDDEN).bfloat16(), torch.rand(2, 2), torch.tensor([[0, 1], [3, 2]]).int()
    expected = torch.zeros(2, HIDDEN)
    for token, slot in (ids >= 0).nonzero():
        gate, up, down = own = [weights[f"{prefix}.{ids[token, slot]}.w{index}"] for index in (1, 3, 2)]
        expected[token] += factors[token, slot] * (down @ activation(gate @ x[token].float(), up @ x[token].float()))
        for packed, weight in zip(layer.quant_method.weights.module.read_back(int(ids[token, slot])), own, strict=True):
            assert torch.allclose(packed.dequantize(), weight, rtol=1e-6, atol=0)
    assert_close(layer, layer.forward_modular(x, factors, ids), expected)


def experts(prefix, make):
    shapes = {"w1": (INNER, HIDDEN), "w3": (INNER, HIDDEN), "w2": (HIDDEN, INNER)}
    return {f"{prefix}.{index}.{name}": (make, *shape) for index in range(EXPERTS) for name, shape in shapes.items()}


def deepseeks(make):
    """Its scales are typed, and its fp4 codes are in int8."""

    def spelled(n, k):
        stored, weight = make(n, k)
        codes = stored["weight"].view(torch.int8) if stored["weight"].dtype == torch.uint8 else stored["weight"]
        return {"weight": codes, "scale": stored["weight_scale"].view(writers.E8M0)}, weight

    return spelled


@pytest.mark.parametrize("kind", ["fp4", "fp8", "nvfp4"])
def test_deepseek_v4(tmp_path, monkeypatch, kind):
    # For `wo_a`, which stays with vLLM, whose kernels for it need other hardware.
    monkeypatch.setattr("vllm.model_executor.layers.quantization.fp8.init_fp8_linear_kernel", MagicMock())
    monkeypatch.setattr("vllm.models.deepseek_v4.nvidia.flashmla.compute_fp8_einsum_recipe", lambda: (None, None))
    for name in "Event", "Stream":
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    blocks = deepseeks(functools.partial(writers.mxfp8, rows=128, columns=128))
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    quantization |= {"weight_block_size": [128, 128]} | ({"moe_quant_algo": "NVFP4"} if kind == "nvfp4" else {})
    options = {"quantization_config": quantization, "expert_dtype": kind.removeprefix("nv"), "swiglu_limit": 1.0}
    options |= {"moe_intermediate_size": INNER, "n_routed_experts": EXPERTS, "mlp_layer_types": ["moe"]}
    options |= {"num_attention_heads": 2, "o_groups": 2, "q_lora_rank": 128, "o_lora_rank": 128}
    options |= {"layer_types": ["sliding_attention"]}
    shapes = {"attn.wq_a": (128, HIDDEN), "attn.wkv": (512, HIDDEN), "attn.wo_b": (HIDDEN, 256)}
    shapes |= {f"ffn.shared_experts.w{index}": (INNER, HIDDEN) for index in (1, 3)}
    shapes |= {"ffn.shared_experts.w2": (HIDDEN, INNER)}
    make = {"fp4": deepseeks(writers.mxfp4), "fp8": blocks, "nvfp4": tiny.modelopt_nvfp4}[kind]
    layers = {f"layers.0.{name}": (blocks, *shape) for name, shape in shapes.items()}
    layers |= experts("layers.0.ffn.experts", make)

    def activation(gate, up):
        return torch.nn.functional.silu(gate.clamp(max=1)) * up.clamp(-1, 1)

    with loaded(tmp_path, "deepseek_v4", DeepseekV4ForCausalLM, options, layers) as (model, weights):
        attention, block = model.model.layers[0].attn, model.model.layers[0].ffn
        q, kv, out, gate, up, down = (weights[f"layers.0.{name}"] for name in shapes)
        assert_holds(attention.fused_wqa_wkv, q, kv)
        assert_holds(attention.wo_b, out)
        assert_holds(block.shared_experts.gate_up_proj, gate, up)
        assert_holds(block.shared_experts.down_proj, down)
        assert_mixes(block.experts.routed_experts, weights, "layers.0.ffn.experts", activation)
        assert type(attention.wo_a.quant_method).__name__ == "Fp8LinearMethod"


def test_deepseek_v41s_blocks_have_a_scale_for_each_row():
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    quantization |= {"weight_block_size": [32, 32]}
    with one_rank():
        config = get_quantization_config("bittile").from_config(quantization | {"quant_method": "deepseek_v4_fp8"})
        config._resolved_expert_dtype = "fp4"
        layer = ColumnParallelLinear(128, 64, False, params_dtype=torch.bfloat16, quant_config=config, prefix="a.wq_b")
        stored, weight = deepseeks(functools.partial(writers.mxfp8, rows=32))(64, 128)
        for parameter, tensor in zip((layer.weight, layer.weight_scale), stored.values(), strict=True):
            parameter.weight_loader(parameter, tensor)
            # As its attention does, after each load.
            parameter.data.view(torch.uint8).copy_(parameter.data.view(torch.uint8).roll(5, 0))
        layer.quant_method._config.scheduler_config.max_num_batched_tokens = 16
        assert_holds(layer, weight.roll(5, 0))


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4"])
def test_minimax_m3(tmp_path, monkeypatch, kind):
    # Its own kernels, which it asks whether they suit a layer.
    kernels = MagicMock(**{"dense_gemm1_mxfp8.can_fuse_gemm1.return_value": False})
    monkeypatch.setitem(sys.modules, "vllm.models.minimax_m3.nvidia.ops", kernels)
    quantization = writers.MXFP8 | (writers.PACKED_EXPERTS if kind == "nvfp4" else {})
    options = {"quantization_config": quantization, "intermediate_size": INNER, "shared_intermediate_size": INNER}
    options |= {"num_local_experts": EXPERTS, "num_attention_heads": 2, "num_key_value_heads": 1}
    options |= {"mlp_layer_types": ["sparse"], "layer_types": ["full_attention"]}
    mxfp8, prefix = writers.renamed(writers.mxfp8, weight_scale="weight_scale_inv"), "model.layers.0"
    shapes = {"q_proj": (256, HIDDEN), "k_proj": (128, HIDDEN), "v_proj": (128, HIDDEN)}
    layers = {f"{prefix}.self_attn.{name}": (mxfp8, *shape) for name, shape in shapes.items()}
    layers |= experts(f"{prefix}.block_sparse_moe.experts", writers.packed_nvfp4 if kind == "nvfp4" else mxfp8)

    def activation(gate, up):
        return gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)

    with loaded(tmp_path, "minimax_m3_vl_text", MiniMaxM3SparseForCausalLM, options, layers) as (model, weights):
        layer = model.model.layers[0]
        assert_holds(layer.self_attn.qkv_proj, *(weights[f"{prefix}.self_attn.{name}"] for name in shapes))
        block = layer.block_sparse_moe.experts.routed_experts
        assert_mixes(block, weights, f"{prefix}.block_sparse_moe.experts", activation)


def test_mimos_blocks_run_on_from_q_into_k_and_v(tmp_path):
    options = {"quantization_config": tiny.FORMATS["fp8-block"].config, "attention_projection_layout": "fused_qkv"}
    options |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 192, "v_head_dim": 192}
    options |= {"intermediate_size": INNER, "layer_types": ["full_attention"], "mlp_layer_types": ["dense"]}
    options |= {"hybrid_layer_pattern": [0], "moe_layer_freq": [0], "layernorm_epsilon": 1e-5}
    layers = {"model.layers.0.self_attn.qkv_proj": (tiny.fp8_blocks, 768, HIDDEN)}
    with loaded(tmp_path, "mimo_v2_flash", MiMoV2ForCausalLM, options, layers) as (model, weights):
        assert_holds(model.model.layers[0].self_attn.qkv_proj, *weights.values())


def test_llama_4s_stacks_of_scales_hold_gate_and_up(tmp_path):
    options = {"quantization_config": tiny.FORMATS["modelopt-nvfp4"].config | {"quant_algo": "W4A16_NVFP4"}}
    options |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": EXPERTS}
    options |= {"intermediate_size": INNER, "num_experts_per_tok": 1}
    with loaded(tmp_path, "llama4_text", Llama4ForCausalLM, options, {}) as (model, _):
        layer, weights = model.model.layers[0].feed_forward.experts.routed_experts, []
        for name, own, n, k in ("gate_up_proj", "w13", 2 * INNER, HIDDEN), ("down_proj", "w2", HIDDEN, INNER):
            codes, scales, whole, weight = tiny.fp4(EXPERTS * n, k)
            # They lie K first. The names and the filling are those of the model of images around this one.
            stacks = {name: codes, f"{own}_weight_scale": scales}
            prefix = "model.layers.0.feed_forward.experts"
            for key, stack in stacks.items():
                model.load_weights([(f"{prefix}.{key}", stack.view(EXPERTS, n, -1).mT)])
            layer.get_parameter(f"{own}_weight_scale_2").data.fill_(whole)
            weights.append(weight[-n:])
        layer.quant_method.process_weights_after_loading(layer)
        gate, up, down = (own.dequantize() for own in layer.quant_method.weights.module.read_back(EXPERTS - 1))
        for packed, weight in zip((torch.cat([gate, up]), down), weights, strict=True):
            assert torch.allclose(packed, weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize("is_quantized", [True, False])
def test_an_indexers_keys_which_vllm_runs_in_bf16_load_in_either_type(is_quantized):
    with one_rank():
        config = get_quantization_config("bittile").from_config(tiny.FORMATS["fp8-block"].config)
        build = functools.partial(ReplicatedLinear, 256, 128, False, params_dtype=torch.bfloat16, prefix="indexer.wk")
        layer, (stored, weight) = bf16_linear(build, config), tiny.fp8_blocks(128, 256)
        for name, tensor in (stored if is_quantized else {"weight": weight.bfloat16()}).items():
            parameter = layer.get_parameter(name)
            parameter.weight_loader(parameter, tensor)
        layer.quant_method.bf16_method = MagicMock()
        layer.quant_method.process_weights_after_loading(layer)
        assert torch.equal(layer.weight, weight.bfloat16())


@pytest.mark.parametrize(
    ("architecture", "stored", "method"),
    [
        ("Inkling2ForConditionalGeneration", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "inkling2"),
        # As vLLM has renamed it by then.
        ("KimiK3ForConditionalGeneration", {"quant_method": "mxfp4", "format": "mxfp4-pack-quantized"}, "mxfp4"),
        ("LlamaForCausalLM", {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO"}, "modelopt_int8"),
    ],
)
def test_a_format_that_is_not_taken_keeps_vllms_own_name(monkeypatch, architecture, stored, method):
    lines = []
    monkeypatch.setattr("bittile.vllm._takeover.logger.warning", lambda text, *values: lines.append(text % values))
    load_general_plugins()
    for flag in None, "bittile":
        config = SimpleNamespace(architectures=[architecture], quantization_config=dict(stored))
        model = SimpleNamespace(quantization=flag, quantization_config=None, hf_config=config, model_arch_config=config)
        ModelConfig._verify_quantization(model)
        assert (model.quantization, config.quantization_config) == (method, stored)
    assert lines == [
        f"bittile leaves every layer to the engine's own method: the plugin does not take {method} checkpoints"
    ]
