"""Packed weights are the module's own tensors: saving, loading, copying, moving and casting."""

import copy
import gc
import io
import json

import pytest
import torch
from safetensors.torch import load, load_file, save
from support import CHECKPOINTS, ROOT, error, random_expert, random_layer, tokens
from torch.func import functional_call

import bittile
from bittile import Checkpoint, FusedLayer, FusedLinear, GroupedLinear, Layer, Linear, Moe, MoeBlock, check

SAMPLE = ROOT / "python/tests/frozen/state-1.safetensors"


def random_model(device="cpu", scheme="W4A16"):
    def expert():
        return [random_layer(64, 128, scheme), random_layer(64, 128, scheme), random_layer(128, 64, scheme)]

    options = {"router": torch.randn(3, 128), "shared": tuple(expert()), "input_norm": torch.rand(128) + 0.5}
    block = MoeBlock([tuple(expert()) for _ in range(2)], 2, expert_map=[1, -1, 0], **options)
    return torch.nn.Sequential(
        Linear(random_layer(128, 128, scheme, bias=True), device=device),
        FusedLinear(FusedLayer(*expert(), norm=torch.rand(128) + 0.5), device=device),
        Moe(block, device=device),
    )


def addresses(model):
    return [tensor.data_ptr() for tensor in model.parameters()]


def with_record(state, change):
    record = json.loads(bytes(state["packing"].tolist()))
    change(record)
    return state | {"packing": torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)}


def test_a_saved_state_loads_at_the_old_addresses():
    source, model, x = random_model(), random_model(), tokens(2, 128)
    before = addresses(model)
    model.load_state_dict(load(save(source.state_dict())))
    assert addresses(model) == before
    assert torch.equal(model(x), source(x))
    assert check.compare(model, source)


def test_memory_is_counted_and_experts_are_the_first_axis():
    linear = Linear(random_layer(64, 256), device="cpu")
    assert {name: tensor.nbytes for name, tensor in linear.named_parameters()} == {
        "packed_codes": 64 * 256 // 2,
        "packed_scales": 64 * 2 * 2,
        "packed_origin": 3 * 4,
    }
    experts, x = [random_expert() for _ in range(3)], tokens(2, 128)
    moe, ids, weights = Moe(MoeBlock(experts, 1), device="cpu"), torch.tensor([[0], [1]]), torch.ones(2, 1)
    expected = moe(x, ids, weights)
    for tensor in moe.parameters():
        tensor.copy_(tensor.roll(1, 0))
    assert torch.equal(moe(x, ids + 1, weights), expected)


def test_copies_and_pickles_stand_alone():
    model, x, file = random_model(), tokens(2, 128), io.BytesIO()
    expected, copied = model(x), copy.deepcopy(model)
    torch.save(model, file)
    check.scramble(model)
    assert not torch.equal(model(x), expected)
    file.seek(0)
    for other in (copied, torch.load(file, weights_only=False)):
        assert torch.equal(other(x), expected)


def test_an_op_takes_whatever_weights_it_is_given():
    first, second, x = Linear(random_layer(), device="cpu"), Linear(random_layer(), device="cpu"), tokens(2, 256)
    assert torch.equal(functional_call(first, dict(second.named_parameters()), x), second(x))
    with pytest.raises(bittile.Error, match="`packed_codes` must be 8192 contiguous bytes"):
        functional_call(first, {"packed_codes": second.packed_codes[:, 16:]}, x)

    expected, file = first(x), io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(first, (x,)), file)
    del first
    gc.collect()
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_comes_back_from_the_meta_device(assign):
    model, x = random_model(), tokens(2, 128)
    expected, state = model(x), copy.deepcopy(model.state_dict())
    assert model.to("meta")(x.to("meta")).shape == (2, 128)
    for given in (x, x.clone().requires_grad_()):
        with pytest.raises(bittile.Error, match="the layer is on meta"):
            model(given)
    (model if assign else model.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert torch.equal(model(x), expected)


def test_a_cast_model_takes_and_gives_its_new_type():
    model, x = torch.nn.Sequential(Linear(random_layer(), device="cpu")), tokens(2, 256)
    expected = model(x)
    assert torch.equal(model.to("cpu", torch.bfloat16)(x), expected)
    assert torch.equal(model.float()(x.float()), expected.float())
    assert torch.equal(model.type(torch.float64)(x.double()), expected.double())
    with pytest.raises(bittile.Error, match="the input is f32"):
        model.half()(x.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x.float()), expected.bfloat16())


@pytest.mark.parametrize("case", ["fp8-block-ue8m0-ragged", "modelopt-nvfp4", "ct-mxfp4-a4", "ct-w4a4-int"])
def test_a_state_from_another_gpu_gives_the_bytes_of_a_fresh_load(case):
    checkpoint = Checkpoint(CHECKPOINTS / case)
    layer = checkpoint.layer(checkpoint.layer_names()[0])
    states = {gpu: Linear(layer, device=f"sim:{gpu}").state_dict() for gpu in ("a100", "h100", "rtx5090")}
    assert len({bytes(state["packing"].tolist()) for state in states.values()}) > 1
    for gpu, fresh in states.items():
        for state in states.values():
            loaded, built = Linear(layer, device=f"sim:{gpu}"), Linear.from_state_dict(state, device=f"sim:{gpu}")
            check.scramble(loaded)
            loaded.load_state_dict(state)
            assert torch.equal(loaded.packed_codes, fresh["packed_codes"])
            for module in (loaded, built):
                assert (module.scheme, module.name) == (layer.scheme, layer.name)
                assert torch.equal(module.read_back().dequantize(), layer.dequantize())


def test_a_whole_model_loads_on_another_gpu():
    source, model = random_model("sim:h100", "FP8_DYNAMIC"), random_model("sim:a100", "FP8_DYNAMIC")
    model.load_state_dict(source.state_dict())
    assert check.compare(model, source)
    built, x = Moe.from_state_dict(source.state_dict(), "2.", device="sim:a100"), tokens(2, 128).bfloat16()
    assert not torch.equal(built.packed_down_codes, source[2].packed_down_codes)
    assert torch.equal(built(x), model[2](x))
    assert check.compare(built, source[2])


def test_rotations_and_act_order_are_part_of_the_state():
    rotated = Checkpoint(CHECKPOINTS / "../field-checkpoints/llmc-spinquant-r4").layer("model.layers.0.mlp.down_proj")
    ordered = Checkpoint(CHECKPOINTS / "ct-w3-asym-g64-actorder")
    for layer in (rotated, ordered.layer(ordered.layer_names()[0])):
        linear, x = Linear(layer, device="cpu"), torch.randn(2, layer.in_features, dtype=layer.dtype)
        assert torch.equal(Linear.from_state_dict(linear.state_dict(), device="cpu")(x), linear(x))


def other(**options):
    return Linear(random_layer(**options), device="cpu").state_dict()


def shorter_groups(record):
    record["stacks"][0]["layout"]["groups"]["size"] = 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {}, 'Missing key.*"packing"'),
        (lambda state: {key: state[key] for key in state if key != "packing"}, "has no `packing`"),
        (lambda state: {key: state[key] for key in state if key != "packed_scales"}, "lacks `packed_scales`"),
        (lambda state: state | {"packed_codes": state["packed_codes"].half()}, "of torch.uint8, not"),
        (lambda state: state | {"packing": state["packing"][:-9]}, "is damaged"),
        (lambda state: with_record(state, shorter_groups), "is damaged"),
        (lambda state: with_record(state, lambda record: record.update(version=2)), "has version 2"),
        (lambda state: other(n=32), "64 x 256, but the new one is 32 x 256"),
        (lambda state: other(scheme="W4A16_ASYM"), "but the new one is w=int4"),
        (lambda state: GroupedLinear([random_layer()], device="cpu").state_dict(), "not that of a bittile.Linear"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    linear = Linear(random_layer(), device="cpu")
    before = copy.deepcopy(linear.state_dict())
    with pytest.raises(RuntimeError, match=message):
        linear.load_state_dict(change(other()))
    assert all(torch.equal(tensor, before[name]) for name, tensor in linear.state_dict().items())


@pytest.mark.parametrize("device", ["sim:h100", "sim:a100"])
def test_the_frozen_sample_of_version_1_loads(device):
    """It was written on sim:h100, with what its modules gave there. Never write it again."""
    state = load_file(SAMPLE)
    for name, kind in {"linear": Linear, "fused": FusedLinear, "moe": Moe}.items():
        module = kind.from_state_dict(state, f"{name}.", device=device)
        assert error(module(state["input"]), state[f"output.{name}"]) < 1e-3
    grouped = GroupedLinear.from_state_dict(state, "grouped.", device=device)
    assert torch.equal(torch.stack(list(map(Layer.dequantize, grouped.read_back()))), state["weights.grouped"])
    # Between them, these have every array that a layer can have.
    checksums = {key.partition(".")[2]: bytes(own.tolist()).decode() for key, own in state.items() if "checksum" in key}
    assert len(checksums) == 9
    for name, checksum in checksums.items():
        module = Linear.from_state_dict(state, f"{name}.", device=device)
        assert check.checksum(module)["per_engine_checksum"] == checksum, name
