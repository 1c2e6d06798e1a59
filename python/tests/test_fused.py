import pytest
import torch
from safetensors.torch import load_file
from support import CHECKPOINTS, error, random_expert, tokens

import bittile
from bittile import Checkpoint, FusedLayer, FusedLinear, Linear


def mlp_of(projections, weight, x):
    gate, up, down = (layer.dequantize().T for layer in projections)
    x = torch.nn.functional.rms_norm(x.float(), weight.shape, weight, 1e-6)
    return (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down


@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlp_adds_its_input_to_the_residual_in_place(compiled):
    projections, weight = random_expert(), torch.rand(128) + 0.5
    mlp = FusedLinear(FusedLayer(*projections, norm=weight, residual="before"), device="cpu")
    x, residual = tokens(2, 3, 128), tokens(3, 2, 128).transpose(0, 1)
    expected = residual + x
    y = (torch.compile(mlp, backend="aot_eager", fullgraph=True) if compiled else mlp)(x, residual)
    assert torch.equal(residual, expected)
    assert error(y, mlp_of(projections, weight, expected)) < 2e-3


def test_a_reloaded_mlp_adds_its_residual_to_the_output():
    projections, weight, x = random_expert(), torch.rand(128) + 0.5, tokens(3, 128)
    mlp = FusedLinear(FusedLayer(*random_expert(), norm=torch.ones(128), residual="after"), device="cpu")
    new = FusedLayer(*projections, norm=weight, residual="after")
    mlp.reload(FusedLayer(*projections, norm=torch.ones(128), residual="after"))
    report = bittile.check.compare(mlp, FusedLinear(new, device="cpu"))
    assert [failure["name"] for failure in report["failures"]] == ["gate_proj.norm.weight"]
    mlp.reload(new)
    assert error(mlp(x, x), x + mlp_of(projections, weight, x)) < 2e-3
    with pytest.raises(bittile.Error, match="none is given"):
        mlp(x)


def test_a_layer_shows_the_rotation_that_its_weight_leaves_out():
    folder, name = CHECKPOINTS / "../field-checkpoints/llmc-spinquant-r4", "model.layers.0.mlp.down_proj"
    layer, expected = Checkpoint(folder).layer(name), load_file(folder / "expected.safetensors")
    x, y = expected[f"{name}.input"], expected[f"{name}.output"]
    assert error(x @ torch.block_diag(*[layer.input_rotation] * 2) @ layer.dequantize().T, y) < 1e-5
    assert error(Linear(layer, device="cpu")(x.to(layer.dtype)), y) < 4e-3
