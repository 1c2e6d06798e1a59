"""Gradients for inputs, beside torch's on the dequantized weights."""

import pytest
import torch
from support import error, random_expert, random_layer, tokens
from torch.nn.functional import gelu, silu

import bittile
from bittile import FusedLayer, FusedLinear, Linear, Moe, MoeBlock

ACTIVATIONS = {
    "silu": lambda gate, up: silu(gate) * up,
    "gelu": lambda gate, up: gelu(gate) * up,
    "gelu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "relu2": lambda gate, up: up.relu().square(),
    "clamped_silu": lambda gate, up: silu(gate.clamp(max=1)) * up.clamp(-1, 1),
    "clamped_swiglu": lambda gate, up: silu(1.702 * gate.clamp(max=1)) / 1.702 * (up.clamp(-1, 1) + 1),
}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_linear_layer_has_the_gradient_of_its_weights(compiled):
    layer, x, dy = random_layer(bias=True), tokens(2, 2, 256).requires_grad_(), tokens(2, 2, 64)
    linear = Linear(layer, device="cpu")
    y = (torch.compile(linear, fullgraph=True, backend="aot_eager") if compiled else linear)(x)
    assert torch.equal(y, linear(x.detach()))
    assert error(torch.autograd.grad(y, x, dy)[0], dy.float() @ layer.dequantize()) < 1e-3
    assert error(torch.autograd.grad(linear(x).sum(), x)[0], layer.dequantize().sum(0).expand(2, 2, -1)) < 1e-3
    assert torch.autograd.grad(linear(x[:0]).sum(), x)[0].count_nonzero() == 0


def test_a_wider_models_gradients_need_not_fit_f16():
    layer, x = random_layer(), torch.randn(3, 256, requires_grad=True)
    dy = torch.randn(3, 64) * torch.tensor([[1e-12], [1e9], [0]])
    [dx] = torch.autograd.grad(Linear(layer, device="cpu").float()(x), x, dy)
    assert max(map(error, dx[:2], dy[:2] @ layer.dequantize())) < 1e-3
    assert dx[2].count_nonzero() == 0


def test_a_reload_between_the_passes_is_noticed():
    linear = Linear(random_layer(), device="cpu")
    y = linear(tokens(1, 256).requires_grad_())
    linear.reload(random_layer())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_block_has_gradients_for_its_input_and_its_routing(activation):
    experts = [[random_layer(64, 64, bias=True) for _ in range(3)] for _ in range(3)]
    options = {"limit": 1.0} if "clamped" in activation else {}
    held = [(None if activation == "relu2" else gate, up, down) for gate, up, down in experts]
    moe = Moe(MoeBlock(held, 2, activation=activation, **options), device="cpu")
    x, ids, weights = tokens(3, 64), torch.tensor([[2, 0], [1, -1], [2, 2]]), torch.rand(3, 2)
    dy, inputs = tokens(3, 64), (x.requires_grad_(), weights.requires_grad_())

    def expert(index, row):
        gate, up, down = ((own.dequantize(), own.bias) for own in experts[index])
        inner = ACTIVATIONS[activation](gate[0] @ row + gate[1], up[0] @ row + up[1])
        return (down[0] @ inner + down[1]) * (index >= 0)

    outputs = torch.stack(
        [torch.stack([expert(index, row) for index in own]) for row, own in zip(x.float(), ids, strict=True)]
    )
    expected = torch.autograd.grad((outputs * weights[..., None]).sum(1), inputs, dy.float())
    run = torch.compile(moe, fullgraph=True, backend="aot_eager") if activation == "silu" else moe
    assert max(map(error, torch.autograd.grad(run(x, ids, weights), inputs, dy), expected)) < 3e-3


@pytest.mark.parametrize(("scheme", "gpu"), [("FP8_DYNAMIC", "h100"), ("MXFP4", "rtx5090"), ("NVFP4", "b200")])
def test_an_experts_gradient_is_that_of_its_layers_where_inputs_are_quantized(scheme, gpu):
    experts, device = [tuple(random_layer(128, 128, scheme) for _ in range(3)) for _ in range(2)], f"sim:{gpu}"
    moe, (gate, up, down) = Moe(MoeBlock(experts, 1), device=device), (Linear(own, device=device) for own in experts[1])
    x, dy = torch.randn(2, 2, 128).to(moe.dtype)
    [actual] = torch.autograd.grad(moe(x.requires_grad_(), torch.ones(2, 1).int(), torch.ones(2, 1)), x, dy)
    assert error(actual, torch.autograd.grad(down(silu(gate(x)) * up(x)), x, dy)[0]) < 1e-2


def test_only_running_another_backward_pass_is_refused():
    x, routing = tokens(1, 128).requires_grad_(), (torch.tensor([[0]]), torch.ones(1, 1))
    fused = FusedLinear(FusedLayer(random_layer(k=128)), device="cpu")
    moe = Moe(MoeBlock([random_expert()], 1, router=torch.randn(1, 128), shared=random_expert()), device="cpu")
    for y in (fused(x), torch.compile(fused, fullgraph=True, backend="aot_eager")(x), moe(x)):
        with pytest.raises(bittile.Error, match="only Linear, and Moe with a given routing"):
            y.sum().backward()
    with pytest.raises(bittile.Error, match="with `shared` has no gradient"):
        moe(x, *routing).sum().backward()
