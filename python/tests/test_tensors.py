"""What an engine does: plan from a config, hand over its own tensors, and run experts piece by piece."""

import contextlib
import dataclasses
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file
from support import CHECKPOINTS, error, random_expert, random_layer, tokens
from torch.nn.functional import silu

import bittile
from bittile import Checkpoint, CheckpointTensors, FusedLayer, FusedLinear, GroupedLinear, Layer, Linear, Moe, MoeBlock

CT = "compressed-tensors"
FIELDS = {
    "codes": "qweight weight_packed weight",
    "scales": "scales weight_scale weight_scale_inv",
    "zeros": "qzeros weight_zero_point",
    "global_scale": "weight_scale_2",
    "bias": "bias",
    "group_index": "g_idx weight_g_idx",
    "input_scale": "input_scale",
    "input_zero_point": "input_zero_point",
}


def config_of(case):
    return json.loads((CHECKPOINTS / case / "config.json").read_text())


def int4(*shape):
    """Packed as compressed-tensors packs W4A16."""
    *leading, k = shape
    codes = torch.randint(256, (*leading, k // 2), dtype=torch.uint8).view(torch.int32)
    return CheckpointTensors(CT, codes, (torch.rand(*leading, k // 128) / 50).half())


def on_host(tensors, *index):
    codes = tensors.codes[index].clone()
    return Layer.from_tensors("W4A16", codes, tensors.scales[index].clone(), in_features=8 * codes.size(1))


def block_of(gate_up, down, **options):
    halves = slice(0, 128), slice(128, 256)
    experts = [(*(on_host(gate_up, at, half) for half in halves), on_host(down, at)) for at in range(len(down.codes))]
    return MoeBlock(experts, 2, **options)


def assert_same_bytes(built, fresh):
    assert list(dict(built.named_parameters())) == list(dict(fresh.named_parameters()))
    assert all(map(torch.equal, built.parameters(), fresh.parameters()))


@pytest.mark.parametrize(
    ("case", "device"),
    [
        ("awq-w4-g64", "cpu"),
        ("ct-padded-w3-asym-g32", "cpu"),
        ("ct-w3-asym-g64-actorder", "cpu"),
        ("ct-w8a8-static-asym", "cpu"),
        ("gptq-w2-asym-g16-borrow", "cpu"),
        ("gptq-planar-w5-asym-g64", "cpu"),
        ("fp8-block-ue8m0-ragged", "sim:b200"),
        ("modelopt-nvfp4", "sim:rtx5090"),
        ("ct-mxfp4-a4", "sim:h100"),
    ],
)
def test_a_config_and_device_tensors_give_the_bytes_of_a_load_from_the_checkpoint(case, device):
    checkpoint, stored = Checkpoint(CHECKPOINTS / case), load_file(CHECKPOINTS / case / "model.safetensors")
    layer = checkpoint.layer(checkpoint.layer_names()[0])
    scheme, layout = bittile.scheme_from_config(config_of(case), layer.name)
    assert bittile.why_unsupported(scheme, layer.in_features, layer.out_features, device=device) is None
    keys = {field: [f"{layer.name}.{suffix}" for suffix in suffixes.split()] for field, suffixes in FIELDS.items()}
    given = {field: stored[key] for field in keys for key in keys[field] if key in stored}
    if case == "modelopt-nvfp4":
        given["input_global_scale"] = given.pop("input_scale")
    built = Linear.from_tensors(
        scheme, CheckpointTensors(layout, **given), in_features=layer.in_features, device=device
    )
    assert built.scheme == layer.scheme
    assert_same_bytes(built, Linear(layer, device=device))


def test_a_config_alone_gives_each_layers_scheme_or_is_refused():
    answers = 0
    for file in CHECKPOINTS.parent.glob("*checkpoints/*/config.json"):
        checkpoint, config = Checkpoint(file.parent), json.loads(file.read_text())
        for name in checkpoint.layer_names():
            with contextlib.suppress(bittile.Error):
                declared, layer = bittile.scheme_from_config(config, name)[0], checkpoint.layer(name)
                # A block of bitsandbytes that runs on into the next row is read as smaller ones.
                if "bnb" in file.parent.name:
                    declared = declared.replace("g64", f"g{math.gcd(64, layer.in_features)}")
                # Only the tensors of these writers say in which type the scales are.
                is_untyped = file.parent.name.startswith(("quark", "autoround"))
                assert declared in (layer.scheme, is_untyped and re.sub(":f(16|32)", "", layer.scheme)), file
                answers += 1
    assert answers > 30


def test_a_config_says_what_is_left_unquantized_and_a_device_what_it_lacks():
    for case in ("awq-w4-g64", "ct-w4-sym-g128", "gptq-w2-asym-g16-borrow", "gptoss-mxfp4"):
        config = config_of(case)
        config["quantization_config"] |= {"ignore": ["re:.*head"]} if case.startswith("ct") else {}
        assert bittile.scheme_from_config(config, "lm_head") is None
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["layers.1.mlp"]}
    assert bittile.scheme_from_config(fp8, "model.layers.1.mlp.up_proj") is None
    assert "e4m3:b128x128" in bittile.scheme_from_config(fp8, "model.layers.11.mlp.up_proj")[0]
    with pytest.raises(bittile.Error, match="apart from its checkpoint"):
        bittile.scheme_from_config({"quant_method": "bitnet"}, "up_proj")
    for case in "quark-awq-int4-signed", "quark-awq-uint4-order", "llmc-spinquant-r4":
        with pytest.raises(bittile.Error, match="apart from its checkpoint"):
            bittile.scheme_from_config(config_of(f"../field-checkpoints/{case}"), "model.layers.0.mlp.down_proj")
    assert "bf16" in bittile.why_unsupported("W4A16", 256, 64, dtype=torch.bfloat16, device="sim:t4")
    assert bittile.why_unsupported("W4A16", 256, 64, dtype=torch.float16, device="sim:t4") is None


@pytest.mark.parametrize("case", ["autoround-mxfp4", "autoround-w3-pattern-w6", "bnb-fp4", "quark-nvfp4-and-fp8"])
def test_the_configs_of_other_writers_give_layouts_that_their_tensors_load_in(case):
    folder = CHECKPOINTS / "../field-checkpoints" / case
    checkpoint, stored = Checkpoint(folder), load_file(folder / "model.safetensors")
    fields = FIELDS | {"scales": FIELDS["scales"] + " weight.absmax", "input_global_scale": "input_scale_2"}
    for layer in map(checkpoint.layer, checkpoint.layer_names()):
        scheme, layout = bittile.scheme_from_config(config_of(folder), layer.name)
        keys = [(field, f"{layer.name}.{suffix}") for field in fields for suffix in fields[field].split()]
        given = {field: stored[key] for field, key in keys if key in stored}
        if layout == "bitsandbytes":
            with pytest.raises(bittile.Error, match="out_features, -1"):
                Linear.from_tensors(scheme, CheckpointTensors(layout, **given))
            given["codes"] = given["codes"].view(layer.out_features, -1)
        if layout == "gptq":
            del given["zeros"]
        built = Linear.from_tensors(scheme, CheckpointTensors(layout, **given), in_features=layer.in_features)
        assert built.scheme == layer.scheme
        assert_same_bytes(built, Linear(layer, device="cpu"))


def test_the_configs_of_other_writers_say_which_layers_they_leave_alone():
    def bits(config, *names):
        found = (bittile.scheme_from_config(config, name, dtype=torch.float16) for name in names)
        return [own and re.match(r"w=(\w+)", own[0])[1] for own in found]

    gate, head = "model.layers.1.mlp.gate", "lm_head"
    rounded = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
    assert bits(rounded, gate, head) == ["int4", None]
    extra = {gate: {"bits": 16}, ".*shared.*": {"bits": 16}, "k_proj": {"bits": 8}, head: {"bits": 2}}
    rounded |= {"block_name_to_quantize": "model.layers.1,model.layers.3", "extra_config": extra}
    assert bits(rounded, gate, f"{gate}_proj", head, "model.layers.3.k_proj") == [None, "int4", "int2", "int8"]
    assert bits(rounded, "model.layers.1.shared.up_proj", "model.layers.10.up_proj") == [None, None]
    with pytest.raises(bittile.Error, match="may be a name or a pattern"):
        bits(rounded, "model.layers.1.qk_proj")
    bnb = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    assert bits(bnb, gate, head) == ["nf4", None]
    assert bits(bnb | {"llm_int8_skip_modules": ["gate"]}, gate, f"{gate}_proj", head) == [None, "nf4", "nf4"]
    quark = config_of("../field-checkpoints/quark-nvfp4-and-fp8")["quantization_config"] | {"exclude": ["*.gate"]}
    assert bits(quark, gate, f"{gate}_proj") == [None, "e2m1"]


def test_fused_parts_keep_their_own_scales():
    codes, scales = torch.randn(48, 128).to(torch.float8_e4m3fn), torch.tensor([0.3, 0.5, 0.7])
    scheme = "w=e4m3:tensor,a=e4m3:tensor:static"
    tensors = CheckpointTensors(CT, codes, scales, input_scale=torch.full((3,), 0.25), parts=[32, 8, 8])
    weight = codes.float() * scales.repeat_interleave(torch.tensor([32, 8, 8]))[:, None]
    assert torch.equal(Linear.from_tensors(scheme, tensors).read_back().dequantize(), weight)
    with pytest.raises(bittile.Error, match="cannot differ among them"):
        Linear.from_tensors(scheme, dataclasses.replace(tensors, input_scale=scales))
    blocks = CheckpointTensors(CT, codes, torch.ones(3, 1), parts=[24, 24])
    with pytest.raises(bittile.Error, match="ends inside a block of 16"):
        Linear.from_tensors("w=e4m3:b16x128,a=f16", blocks)


def test_a_shard_with_act_order_takes_the_whole_layers_scales():
    codes, scales, groups = torch.randint(-8, 8, (16, 128)).char(), torch.rand(16, 4).half(), torch.randperm(128) % 4
    linear = Linear.from_tensors("W4A16", CheckpointTensors(CT, codes, scales, group_index=groups))
    assert torch.equal(linear.read_back().dequantize(), codes * scales.float()[:, groups])
    copied = Linear.from_state_dict(linear.state_dict(), device="cpu")
    copied.repack(CheckpointTensors(CT, codes, 2 * scales))
    assert torch.equal(copied.read_back().dequantize(), 2 * codes * scales.float()[:, groups])


def test_scales_that_the_fastest_packing_cannot_hold_get_another():
    wide = torch.tensor([[100, 127, 127, 140]], dtype=torch.uint8).expand(16, 4)
    tensors = CheckpointTensors(CT, torch.full((16, 64), 0x22, dtype=torch.uint8), wide)
    folded = Linear.from_tensors("w=e2m1:g32:e8m0,a=e4m3:token", tensors, device="sim:h100")
    assert torch.equal(folded.read_back().dequantize(), (2.0 ** (wide.float() - 127)).repeat_interleave(32, 1))
    large = CheckpointTensors(CT, torch.full((16, 128), 7, dtype=torch.int8), torch.full((16, 1), 3e4).half())
    assert Linear.from_tensors("W4A16", large).read_back().dequantize().unique().tolist() == [7 * 3e4]


def test_a_direct_reload_goes_through_the_sources_own_storage():
    gate_up, down, new = int4(3, 256, 128), int4(3, 128, 128), (int4(3, 256, 128), int4(3, 128, 128))
    fresh = Moe(block_of(gate_up, down), device="cpu")
    moe = Moe.from_tensors("W4A16", gate_up, down, 2, in_place=True)
    assert_same_bytes(moe, fresh)
    homes = {tensor.untyped_storage().data_ptr() for own in (gate_up, down) for tensor in (own.codes, own.scales)}
    outside = [name for name, tensor in moe.named_parameters() if tensor.untyped_storage().data_ptr() not in homes]
    assert outside == ["packed_gate_origin", "packed_up_origin", "packed_down_origin"]

    for old, tensors in zip((gate_up, down), new, strict=True):
        old.codes.copy_(tensors.codes), old.scales.copy_(tensors.scales)
    moe.repack(gate_up, down)
    assert_same_bytes(moe, Moe(block_of(*new), device="cpu"))
    assert moe.packed_down_codes.data_ptr() == down.codes.data_ptr()

    refused = int4(3, 128, 128)
    refused.scales[2, 5] = torch.nan
    with pytest.raises(bittile.Error, match="not finite"):
        moe.repack(int4(3, 256, 128), refused)
    with pytest.raises(bittile.Error, match="holds 3 routed experts, not 2"):
        moe.repack(int4(2, 256, 128), int4(2, 128, 128))
    assert_same_bytes(moe, Moe(block_of(*new), device="cpu"))


def test_gpt_oss_comes_as_interleaved_blocks():
    checkpoint, stored = (
        Checkpoint(CHECKPOINTS / "gptoss-mxfp4"),
        load_file(CHECKPOINTS / "gptoss-mxfp4/model.safetensors"),
    )
    [name] = checkpoint.moe_names()
    scheme, layout = bittile.scheme_from_config(config_of("gptoss-mxfp4"), f"{name}.experts")

    def stack(part):
        codes, scales, bias = (stored[f"{name}.experts.{part}_proj_{own}"] for own in ("blocks", "scales", "bias"))
        return CheckpointTensors(layout, codes, scales, bias=bias)

    fresh = Moe(checkpoint.moe(name), device="cpu")
    router = {"router": stored[f"{name}.router.weight"], "router_bias": stored[f"{name}.router.bias"]}
    options = {"interleaved": True, "activation": "clamped_swiglu", "rule": "topk_softmax"} | router
    assert_same_bytes(Moe.from_tensors(scheme, stack("gate_up"), stack("down"), fresh.top_k, **options), fresh)


def test_stacked_awq_experts_are_cut_along_their_last_axis():
    def awq(k, n):
        codes, zeros = (torch.randint(2**31, (2, rows, n // 8), dtype=torch.int32) for rows in (k, k // 128))
        return CheckpointTensors("awq", codes, torch.rand(2, k // 128, n).half(), zeros=zeros)

    gate_up = awq(128, 256)
    moe, whole = (
        Moe.from_tensors("W4A16_ASYM", gate_up, awq(128, 128), 1),
        GroupedLinear.from_tensors("W4A16_ASYM", gate_up),
    )
    assert torch.equal(torch.cat([own.dequantize() for own in moe.read_back(1)[:2]]), whole.read_back()[1].dequantize())


def test_an_mlp_comes_from_tensors():
    projections, norm = [int4(128, 128) for _ in range(3)], torch.rand(128)
    fresh = FusedLinear(FusedLayer(*map(on_host, projections), norm=norm), device="cpu")
    built = FusedLinear.from_tensors("W4A16", *projections[::-1], norm=norm)
    built.repack(*projections)
    assert_same_bytes(built, fresh)
    x = tokens(2, 128)
    assert torch.equal(FusedLinear(fresh.read_back(), device="cpu", prefetch=built)(x), fresh(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_writes_to_a_given_output_with_a_given_workspace(compiled):
    moe = Moe(MoeBlock([random_expert() for _ in range(2)], 2, router=torch.randn(2, 128)), device="cpu")
    x, out, workspace = tokens(2, 128), torch.empty(2, 128).half(), torch.empty(moe.workspace_bytes(2) // 2 + 1).half()
    run = torch.compile(moe, backend="aot_eager", fullgraph=True) if compiled else moe
    assert run(x, out=out, workspace=workspace) is out
    assert torch.equal(out, moe(x))
    with pytest.raises(bittile.Error, match="workspace"):
        moe(x, workspace=workspace[:8])
    with pytest.raises(bittile.Error, match=re.escape("`out` must be a contiguous [2, 128]")):
        moe(x, out=torch.empty(128, 2).half().T)


def test_a_new_expert_map_reaches_calls_reloads_and_the_state():
    experts, x = [random_expert() for _ in range(2)], tokens(3, 128)
    moe, fresh = (Moe(MoeBlock(experts, 1, expert_map=own), device="cpu") for own in ([0, 1, -1], [-1, 0, 1]))
    routing = torch.tensor([[0], [1], [2]]), torch.ones(3, 1)
    moe.set_expert_map(torch.tensor([-1, 0, 1]))
    for block in (moe, Moe.from_state_dict(moe.state_dict(), device="cpu")):
        assert torch.equal(block(x, *routing), fresh(x, *routing))
        assert torch.equal(block.read_back(2)[0].dequantize(), experts[1][0].dequantize())
    for wrong, message in [([0, 1], "2 entries for 3"), ([0, 2, 1], "2 is none of them")]:
        with pytest.raises(bittile.Error, match=message):
            moe.set_expert_map(wrong)


def test_the_products_of_a_block_run_apart():
    moe, x = Moe(MoeBlock([random_expert() for _ in range(3)], 2), device="cpu"), tokens(2, 128)
    ids, weights = torch.tensor([[2, 0], [1, -1]]), torch.rand(2, 2)
    gate, up, down = map(moe.projection, ("gate", "up", "down"))
    moe.reload_expert(1, *random_expert())
    assert error(down(silu(gate(x, ids)) * up(x, ids), ids, weights).float().sum(1), moe(x, ids, weights)) < 3e-3


def test_a_grouped_gemm_takes_sorted_batched_and_quantized_rows():
    layers = [random_layer(32, 128, "FP8_DYNAMIC") for _ in range(2)]
    grouped, weights = GroupedLinear(layers, device="sim:h100"), torch.stack([layer.dequantize() for layer in layers])
    values, scales = torch.randn(2, 3, 128).to(torch.float8_e4m3fn), torch.rand(2, 3, 1)
    expected = values.float() * scales @ weights.mT
    out = grouped(values, counts=torch.tensor([3, 1]), x_scales=scales, out=torch.full((2, 3, 32), 7.0))
    assert error(out.flatten(0, 1)[:4], expected.flatten(0, 1)[:4]) < 2e-3
    assert (out[1, 1:] == 7).all()
    x = (values.float() * scales).bfloat16().flatten(0, 1)
    compiled = torch.compile(grouped, backend="aot_eager", fullgraph=True)
    assert error(compiled(x, offsets=torch.tensor([0, 3, 6])), expected.flatten(0, 1)) < 5e-2
    with pytest.raises(bittile.Error, match="do not fit an input"):
        grouped(x.view(3, 2, 128), counts=torch.tensor([1, 1]))


@pytest.mark.parametrize(("gated", "activation"), [(True, "clamped_swiglu"), (False, "relu2")])
def test_a_block_takes_quantized_and_batched_inputs(gated, activation):
    def layer():
        return random_layer(128, 128, "FP8_DYNAMIC", bias=True)

    experts = [(layer() if gated else None, layer(), layer()) for _ in range(2)]
    moe = Moe(MoeBlock(experts, 2, expert_map=[1, -1, 0], activation=activation), device="sim:h100")
    moe.set_expert_map([-1, 0, 1])
    # With these, the block's own quantizer finds the same values and scales.
    values, scales = (torch.randn(2, 3, 128) * 99).clamp(-448, 448), 2.0 ** torch.randint(-8, -5, (2, 3, 1))
    values[..., 0] = 448
    values = values.to(torch.float8_e4m3fn)
    x = (values.float() * scales).bfloat16()
    ids, weights = torch.tensor([[1, 2], [2, 0], [-1, 1], [3, 2], [0, 0], [2, 1]]), torch.rand(6, 2)
    compiled = torch.compile(moe, backend="aot_eager", fullgraph=True)
    assert error(compiled(values, ids, weights, x_scales=scales), moe(x, ids, weights)) < 0.02

    counts, out = torch.tensor([3, 1]), torch.full((2, 3, 128), 7.0)
    expected = moe(x, torch.tensor([[1] * 3 + [2, -1, -1]]).T, torch.ones(6, 1))
    assert error(moe(x, counts=counts), expected) < 0.02
    assert moe(values, counts=counts, x_scales=scales, out=out) is out
    assert error(out.flatten(0, 1)[:4], expected.flatten(0, 1)[:4]) < 0.02
    assert (out[1, 1:] == 7).all()
    with pytest.raises(bittile.Error, match="either `counts`, or both"):
        moe(values, x_scales=scales)
    with pytest.raises(bittile.Error, match="`shared` takes no quantized or batched input"):
        Moe(MoeBlock(experts, 2, shared=experts[0], activation=activation), device="sim:h100")(x, counts=counts)

    up = moe.projection("up")
    for y in (own(values[0], ids[:3], weights[:3].requires_grad_(), x_scales=scales[0]) for own in (moe, up)):
        with pytest.raises(bittile.Error, match="have a gradient"):
            y.sum().backward()
