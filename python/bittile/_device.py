"""Which of bittile's devices stands behind a torch device, and torch's current stream on it."""

import functools

import torch

from bittile import _native

DeviceLike = torch.device | str | int | None

_open = functools.cache(_native.Device)


def resolve(device: DeviceLike) -> tuple[_native.Device, torch.device]:
    """The device that runs the kernels, and the one that its tensors are on."""
    if isinstance(device, str) and device.lower().startswith("sim:"):
        return _open(device.lower()), torch.device("cpu")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type == "cpu":
        return resolve("sim:a100")
    if place.type != "cuda":
        raise _native.Error(f"cannot run on {place}; use cuda, cuda:N, cpu or sim:G")
    if not torch.cuda.is_available():
        raise _native.Error(f'cannot run on {place}: torch sees no GPU. device="cpu" runs on the simulator')
    index = torch.cuda.current_device() if place.index is None else place.index
    return _open(f"cuda:{index}"), torch.device("cuda", index)


def current_queue(device: _native.Device, place: torch.device) -> _native.Queue:
    if device.is_simulated:
        return device.queue(0, False)
    # What torch's own compiled code calls. `torch.cuda.current_stream` builds an object, which costs microseconds.
    return device.queue(torch._C._cuda_getCurrentRawStream(place.index), torch.cuda.is_current_stream_capturing())


def rows_of(what: str, tensor: torch.Tensor, place: torch.device) -> torch.Tensor:
    """The tensor as a matrix whose rows are runs of memory. It is a view wherever one is possible."""
    if tensor.device != place:
        raise _native.Error(f"{what} is on {tensor.device}, but the layer is on {place}")
    if tensor.dim() != 2:
        tensor = tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.reshape(1, tensor.numel())
    if tensor.is_contiguous() or tensor.stride(1) == 1 and tensor.stride(0) >= tensor.size(1):
        return tensor
    return tensor.contiguous()
