import re

import pytest
import torch
import torch._inductor.config
from safetensors.torch import load_file
from support import CHECKPOINTS, error, expected_of, random_layer, tokens
from torch._subclasses.fake_tensor import FakeTensorMode

import bittile
from bittile import Checkpoint, Layer, Linear


@pytest.mark.parametrize(
    ("case", "device"), [("awq-w4-g64", "cpu"), ("ct-w3-asym-g64-actorder", "cpu"), ("ct-w8a8-static-asym", "sim:h100")]
)
def test_a_checkpoint_gives_its_librarys_output(case, device):
    expected, name = expected_of(case), Checkpoint(CHECKPOINTS / case).layer_names()[0]
    linear = Linear.from_checkpoint(CHECKPOINTS / case, name, out_dtype=torch.float32, device=device)
    y = linear(expected[f"{name}.input"].to(linear.dtype))
    assert y.dtype == torch.float32
    assert error(y, expected[f"{name}.output"]) < 4e-3
    assert torch.equal(linear.read_back().dequantize(), expected[f"{name}.weight"])


def test_every_form_of_codes_gives_the_same_weight():
    codes, zeros = torch.randint(16, (8, 256), dtype=torch.uint8), torch.randint(16, (8, 2), dtype=torch.uint8)
    scales = torch.rand(8, 2).bfloat16()
    weight = (codes.float() - zeros.repeat_interleave(128, 1)) * scales.float().repeat_interleave(128, 1)
    packed = codes[:, ::2] + 16 * codes[:, 1::2]
    for options in [
        {"codes": codes, "zeros": zeros},
        {"codes": codes.T.contiguous().T, "zeros": zeros},
        {"codes": torch._neg_view(8 - codes.char()), "zeros": zeros},
        {"codes": codes.char() - 8, "zeros": zeros.char() - 8},
        {"codes": packed, "zeros": zeros, "in_features": 256},
        {"codes": packed.view(torch.int32), "zeros": zeros, "in_features": 256},
    ]:
        layer = Layer.from_tensors("W4A16_ASYM", scales=scales, **options)
        assert layer.dtype == torch.bfloat16
        assert torch.equal(layer.dequantize(), weight)


def test_act_order_float8_and_global_scales_come_from_tensors():
    codes, scales, groups = torch.randint(16, (8, 256)).byte(), torch.rand(8, 2).half(), torch.randperm(256) % 2
    layer = Layer.from_tensors("W4A16", codes, scales, group_index=groups)
    assert torch.equal(layer.dequantize(), (codes.float() - 8) * scales.float()[:, groups])

    fp8 = torch.randn(8, 32).to(torch.float8_e4m3fn)
    layer = Layer.from_tensors("FP8A16", fp8, scales[:, 0])
    assert torch.equal(layer.dequantize(), fp8.float() * scales[:, :1].float())

    sixes = torch.full((8, 32), 7, dtype=torch.uint8)
    layer = Layer.from_tensors("MXFP4A16", sixes, torch.full((8, 1), 125, dtype=torch.uint8))
    assert layer.dequantize().unique().tolist() == [1.5]
    layer = Layer.from_tensors("NVFP4A16", sixes, torch.full((8, 2), 4.0), global_scale=torch.tensor(0.5))
    assert layer.dequantize().unique().tolist() == [12]


def test_a_torch_linear_is_replaced_in_its_own_type():
    dense, x = torch.nn.Linear(256, 64, dtype=torch.bfloat16), torch.randn(3, 256).bfloat16()
    assert error(Linear.from_float("W8A16", dense)(x), dense(x).detach()) < 1e-2


def test_any_shape_and_view_of_the_input_works():
    layer = random_layer(bias=False)
    linear, wide = Linear(layer, device="cpu"), tokens(6, 600)
    for x in [
        wide[0, :256],
        wide[:, 1:257],
        wide[:, :512:2],
        wide[:, :256].view(2, 3, 256).transpose(0, 1),
        wide[:1, :256].expand(4, 256),
    ]:
        assert error(linear(x), x.float() @ layer.dequantize().T) < 1e-3
    assert linear(tokens(2, 0, 256)).shape == (2, 0, 64)


def test_a_batch_invariant_row_ignores_its_batch():
    linear, x = Linear(random_layer(k=1024), device="cpu", batch_invariant=True), tokens(20, 1024)
    assert torch.equal(linear(x)[17], linear(x[17]))


def test_inductor_compiles_one_graph_for_every_m_and_every_layer():
    layers = [Linear(random_layer(), device="cpu") for _ in range(2)]
    compiled = torch.compile(lambda linear, x: linear(x), fullgraph=True, dynamic=True)
    x = tokens(2, 3, 256)
    assert torch.equal(compiled(layers[0], x), layers[0](x))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = tokens(4, 5, 256)
        assert torch.equal(compiled(layers[1], x), layers[1](x))
        layers[1].reload(random_layer())
        assert torch.equal(compiled(layers[1], x), layers[1](x))


def test_the_shape_function_serves_gpu_tensors():
    with FakeTensorMode():
        x, codes = torch.empty(2, 3, 256, device="cuda").half(), torch.empty(1, device="cuda").byte()
        y = torch.ops.bittile.linear(x, [codes], "", 64, torch.float32)
    assert (y.shape, y.dtype, y.device) == ((2, 3, 64), torch.float32, x.device)


def test_a_reload_gives_the_bits_of_a_fresh_load():
    old, new, x = random_layer(bias=True), random_layer(bias=True), tokens(3, 256)
    linear = Linear(old, device="cpu")
    before = linear(x)
    with pytest.raises(bittile.Error, match="64 x 256, but the new one is 32 x 256"):
        linear.reload(random_layer(n=32, bias=True))
    assert torch.equal(linear(x), before)
    linear.reload(new)
    assert torch.equal(linear(x), Linear(new, device="cpu")(x))
    assert not torch.equal(linear(x), before)


@pytest.mark.parametrize(
    ("case", "layout", "parts"),
    [
        ("awq-w4-g64", "awq", "qweight scales qzeros"),
        ("gptq-planar-w5-asym-g64", "gptq_p", "qweight scales qzeros"),
        ("ct-padded-w3-asym-g32", "compressed-tensors-padded", "weight_packed weight_scale weight_zero_point"),
    ],
)
def test_a_reload_from_a_checkpoints_tensors_restores_it(case, layout, parts):
    folder = CHECKPOINTS / case
    name, stored = Checkpoint(folder).layer_names()[0], load_file(folder / "model.safetensors")
    linear = Linear.from_checkpoint(folder, name, device="cpu")
    before = bittile.check.snapshot(linear)
    bittile.check.scramble(linear)
    assert not bittile.check.compare(before, linear)
    codes, scales, zeros, bias = (stored.get(f"{name}.{part}") for part in [*parts.split(), "bias"])
    linear.reload_tensors(layout, codes, scales, zeros=zeros, bias=bias)
    assert bittile.check.compare(before, linear)


def test_a_reload_from_tensors_takes_the_inputs_scales_and_needs_them():
    folder = CHECKPOINTS / "ct-w8a8-static-asym"
    name, stored = Checkpoint(folder).layer_names()[0], load_file(folder / "model.safetensors")
    linear = Linear.from_checkpoint(folder, name, device="cpu")
    before = bittile.check.snapshot(linear)
    bittile.check.scramble(linear)
    weights = "compressed-tensors", stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    rest = {part: stored.get(f"{name}.{part}") for part in ("bias", "input_scale", "input_zero_point")}
    mistakes = [
        ({"input_scale": None}, "`input_scale`: this layer stores one"),
        ({"input_zero_point": None}, "`input_zero_point`: this layer stores one"),
        ({"input_global_scale": 2.0}, "`input_global_scale`: this layer stores none"),
        ({"input_scale": torch.ones(2)}, "must be one value"),
    ]
    for change, message in mistakes:
        with pytest.raises(bittile.Error, match=message):
            linear.reload_tensors(*weights, **rest | change)
    linear.reload_tensors(*weights, **rest)
    assert bittile.check.compare(before, linear)


def test_frozen_and_exported_graphs_keep_their_layers():
    model, x = torch.nn.Sequential(*(Linear(random_layer(256), device="cpu") for _ in range(2))).eval(), tokens(2, 256)
    assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


CODES, SCALES = torch.zeros(8, 256, dtype=torch.uint8), torch.ones(8, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda linear: linear(tokens(1, 100)), "100 columns, but the layer takes 256"),
        (lambda linear: linear(torch.randn(1, 256)), "the input is f32, but the model's type is f16"),
        (lambda linear: linear(torch.randn(1, 256).double()), "float64 is not supported"),
        (lambda linear: linear(torch.tensor(1.0).half()), "1 columns"),
        (lambda linear: linear.reload_tensors("exl2", CODES, SCALES), "use one of compressed-tensors"),
        (lambda _: Linear(random_layer(), device="sim:z80"), "unknown device"),
        (lambda _: Linear(random_layer(), device="meta"), "use cuda, cuda:N, cpu or sim:G"),
        (lambda _: Linear.from_checkpoint(CHECKPOINTS / "awq-w4-g64", "nothing"), "no quantized layer"),
        (lambda _: Checkpoint(CHECKPOINTS / "nothing"), "No such file"),
        (lambda _: Layer.quantize("W9A9", torch.ones(8, 8)), "invalid scheme"),
        (lambda _: Layer.quantize("W4A16", torch.ones(8)), "two dimensions"),
        (lambda _: Layer.quantize("W4A16", torch.full((8, 8), torch.nan)), "row 0, column 0 is NaN"),
        (lambda _: Layer.quantize("W4A16", torch.ones(8, 8), bias=torch.ones(3)), "needs [1, 8]"),
        (lambda _: Layer.from_tensors("W4A16", CODES, SCALES.T), "the scheme needs [8, 2]"),
        (lambda _: Layer.from_tensors("W4A16", CODES + 16, SCALES), "does not fit in 4 bits"),
        (lambda _: Layer.from_tensors("W4A16", CODES.char() + 8, SCALES), "include 8"),
        (lambda _: Layer.from_tensors("W4A16", CODES.int(), SCALES), "`in_features` must say"),
        (lambda _: Layer.from_tensors("W4A16", CODES[:0], SCALES[:0]), "0 x 256"),
        (lambda _: Layer.fuse([]), "fuse"),
        (lambda _: random_layer().shard("k", 2, 2), "no rank 2 among 2"),
        (lambda _: random_layer().slice("n", 60, 70), "60..70"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(bittile.Error, match=re.escape(message)):
        mistake(Linear(random_layer(), device="cpu"))
