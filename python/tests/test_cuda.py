"""The GPU path. A CPU build of torch has no GPU tensors, so stand-ins for them live in the test driver's memory."""

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import error, random_expert, random_layer, tokens

import bittile
from bittile import _device, _native

GLOBAL_CAPTURE, NON_BLOCKING = 0, 1


class Torch:
    """What torch does on a GPU: the primary context, streams, graphs, and an allocator that works during a capture."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", 0))
        self.free = self.make("cuMemAlloc_v2", 1 << 24)
        self.stream, self.capturing = self.new_stream(), False
        self.call("cuMemsetD8Async", self.free, 0xFF, 1 << 24, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            current_stream=lambda device: SimpleNamespace(cuda_stream=self.stream),
            is_current_stream_capturing=lambda: self.capturing,
        ).start()
        self.device, self.place = _device.resolve(None)

    def call(self, name, *arguments):
        wide = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
        assert getattr(self.driver, name)(*wide) == 0, name

    def make(self, name, *arguments):
        made = ctypes.c_uint64()
        self.call(name, ctypes.byref(made), *arguments)
        return made.value

    def new_stream(self):
        return self.make("cuStreamCreate", NON_BLOCKING)

    def queue(self):
        return _device.current_queue(self.device, self.place)

    def empty(self, shape, dtype):
        address, self.free = self.free, self.free + (math.prod(shape) * dtype.itemsize + 511) // 512 * 512
        return self.view(address, shape, shape[1], dtype)

    def view(self, address, shape, stride, dtype):
        return SimpleNamespace(
            shape=shape, dtype=dtype, stride=lambda: (stride, 1), data_ptr=lambda: address, new_empty=self.empty
        )

    def upload(self, host, tensor=None):
        tensor = tensor or self.empty(host.shape, host.dtype)
        self.call("cuMemcpyHtoDAsync_v2", tensor.data_ptr(), host.data_ptr(), host.nbytes, self.stream)
        return tensor

    def download(self, tensor):
        host = torch.empty(tensor.shape, dtype=tensor.dtype)
        self.call("cuMemcpyDtoHAsync_v2", host.data_ptr(), tensor.data_ptr(), host.nbytes, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return host

    def capture(self, work):
        """On a stream that nothing has run on, as `torch.cuda.graph` does. Returns a function that replays."""
        usual, self.stream, self.capturing = self.stream, self.new_stream(), True
        self.call("cuStreamBeginCapture_v2", self.stream, GLOBAL_CAPTURE)
        work()
        graph = ctypes.c_uint64()
        self.call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        executable = self.make("cuGraphInstantiateWithFlags", graph, 0)
        self.stream, self.capturing = usual, False
        return lambda: self.call("cuGraphLaunch", executable, self.stream)


def views_are_used_in_place_on_the_current_stream(gpu):
    layer, wide = random_layer(), tokens(3, 300)
    linear, y = _native.Linear(gpu.device, layer, False), gpu.empty((3, 64), torch.float16)
    # The driver runs queued work as late as it may, so any other stream would miss these uploads.
    for stream, first in [(gpu.new_stream(), 0), (0, 1)]:
        gpu.stream = stream
        x = gpu.view(gpu.upload(wide).data_ptr() + 2 * first, (3, 256), 300, torch.float16)
        linear.forward(gpu.queue(), x, y)
        assert error(gpu.download(y), wide[:, first : first + 256].float() @ layer.dequantize().T) < 1e-3


def a_graph_sees_new_inputs_and_reloaded_weights(gpu):
    linear = _native.Linear(gpu.device, random_layer(k=4096), False)
    x, y = gpu.empty((2, 4096), torch.float16), gpu.empty((2, 64), torch.float16)
    linear.prepare(1, 2)
    unprepared, used = (gpu.empty((100, 4096), torch.float16), gpu.empty((100, 64), torch.float16)), gpu.free

    def work():
        with pytest.raises(bittile.Error, match="not prepared"):
            linear.forward(gpu.queue(), *unprepared)
        linear.forward(gpu.queue(), x, y)

    replay = gpu.capture(work)
    assert gpu.free > used, "this shape should split K, which needs a workspace and the new stream's counters"
    for _ in range(2):
        layer, values = random_layer(k=4096), tokens(2, 4096)
        linear.reload(gpu.queue(), layer)
        gpu.upload(values, x)
        replay()
        assert error(gpu.download(y), values.float() @ layer.dequantize().T) < 1e-3


def a_graph_outlives_its_layer(gpu):
    layer, values = random_layer(k=4096), tokens(2, 4096)
    layers = [_native.Linear(gpu.device, layer, False)]
    layers[0].prepare(1, 2)
    x, y = gpu.upload(values), gpu.empty((2, 64), torch.float16)
    replay = gpu.capture(lambda: layers.pop().forward(gpu.queue(), x, y))
    _native.Linear(gpu.device, random_layer(k=4096), False)
    replay()
    assert error(gpu.download(y), values.float() @ layer.dequantize().T) < 1e-3


def one_graph_serves_any_routing(gpu):
    block = bittile.MoeBlock([random_expert() for _ in range(4)], 2, router=torch.randn(4, 128))
    moe, simulated = _native.Moe(gpu.device, block, False), bittile.Moe(block, device="cpu")
    x, y = gpu.upload(tokens(3, 128)), gpu.empty((3, 128), torch.float16)
    moe.forward(gpu.queue(), x, None, y)
    replay = gpu.capture(lambda: moe.forward(gpu.queue(), x, None, y))
    for values in tokens(2, 3, 128):
        gpu.upload(values, x)
        replay()
        assert torch.equal(gpu.download(y), simulated(values))


def test_through_the_test_driver(tmp_path):
    """In a process of its own, because the library path is read at start-up."""
    for name in ("libcuda.so", "libcuda.so.1"):
        (tmp_path / name).symlink_to(Path(os.environ["BITTILE_TEST_DRIVER"]).resolve(strict=True))
    ran = subprocess.run([sys.executable, __file__], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert ran.returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch")
def test_on_a_gpu():
    layer = random_layer(k=4096)
    linear, x = bittile.Linear(layer), tokens(2, 4096).cuda()
    compiled = torch.compile(linear, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        assert torch.equal(compiled(x), linear(x))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = linear(x)
    x.normal_()
    graph.replay()
    assert error(y, x.cpu().float() @ layer.dequantize().T) < 1e-3
    with pytest.raises(bittile.Error, match="is on cpu, but the layer is on cuda"):
        linear(x.cpu())


if __name__ == "__main__":
    torch.manual_seed(0)
    gpu = Torch()
    assert (gpu.device.name, gpu.place) == ("cuda:0", torch.device("cuda:0"))
    views_are_used_in_place_on_the_current_stream(gpu)
    a_graph_sees_new_inputs_and_reloaded_weights(gpu)
    a_graph_outlives_its_layer(gpu)
    one_graph_serves_any_routing(gpu)
