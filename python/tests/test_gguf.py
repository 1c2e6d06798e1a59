"""GGUF files, their blocks as tensors, and weights with offsets."""

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, error, tokens

import bittile
from bittile import Checkpoint, Layer, Linear, Moe

FOLDER = ROOT / "tests/data/gguf"


def test_a_file_gives_its_header_and_its_layers():
    checkpoint, x = Checkpoint(FOLDER / "types.gguf"), tokens(3, 512)
    assert (checkpoint.gguf_value("general.architecture"), checkpoint.gguf_value("absent")) == ("llama", None)
    weight = load_file(FOLDER / "expected.safetensors")["Q4_K.weight"]
    assert error(Linear.from_checkpoint(checkpoint, "Q4_K", device="cpu")(x), x.float() @ weight.T) < 4e-3
    with pytest.raises(bittile.Error, match="GGUF type IQ2_XS"):
        checkpoint.layer("IQ2_XS")


def test_a_block_gives_the_output_of_transformers():
    expected = load_file(FOLDER / "qwen3moe.safetensors")
    moe = Moe.from_checkpoint(FOLDER / "qwen3moe.gguf", "blk.0", device="cpu")
    assert error(moe(expected["blk.0.moe_input"].half()), expected["blk.0.moe_output"]) < 1.2e-2


def test_blocks_make_a_layer_and_reload_it():
    blocks = Checkpoint(FOLDER / "types.gguf").tensor("Q6_K.weight")
    weight = load_file(FOLDER / "expected.safetensors")["Q6_K.weight"]
    linear = Linear(Layer.from_gguf("Q6_K", blocks), device="cpu")
    assert torch.equal(linear.read_back().dequantize(), weight)
    with pytest.raises(bittile.Error, match="leave out `scales`"):
        linear.reload_tensors("gguf", blocks, blocks)
    linear.reload_tensors("gguf", blocks.flip(0))
    assert torch.equal(linear.read_back().dequantize(), weight.flip(0))


def test_offsets_make_a_layer_and_reload_it():
    codes, scales, offsets = torch.randint(16, (8, 128)).byte(), torch.rand(8, 2).half(), torch.randn(8, 2).half()
    scheme = "w=int4:g64:offset,a=f16"
    linear = Linear(Layer.from_tensors(scheme, codes, scales, offsets=-offsets), device="cpu")
    linear.reload_tensors("mlx", (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int32), scales, offsets=offsets)
    weight = codes * scales.float().repeat_interleave(64, 1) + offsets.float().repeat_interleave(64, 1)
    assert torch.equal(linear.read_back().dequantize(), weight)
