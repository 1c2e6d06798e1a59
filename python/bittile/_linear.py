"""A quantized linear layer as a torch module, and its custom op."""

import os

import torch

from bittile import _native, _ops
from bittile._device import DeviceLike
from bittile._module import DeviceModule, stored_input
from bittile._native import Checkpoint, Layer


class Linear(DeviceModule):
    """`y = quantize(x) @ W.T + bias`, for inference.

    `device` is a CUDA device, `"cpu"` for the simulator, or `"sim:G"` for a simulated GPU of your choice. The default
    is the current GPU, else the simulator. With `batch_invariant`, a row's bits do not depend on the other rows.
    """

    _live: _native.Linear

    def __init__(self, layer: Layer, *, device: DeviceLike = None, batch_invariant: bool = False) -> None:
        if not isinstance(layer, Layer):
            raise TypeError("Linear takes a bittile.Layer; see also Linear.from_checkpoint and Linear.from_float")
        super().__init__(layer.name, layer.dtype, layer.out_dtype, device)
        self.in_features, self.out_features, self.scheme = layer.in_features, layer.out_features, layer.scheme
        self._live = _native.Linear(self._device, layer, batch_invariant)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint | str | os.PathLike[str],
        name: str,
        *,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        device: DeviceLike = None,
        batch_invariant: bool = False,
    ) -> "Linear":
        """The layer `name` of a published checkpoint. The types default to the model's."""
        opened = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        return cls(opened.layer(name).with_types(dtype, out_dtype), device=device, batch_invariant=batch_invariant)

    @classmethod
    def from_float(
        cls, scheme: str, linear: torch.nn.Linear, *, device: DeviceLike = None, batch_invariant: bool = False
    ) -> "Linear":
        """`linear`, quantized by `Layer.quantize`. The default device is that of its weight."""
        layer = Layer.quantize(scheme, linear.weight, bias=linear.bias)
        return cls(layer, device=linear.weight.device if device is None else device, batch_invariant=batch_invariant)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[..., in_features]` of `dtype` to `[..., out_features]` of `out_dtype`."""
        y: torch.Tensor = torch.ops.bittile.linear(x, self._handle, self.out_features, self.out_dtype)
        return y

    def prepare(self, max_rows: int, min_rows: int = 1) -> None:
        """Compiles now what contiguous inputs of these many rows need. Otherwise the first such call does."""
        self._live.prepare(min_rows, max_rows)

    def reload(self, layer: Layer) -> None:
        """Takes new weights at the old addresses, so that captured graphs stay valid. A refusal changes nothing."""
        self._live.reload(self._queue(), layer)

    def reload_tensors(
        self,
        layout: str,
        codes: torch.Tensor,
        scales: torch.Tensor | None = None,
        *,
        zeros: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        global_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        input_scale: float | torch.Tensor | None = None,
        input_zero_point: int | torch.Tensor | None = None,
        input_global_scale: float | torch.Tensor | None = None,
    ) -> None:
        """As `reload`, from tensors on the layer's device, laid out as in a checkpoint. Kernels pack them there.

        `layout` is `compressed-tensors`, `compressed-tensors-padded`, `modelopt`, `gptq`, `gptq_v2`, `gptq_p`, `awq`,
        `mlx` or `gguf`. For `gguf`, `codes` are the blocks as uint8, which hold the scales too.
        A layer whose input is quantized with stored values needs those too, each a number or a tensor of one element.
        """
        tensors = {"codes": codes, "scales": scales, "zeros": zeros, "global_scale": global_scale, "bias": bias}
        tensors["offsets"] = offsets
        stored = stored_input(input_scale, input_zero_point, input_global_scale)
        self._live.reload_tensors(self._queue(), self._new_tensors(layout, tensors) | stored)

    def read_back(self) -> Layer:
        """The layer as the kernels see it, unpacked from the device."""
        return self._live.read_back(self._queue())

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}, on {self._device.name}"


def _linear_shape(x: torch.Tensor, handle: torch.Tensor, out_features: int, out_dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=out_dtype)


def _linear(x: torch.Tensor, handle: torch.Tensor, out_features: int, out_dtype: torch.dtype) -> torch.Tensor:
    module = Linear._of(handle)
    rows, out = module._rows("the input", x), _linear_shape(x, handle, out_features, out_dtype)
    module._live.forward(module._queue(), rows, out.view(rows.size(0), out_features))
    return out


_ops.define("linear", _linear, _linear_shape)
