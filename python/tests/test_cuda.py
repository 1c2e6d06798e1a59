"""The GPU path. A CPU build of torch has no GPU tensors, so stand-ins for them live in the test driver's memory."""

import copy
import ctypes
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import error, random_expert, random_layer, tokens

import bittile
from bittile import _device, _native, _sources
from bittile._sites import key_of, site

GLOBAL_CAPTURE, NON_BLOCKING = 0, 1


class Storage:
    pass


class Packed:
    """A parameter of bytes."""

    __class__ = torch.nn.Parameter

    def __init__(self, gpu, nbytes):
        self.data_ptr, self.nbytes = gpu.empty((1, nbytes), torch.uint8).data_ptr, nbytes
        self._version, self.storage = 0, Storage()

    def get_device(self):
        return 0

    def is_contiguous(self):
        return True

    def untyped_storage(self):
        return self.storage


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
            is_current_stream_capturing=lambda: self.capturing,
        ).start()
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: self.stream, create=True).start()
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

    def pack(self, host, blank=False):
        """The kernels, and the tensors that they take."""
        packing, _, weights = _native.pack(self.queue(), host, False, lambda size: Packed(self, size), blank, False)
        return site(key_of("", False, packing), self.place).kernels, weights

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

    def free_memory(self):
        return self.make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_uint64()))

    def capture(self, work, stream=None):
        """On a stream that nothing has run on, as `torch.cuda.graph` does. Returns a function that replays."""
        usual, self.stream, self.capturing = self.stream, stream or self.new_stream(), True
        self.call("cuStreamBeginCapture_v2", self.stream, GLOBAL_CAPTURE)
        work()
        graph = ctypes.c_uint64()
        self.call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        executable = self.make("cuGraphInstantiateWithFlags", graph, 0)
        self.stream, self.capturing = usual, False
        return lambda: self.call("cuGraphLaunch", executable, self.stream)


def views_are_used_in_place_on_the_current_stream(gpu):
    layer, wide = random_layer(), tokens(3, 300)
    (kernels, weights), y = gpu.pack(layer), gpu.empty((3, 64), torch.float16)
    # The driver runs queued work as late as it may, so any other stream would miss these uploads.
    for stream, first in [(gpu.new_stream(), 0), (0, 1)]:
        gpu.stream = stream
        x = gpu.view(gpu.upload(wide).data_ptr() + 2 * first, (3, 256), 300, torch.float16)
        kernels.linear(gpu.queue(), weights, x, y)
        assert error(gpu.download(y), wide[:, first : first + 256].float() @ layer.dequantize().T) < 1e-3


def a_graph_sees_new_inputs_and_reloaded_weights(gpu):
    kernels, weights = gpu.pack(random_layer(k=4096))
    x, y = gpu.empty((2, 4096), torch.float16), gpu.empty((2, 64), torch.float16)
    kernels.prepare(1, 2)
    unprepared, used = (gpu.empty((100, 4096), torch.float16), gpu.empty((100, 64), torch.float16)), gpu.free

    def work():
        with pytest.raises(bittile.Error, match="not prepared"):
            kernels.linear(gpu.queue(), weights, *unprepared)
        kernels.linear(gpu.queue(), weights, x, y)

    replay = gpu.capture(work)
    assert gpu.free > used, "this shape should split K, which needs a workspace and the new stream's counters"
    for _ in range(2):
        layer, values = random_layer(k=4096), tokens(2, 4096)
        kernels.view(gpu.queue(), weights, []).reload(layer)
        gpu.upload(values, x)
        replay()
        assert error(gpu.download(y), values.float() @ layer.dequantize().T) < 1e-3


def a_graph_outlives_its_layer(gpu):
    layer, values = random_layer(k=4096), tokens(2, 4096)
    kernels, weights = gpu.pack(layer)
    kernels.prepare(1, 2)
    x, y = gpu.upload(values), gpu.empty((2, 64), torch.float16)
    replay = gpu.capture(lambda: kernels.linear(gpu.queue(), weights, x, y))
    storages = [weakref.ref(tensor.storage) for tensor in weights]
    weights.clear()
    assert all(storage() is not None for storage in storages)
    replay()
    assert error(gpu.download(y), values.float() @ layer.dequantize().T) < 1e-3


def only_settled_weights_in_a_graph_are_fetched_early(gpu):
    (kernels, weights), x, y = gpu.pack(random_layer()), gpu.upload(tokens(1, 256)), gpu.empty((1, 64), torch.float16)

    def early_starts():
        before = gpu.driver.bittileTestDriverEarlyStarts()
        kernels.linear(gpu.queue(), weights, x, y)
        return gpu.driver.bittileTestDriverEarlyStarts() - before

    def work():
        assert early_starts() == 1
        weights[1]._version += 1
        assert [early_starts(), early_starts()] == [0, 1]

    assert [early_starts(), early_starts()] == [0, 0]
    gpu.capture(work)


def tensors_are_packed_where_they_lie(gpu):
    codes, scales, x = torch.randint(-8, 8, (64, 256)).char(), torch.rand(64, 2).half(), tokens(2, 256)
    tensors = bittile.CheckpointTensors("compressed-tensors", codes, scales)
    kernels, weights = gpu.pack(_sources.placeholder("W4A16", tensors, 1.0, None, None), blank=True)
    given = _sources.arguments(tensors, codes.device) | {"codes": gpu.upload(codes), "scales": gpu.upload(scales)}
    kernels.view(gpu.queue(), weights, []).repack(gpu.queue(), [((0, None, False), given)])
    y = gpu.empty((2, 64), torch.float16)
    kernels.linear(gpu.queue(), weights, gpu.upload(x), y)
    assert error(gpu.download(y), x.float() @ (codes * scales.float().repeat_interleave(128, 1)).T) < 1e-3


def a_gradient_is_computed_where_it_lies(gpu):
    layer, dy = random_layer(), tokens(2, 64)
    (kernels, weights), dx = gpu.pack(layer), gpu.empty((2, 256), torch.float32)
    kernels.linear_backward(gpu.queue(), weights, gpu.upload(dy), dx)
    assert error(gpu.download(dx), dy.float() @ layer.dequantize()) < 1e-3


def one_graph_serves_any_routing(gpu):
    block = bittile.MoeBlock([random_expert() for _ in range(4)], 2, router=torch.randn(4, 128))
    (kernels, weights), simulated = gpu.pack(block), bittile.Moe(block, device="sim:h100")
    x, y = gpu.upload(tokens(3, 128)), gpu.empty((3, 128), torch.float16)
    kernels.moe(gpu.queue(), weights, x, None, y, None)
    replay = gpu.capture(lambda: kernels.moe(gpu.queue(), weights, x, None, y, None))
    for values in tokens(2, 3, 128):
        gpu.upload(values, x)
        replay()
        assert torch.equal(gpu.download(y), simulated(values))


def graphs_that_take_turns_share_their_counters(gpu):
    layer, values = random_layer(k=4096), tokens(2, 4096)
    (kernels, weights), x, y = gpu.pack(layer), gpu.upload(values), gpu.empty((2, 64), torch.float16)
    kernels.prepare(1, 2)

    def memory_of_three_graphs():
        before, stream = gpu.free_memory(), gpu.new_stream()
        replays = [gpu.capture(lambda: kernels.linear(gpu.queue(), weights, x, y), stream) for _ in range(3)]
        for replay in replays:
            gpu.upload(torch.zeros(2, 64).half(), y)
            replay()
            assert error(gpu.download(y), values.float() @ layer.dequantize().T) < 1e-3
        return before - gpu.free_memory()

    assert memory_of_three_graphs() == 3 << 18
    _native.graphs_take_turns()
    assert memory_of_three_graphs() == 1 << 18


# An H100 starts kernels early, and sums the slices of K in a cluster, which takes no counters.
CASES = {
    "a100": [
        views_are_used_in_place_on_the_current_stream,
        a_graph_sees_new_inputs_and_reloaded_weights,
        a_graph_outlives_its_layer,
        graphs_that_take_turns_share_their_counters,
    ],
    "h100": [
        only_settled_weights_in_a_graph_are_fetched_early,
        tensors_are_packed_where_they_lie,
        a_gradient_is_computed_where_it_lies,
        one_graph_serves_any_routing,
    ],
}


@pytest.mark.parametrize("gpu", CASES)
def test_through_the_test_driver(gpu, tmp_path):
    """In a process of its own, because the library path is read at start-up."""
    for name in ("libcuda.so", "libcuda.so.1"):
        (tmp_path / name).symlink_to(Path(os.environ["BITTILE_TEST_DRIVER"]).resolve(strict=True))
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "BITTILE_TEST_DRIVER_GPU": gpu}
    ran = subprocess.run([sys.executable, __file__], env=os.environ | environment)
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
    on_the_cpu = copy.deepcopy(linear).cpu()
    assert error(on_the_cpu(x.cpu()), y.cpu()) < 1e-3
    assert torch.equal(on_the_cpu.cuda()(x), y)


if __name__ == "__main__":
    torch.manual_seed(0)
    gpu = Torch()
    assert (gpu.device.name, gpu.place) == ("cuda:0", torch.device("cuda:0"))
    for case in CASES[os.environ["BITTILE_TEST_DRIVER_GPU"]]:
        case(gpu)
