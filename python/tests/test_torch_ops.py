"""A user's kernels as torch ops, through examples/torch_ops."""

import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch_ops
from support import CHECKPOINTS, ROOT, error, tokens

import bittile

EXAMPLE = runpy.run_path(str(ROOT / "examples/torch_ops/model.py"))


def layer(scheme="W4A16"):
    weight = torch.randn(64, 256) / 16
    return torch_ops.Weights.quantize(scheme, weight, torch.float16), bittile.Layer.quantize(
        scheme, weight
    ).dequantize()


def test_the_documented_call():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/torch-ops.md").read_text(), re.S)[1], names)
    assert names["out"].min() == 0 and 20 < names["out"].max() < 100


@pytest.mark.parametrize(("gpu", "scheme"), [("h100", "w=int3:g64:zp,a=f16"), ("b200", "W4A16"), ("a100", "W4A16")])
def test_strided_arguments_and_a_bias(gpu, scheme):
    torch_ops.simulate(f"sim:{gpu}")
    (w, values), x, bias, wide = layer(scheme), tokens(256, 3).T, tokens(64), torch.zeros(3, 128).half()
    torch_ops.relu_gemm(x, w, out=wide[:, ::2], bias=bias)
    assert error(wide[:, ::2], (x.float() @ values.T + bias).relu()) < 1e-3
    assert not wide[:, 1::2].any()
    torch_ops.relu_gemm(x[:0], w, None, wide[:0, :64])


def test_values_specialise_and_scalars_do_not():
    table, ids, out = torch.randn(9, 2880), torch.tensor([[8, 0, 3]]), torch.empty(1, 3, 2880)
    for normalise, eps in [(False, 0.0), (True, 0.0), (True, 3)]:
        torch_ops.embed(ids, table, out, normalise, eps)
        assert error(out, torch.rms_norm(table[ids], [2880], eps=eps) if normalise else table[ids]) < 1e-6


def test_one_compiled_graph_takes_any_number_of_tokens():
    model = EXAMPLE["Model"](tokens(100, 256), torch.randn(64, 256))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for count, stance in [(3, "default"), (5, "fail_on_recompile")]:
        ids = torch.randint(100, (count, 7))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(ids), model(ids))


def test_torch_accepts_the_schema():
    w, _ = layer()
    arguments = tokens(3, 256), w.data, w.packing, None, tokens(3, 64)
    torch.library.opcheck(torch.ops.torch_ops.relu_gemm, arguments, test_utils=("test_schema", "test_faketensor"))


def test_published_weights():
    folder = CHECKPOINTS / "ct-w4-sym-g128"
    name = bittile.Checkpoint(folder).layer_names()[0]
    values = bittile.Checkpoint(folder).layer(name).dequantize()
    x, out = torch.randn(2, values.size(1)).bfloat16(), torch.empty(2, values.size(0)).bfloat16()
    torch_ops.relu_gemm(x, torch_ops.Weights.from_checkpoint(folder, name, torch.bfloat16), None, out)
    assert error(out, (x.float() @ values.T).relu()) < 4e-3


@pytest.mark.parametrize("case", ["llmc-spinquant-r4", "modelopt-int4-awq"])
def test_published_weights_are_refused_without_their_rotation_or_factors(case):
    folder = CHECKPOINTS / "../field-checkpoints" / case
    checkpoint = bittile.Checkpoint(folder)
    layers = map(checkpoint.layer, checkpoint.layer_names())
    layer = next(own for own in layers if own.input_rotation is not None or own.input_factors is not None)
    with pytest.raises(RuntimeError, match="in a kernel's weights"):
        torch_ops.Weights.from_checkpoint(folder, layer.name, torch.bfloat16)


def test_weights_are_saved_with_their_packing():
    (first, _), (second, _) = layer(), layer()
    second.load_state_dict(pickle.loads(pickle.dumps(first)).half().state_dict())
    assert torch.equal(first.data, second.data)
    other = torch_ops.Weights.quantize("W4A16", torch.randn(128, 128), torch.float16)
    assert other.data.shape == first.data.shape
    with pytest.raises(RuntimeError, match="not packed as these weights are"):
        other.load_state_dict(first.state_dict())


def test_mistakes_name_their_cause():
    (w, _), x, out, ids = layer(), tokens(3, 256), tokens(3, 64), torch.zeros(3, 1).int()
    gemm, raw = torch_ops.relu_gemm, torch.ops.torch_ops.relu_gemm
    for call, cause in [
        (lambda: gemm(x, w, out), "takes each of"),
        (lambda: gemm(x, w, None, out, x=x), "takes each of"),
        (lambda: gemm(x, x, None, out), "must be a torch_ops.Weights"),
        (lambda: gemm(x.long(), w, None, out), "`x` is torch.int64"),
        (lambda: gemm(x, w, None, out.float()), "`out`"),
        (lambda: gemm(x.to("meta"), w, None, out), "on one device"),
        (lambda: gemm(x.clone().requires_grad_(), w, None, out), "no gradient for `x`"),
        (lambda: raw(x, w.data[:-1], w.packing, None, out), "bytes are not weights"),
        (lambda: raw(x, w.data, "99" + w.packing, None, out), "cannot read weights"),
        (lambda: torch_ops.embed(ids, x, x.clone(), True, 0.0), "must be torch.int64"),
        (lambda: torch_ops.Weights.quantize("W4A16", torch.empty(0, 8), torch.float16), "at least one"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=cause):
            call()


def test_through_the_test_driver(tmp_path):
    """In a process of its own, because the library path is read at start-up."""
    (tmp_path / "libcuda.so.1").symlink_to(Path(os.environ["BITTILE_TEST_DRIVER"]).resolve(strict=True))
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "BITTILE_TEST_DRIVER_GPU": "h100"}
    assert subprocess.run([sys.executable, __file__], env=os.environ | environment).returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch")
def test_the_example_with_cuda_graphs():
    EXAMPLE["main"]()


def a_graph_sees_new_inputs():
    """A CPU build of torch has no GPU tensors. So the op gets CPU ones, with the addresses of twins on the GPU."""
    from test_cuda import Torch

    gpu, (w, values) = Torch(), layer()
    x, out, tall = tokens(3, 256), tokens(3, 64), (tokens(40, 256), tokens(40, 64))
    twins = {own.data_ptr(): gpu.upload(own.view(-1, own.size(-1))) for own in (x, out, w.data, *tall)}
    address = torch.Tensor.data_ptr

    def launch(x, out):
        with (
            mock.patch("_torch_ops_ops._device_of", lambda *_: gpu.place),
            mock.patch("torch.cuda.current_stream", lambda _: SimpleNamespace(cuda_stream=gpu.stream)),
            mock.patch("torch.Tensor.data_ptr", lambda own: twins[address(own)].data_ptr()),
        ):
            torch_ops.relu_gemm(x, w, None, out)

    def work():
        with pytest.raises(RuntimeError, match="not prepared"):
            launch(*tall)
        launch(x, out)

    launch(x, out)
    replay = gpu.capture(work)
    for new in tokens(2, 3, 256):
        gpu.upload(new, twins[x.data_ptr()])
        replay()
        assert error(gpu.download(twins[out.data_ptr()]), (new.float() @ values.T).relu()) < 1e-3


if __name__ == "__main__":
    a_graph_sees_new_inputs()
