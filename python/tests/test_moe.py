import json
import re
import shutil

import pytest
import torch
from support import CHECKPOINTS, error, expected_of, random_expert, random_layer, tokens
from torch.nn.functional import rms_norm, silu, softplus

import bittile
from bittile import Checkpoint, Moe, MoeBlock


def reference(experts, x, ids, weights):
    y = torch.zeros(x.shape)
    for index, expert in enumerate(experts):
        gate, up, down = (layer.dequantize().T for layer in expert)
        y += (weights * (ids == index)).sum(-1, keepdim=True) * (silu(x.float() @ gate) * (x.float() @ up) @ down)
    return y


@pytest.fixture
def experts():
    return [random_expert() for _ in range(4)]


@pytest.mark.parametrize("case", ["ct-moe-mixtral-w5", "gptoss-mxfp4"])
def test_a_checkpoint_gives_the_experts_and_the_output_of_transformers(case):
    expected, [name] = expected_of(case), Checkpoint(CHECKPOINTS / case).moe_names()
    moe = Moe.from_checkpoint(CHECKPOINTS / case, name, device="cpu")
    x = expected[f"{name}.moe_input"].to(moe.dtype)
    assert torch.equal(moe.route(x)[0].sort().values, expected[f"{name}.topk_ids"].sort().values)
    assert error(moe(x), expected[f"{name}.moe_output"]) < 1.2e-2


def test_a_block_from_tensors_routes_by_its_rule(experts):
    router, x = torch.randn(4, 128) / 11, tokens(2, 3, 128)
    moe = Moe(MoeBlock(experts, 2, router=router, renormalize=False, routing_scale=2.5), device="cpu")
    weights, ids = (x.float() @ router.T).softmax(-1).topk(2)
    assert torch.equal(moe.route(x)[0], ids.int())
    assert error(moe(x), reference(experts, x, ids, 2.5 * weights)) < 2e-3
    assert moe(x[:0]).shape == (0, 3, 128)


def test_a_description_runs_a_model_that_has_no_row(tmp_path):
    folder, case = tmp_path / "model", "ct-moe-mixtral-w5"
    shutil.copytree(CHECKPOINTS / case, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "new_moe"}))
    expected, [name] = expected_of(case), Checkpoint(folder).moe_names()
    with pytest.raises(bittile.Error, match="without a description"):
        Checkpoint(folder).moe(name)
    with pytest.raises(bittile.Error, match="normalise"):
        Checkpoint(folder).moe(name, description={"normalise": True})
    moe = Moe.from_checkpoint(folder, name, device="cpu", description={"score": "softmax", "normalize": True})
    assert error(moe(expected[f"{name}.moe_input"].to(moe.dtype)), expected[f"{name}.moe_output"]) < 1.2e-2


def test_every_part_of_a_description_can_be_given_as_tensors():
    experts = [(None, random_layer(128, 256), random_layer(256, 128)) for _ in range(4)]
    experts[1] = (None, *(bittile.Layer.unquantized(layer.dequantize().half()) for layer in experts[1][1:]))
    shared, latent = (None, *random_expert()[1:]), (random_layer(256, 128), random_layer(128, 256))
    router, bias, scales, gate = torch.randn(4, 128), torch.rand(4), torch.rand(4) + 0.5, torch.randn(128) / 11
    norms, x = torch.rand(2, 128) + 0.5, tokens(5, 128)
    routing = {"router": router, "rule": "sqrt_softplus", "choice_bias": bias, "expert_scales": scales}
    parts = {"shared": shared, "shared_gate": gate, "latent": latent, "router_norm": norms[0], "input_norm": norms[1]}
    block = MoeBlock(experts, 2, activation="relu2", weights_input=True, logit_scale=0.1, **routing, **parts)

    def mlp(expert, x):
        return (x @ expert[1].dequantize().T).relu().square() @ expert[2].dequantize().T

    for_router, for_experts = (rms_norm(x.float(), [128], weight, 1e-6) for weight in norms)
    scores = softplus(for_router @ router.T * 0.1).sqrt()
    chosen = scores * torch.zeros(5, 4).scatter(1, (scores + bias).topk(2).indices, 1.0)
    weights, inside = chosen / chosen.sum(-1, keepdim=True) * scales, for_experts @ latent[0].dequantize().T
    routed = sum(mlp(expert, inside * weights[:, [index]]) for index, expert in enumerate(experts))
    y = routed @ latent[1].dequantize().T + (x.float() @ gate).sigmoid()[:, None] * mlp(shared, for_experts)
    moe = Moe(block, device="cpu")
    assert error(moe(x), y) < 4e-3
    moe.reload_expert(1, *moe.read_back(1))
    assert moe.read_back(0)[0] is None
    assert error(moe(x), y) < 4e-3


def test_an_engines_routing_and_expert_map_are_used_as_given(experts):
    moe = Moe(MoeBlock([experts[3], experts[1]], 2, expert_map=[-1, 1, -1, 0]), device="cpu")
    ids, weights, x = torch.tensor([[3, 1], [0, 1], [-1, 2**32 + 1]]), torch.rand(3, 2).half(), tokens(3, 128)
    y = moe(x, ids, weights)
    assert error(y, reference(experts, x, torch.tensor([[3, 1], [-1, 1], [-1, -1]]), weights)) < 2e-3
    assert not y[2].any()


def test_routing_has_the_inputs_leading_axes_or_is_flat(experts):
    moe, x = Moe(MoeBlock(experts, 2), device="cpu"), tokens(2, 3, 128)
    ids, weights = torch.randint(4, (2, 3, 2)), torch.rand(2, 3, 2)
    assert torch.equal(moe(x, ids, weights), moe(x, ids.flatten(0, 1), weights.flatten(0, 1)))
    for swapped in [(ids.transpose(0, 1), weights.transpose(0, 1)), (ids, weights.transpose(0, 1))]:
        with pytest.raises(bittile.Error, match="one row for each token"):
            moe(x, *swapped)


def test_a_block_compiles_into_one_graph(experts):
    moe, x = Moe(MoeBlock(experts, 2, router=torch.randn(4, 128)), device="cpu"), tokens(3, 128)

    def both_ways(x):
        return moe(x), moe(x, *moe.route(x))

    for y in torch.compile(both_ways, fullgraph=True, dynamic=True)(x):
        assert torch.equal(y, moe(x))


def test_each_kind_of_reload_reaches_the_output(experts):
    router, x = torch.randn(4, 128), tokens(4, 128)
    moe = Moe(MoeBlock([random_expert() for _ in experts], 4, router=-router), device="cpu")
    moe.reload(MoeBlock([experts[0], random_expert(), *experts[2:]], 4, router=router))
    moe.reload_expert(1, *experts[1])
    codes, scales = torch.randint(-8, 8, (128, 128), dtype=torch.int8), torch.rand(128, 1).half() / 50
    moe.reload_tensors(2, "up", "compressed-tensors", codes, scales)

    experts[2] = experts[2][0], bittile.Layer.from_tensors("W4A16", codes, scales), experts[2][2]
    assert torch.equal(moe.read_back(2)[1].dequantize(), codes * scales.float())
    assert torch.equal(moe(x), Moe(MoeBlock(experts, 4, router=router), device="cpu")(x))


def test_a_reload_from_tensors_takes_an_experts_input_scale():
    codes, scales = torch.randint(-8, 8, (128, 128), dtype=torch.int8), torch.rand(128, 1).half() / 50
    layer = bittile.Layer.from_tensors("w=int8:channel,a=int8:tensor:static,dtype=f16", codes, scales)
    moe, x = Moe(MoeBlock([(layer,) * 3], 1, router=torch.ones(1, 128)), device="cpu"), tokens(2, 128)
    with pytest.raises(bittile.Error, match="`input_scale`: this layer stores one"):
        moe.reload_tensors(0, "down", "compressed-tensors", codes, scales)
    moe.reload_tensors(0, "down", "compressed-tensors", codes, scales, input_scale=0.125)
    block = MoeBlock([(layer, layer, layer.with_input(scale=0.125))], 1, router=torch.ones(1, 128))
    assert torch.equal(moe(x), Moe(block, device="cpu")(x))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda experts: MoeBlock([], 1), "at least one expert"),
        (lambda experts: MoeBlock(experts, 5), "5 of 4 experts"),
        (lambda experts: MoeBlock(experts, 2, rule="best"), "use softmax_topk"),
        (lambda experts: MoeBlock(experts, 2, activation="relu"), "use silu"),
        (lambda experts: MoeBlock(experts, 2, limit=7.0), "only clamped_swiglu"),
        (lambda experts: MoeBlock(experts, 2, router=torch.ones(4, 64)), "not 128 x 64"),
        (lambda experts: Moe(MoeBlock(experts, 2), device="cpu")(tokens(1, 128)), "rout"),
        (lambda experts: Moe(MoeBlock(experts, 2), device="cpu")(tokens(1, 128), torch.ones(1, 2).int()), "give both"),
        (lambda experts: Moe(MoeBlock(experts, 2), device="cpu")(tokens(1, 128), *torch.ones(2, 1, 2)), "int32 or"),
    ],
)
def test_a_mistake_is_named(experts, mistake, message):
    with pytest.raises(bittile.Error, match=re.escape(message)):
        mistake(experts)
