"""What the engines' plugins expect of a checkpoint, against the files that the formats' own libraries wrote."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import CHECKPOINTS

from bittile import Checkpoint, Linear
from bittile._engines.config import Declarations
from bittile._engines.formats import Declined, Share
from bittile._engines.weights import LinearWeights

MORE = Path(os.environ.get("BITTILE_SHARED", "absent")) / "checkpoints"
FOLDERS = {file.parent.name: file.parent for root in (MORE, CHECKPOINTS) for file in root.glob("*/model.safetensors")}
# Parts of the names of those that are left to the engine, and of those that no engine reads from these two files.
DECLINED = ("padded", "actorder", "descact")
OTHERS = ("vectors", "gptoss", "side-file", "ct-early-w4-asym")


@pytest.mark.parametrize("case", sorted(name for name in FOLDERS if not any(part in name for part in OTHERS)))
def test_the_planned_tensors_are_the_checkpoints_and_pack_to_its_layer(case):
    checkpoint, stored = Checkpoint(FOLDERS[case]), load_file(FOLDERS[case] / "model.safetensors")
    config = json.loads((FOLDERS[case] / "config.json").read_text())["quantization_config"]
    layer = checkpoint.layer(checkpoint.layer_names()[-1])
    try:
        format = Declarations(config, "", config["quant_method"]).of_linear(layer.name, {}, checkpoint.dtype)
        n, k = layer.out_features, layer.in_features
        weights = LinearWeights(layer.name, format, False, Share([n], k, n, k))
    except Declined:
        assert any(part in case for part in DECLINED)
        return
    own = {name.rpartition(".")[2]: tensor for name, tensor in stored.items() if name.startswith(f"{layer.name}.")}
    assert own.keys() - {"bias", *format.unused} == weights.sources.keys()
    module = torch.nn.Module()
    for name, planned in weights.sources.items():
        tensor = own[name].reshape(1) if planned.extent == "tensor" else own[name]
        assert tensor.shape == planned.shape
        module.register_parameter(name, torch.nn.Parameter(tensor.to(planned.dtype), requires_grad=False))
    weights.pack(module, keep_storage=False)
    assert torch.equal(weights.module.read_back().dequantize(), layer.dequantize())
    if "out=" in layer.scheme:
        x = torch.randn(2, layer.in_features, dtype=layer.dtype)
        expected = Linear(layer, device="cpu")(x).float()
        assert (weights.apply(x, own.get("bias")) - expected).norm() <= 2**-7 * expected.norm()


def test_a_config_follows_an_engines_names_and_fusions():
    weights = {"type": "int", "strategy": "channel"}
    groups = {
        "all": {"targets": ["Linear"], "weights": weights | {"num_bits": 4}},
        "wide": {"targets": ["model.text.0.up_proj", "model.text.1.up_proj", "model.text.1.gate_proj"]}
        | {"weights": weights | {"num_bits": 8}},
    }
    config = {"format": "pack-quantized", "config_groups": groups, "ignore": ["model.eye.fc"]}
    declared = Declarations(config, "", "compressed-tensors")
    declared.rename(lambda names: [name.replace("model.text", "text.model").removeprefix("model.") for name in names])

    def scheme(name):
        return declared.of_linear(name, {}, torch.float16).scheme

    assert scheme("text.model.1.gate_up_proj").startswith("w=int8") and scheme("eye.out").startswith("w=int4")
    for name, cause in ("text.model.0.gate_up_proj", "different ways"), ("eye.fc", "does not quantize"):
        with pytest.raises(Declined, match=cause):
            scheme(name)


@pytest.mark.parametrize(
    ("config", "share", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, Share([64], 192, 64, 384), "inside a group"),
        ({"quant_method": "gptq", "bits": 3, "group_size": -1}, Share([64], 48, 64, 96), "inside a word"),
        # Each rank would find one block of scales for its rows, and the second rank's start in the first block.
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, Share([96], 128, 192, 128), "inside a group"),
    ],
)
def test_a_cut_that_parts_what_belongs_together_is_declined(config, share, cause):
    format = Declarations(config, "", config["quant_method"]).of_linear("a", {}, torch.float16)
    assert format.tensors(share._replace(whole_n=share.parts[0], whole_k=share.k))
    with pytest.raises(Declined, match=cause):
        format.tensors(share)
