"""The host's time for one call of a bittile layer, beside that of torch's own.

Both check their arguments, allocate an output and start a product of one row. With a GPU, both queue real kernels.
Without one, set BITTILE_TEST_DRIVER_NULL=true and put the test driver on the library path as libcuda.so.1. Then
bittile's launches do nothing, and torch multiplies by 8 x 8 floats on one thread. Neither pays the driver.
"""

import timeit
from collections.abc import Callable
from unittest import mock

import torch

import bittile
from bittile import _native, _sites

CALLS = 100


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=CALLS, repeat=200)) / CALLS * 1e6


def launch_cpu_tensors_on_the_test_driver(module: bittile.Linear) -> None:
    own = _sites.site(module._key, module.device)
    own.device = _native.Device("cuda:0")
    own.kernels = _native.Kernels(own.device, -1, module._record.packing, False)
    mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, create=True).start()
    mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False).start()


def main() -> None:
    ours = bittile.Linear(bittile.Layer.quantize("W4A16", torch.randn(256, 256).half()))
    x = torch.randn(1, 256).half().to(ours.device)
    if x.is_cuda:
        theirs, rows = torch.nn.Linear(256, 256, bias=False).to(x), x
    else:
        torch.set_num_threads(1)
        theirs, rows = torch.nn.Linear(8, 8, bias=False), torch.randn(1, 8)
        launch_cpu_tensors_on_the_test_driver(ours)
    weight, arguments = theirs.weight, (x, ours._weights(), ours._key, 256, torch.float16)
    op, built_in = torch.ops.bittile.linear.default, torch.ops.aten.linear.default
    pairs = {
        "module": (lambda: ours(x), lambda: theirs(rows)),
        "forward": (lambda: ours.forward(x), lambda: theirs.forward(rows)),
        # As compiled graphs call them, through the dispatcher.
        "op": (lambda: op(*arguments), lambda: built_in(rows, weight)),
    }
    with torch.inference_mode():
        for name, calls in pairs.items():
            own, other = map(microseconds, calls)
            print(f"{name}: bittile {own:.1f} us, torch {other:.1f} us, ratio {own / other:.1f}")


if __name__ == "__main__":
    main()
