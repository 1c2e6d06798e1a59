"""What `Linear` and `Moe` share: a place on one device, and the way from a custom op back to the module."""

import weakref
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from bittile import _native
from bittile._device import DeviceLike, current_queue, resolve

_M = TypeVar("_M", bound="DeviceModule")

_modules: weakref.WeakValueDictionary[tuple[torch.device, int], "DeviceModule"] = weakref.WeakValueDictionary()


def stored_input(
    scale: float | torch.Tensor | None, zero_point: int | torch.Tensor | None, global_scale: float | torch.Tensor | None
) -> dict[str, object]:
    """A reload's values for the input, as numbers."""
    given = {"input_scale": scale, "input_zero_point": zero_point, "input_global_scale": global_scale}
    for name, value in given.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise _native.Error(f"`{name}` must be one value, not a tensor of the shape {list(value.shape)}")
    return {name: value.item() if isinstance(value, torch.Tensor) else value for name, value in given.items()}


class DeviceModule(torch.nn.Module):
    """A module whose packed weights belong to bittile, not to torch.

    An op names its module by the address of `_handle`, a small buffer. Unlike a number, a buffer is an input of
    the traced graph, so one compiled block serves every layer of the same shape.
    """

    _handle: torch.Tensor
    _live: _native.Linear | _native.FusedLinear | _native.Moe

    def __init__(self, name: str, dtype: torch.dtype, out_dtype: torch.dtype, device: DeviceLike) -> None:
        super().__init__()
        self.name, self.dtype, self.out_dtype = name, dtype, out_dtype
        self._device, self.device = resolve(device)
        # Inductor would replace a constant that is tiny, or all of one value, by code that makes a copy of it.
        self.register_buffer("_handle", torch.arange(16, dtype=torch.uint8, device=self.device), persistent=False)
        _modules[self.device, self._handle.data_ptr()] = self

    @classmethod
    def _of(cls: type[_M], handle: torch.Tensor) -> _M:
        module = _modules.get((handle.device, handle.data_ptr()))
        if not isinstance(module, cls):
            raise _native.Error(f"this graph's bittile.{cls.__name__} no longer exists, or is in another process")
        return module

    def _queue(self) -> _native.Queue:
        return current_queue(self._device, self.device)

    def _rows(self, what: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as a matrix whose rows are runs of memory. It is a view wherever one is possible."""
        if tensor.device != self.device:
            raise _native.Error(f"{what} is on {tensor.device}, but the layer is on {self.device}")
        rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.reshape(1, tensor.numel())
        return rows if rows.stride(1) == 1 and rows.stride(0) >= rows.size(1) else rows.contiguous()

    def _new_tensors(self, layout: str, tensors: dict[str, torch.Tensor | None]) -> dict[str, object]:
        rows = {name: None if tensor is None else self._rows(f"`{name}`", tensor) for name, tensor in tensors.items()}
        if (global_scale := rows["global_scale"]) is not None:
            rows["global_scale"] = global_scale.reshape(-1, 1)
        return {"layout": layout, **rows}

    def _apply(self: _M, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> _M:
        """Behind `to`, `cuda` and the like. Casts leave a quantized layer as it is, and a move is refused."""
        if (target := fn(self._handle.clone()).device) != self.device:
            raise _native.Error(f"the weights are packed for {self.device}; load the layer with device='{target}'")
        return self

    def __getstate__(self) -> NoReturn:
        raise _native.Error("a bittile layer cannot be copied or pickled; load it again")
