"""A quantized linear layer as a torch module, and its custom op."""

import os
from typing import cast

import torch

from bittile import _gradients, _ops, _sources
from bittile._device import DeviceLike, resolve, rows_of
from bittile._module import PackedModule, Source
from bittile._native import Checkpoint, Layer
from bittile._sites import site
from bittile._sources import CheckpointTensors


class Linear(PackedModule):
    """`y = quantize(x) @ W.T + bias`. The weights are constants, and `x` has a gradient.

    `device` is a CUDA device, `"cpu"` for the simulator, or `"sim:G"` for a simulated GPU of your choice. The default
    is the current GPU, else the simulator. With `batch_invariant`, a row's bits do not depend on the other rows.
    """

    _KIND = "linear"
    in_features: int
    out_features: int

    def __init__(self, layer: Layer, *, device: DeviceLike = None, batch_invariant: bool = False) -> None:
        if not isinstance(layer, Layer):
            raise TypeError("Linear takes a bittile.Layer; see also Linear.from_checkpoint and Linear.from_float")
        super().__init__(device, batch_invariant)
        self._pack(layer, layer.name, resolve(device)[1])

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

    @classmethod
    def from_tensors(
        cls,
        scheme: str,
        tensors: CheckpointTensors,
        *,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        in_place: bool = False,
        device: DeviceLike = None,
        batch_invariant: bool = False,
    ) -> "Linear":
        """Checks and packs a checkpoint's tensors on the device that holds them. The scales keep their own type.

        `in_features` is needed where a row of codes ends inside a word. With `in_place`, the packed codes, scales and
        zero points overwrite their sources wherever they fit, and live in that storage.
        """
        layer = _sources.placeholder(scheme, tensors, _sources.typical_scale(tensors), in_features, dtype)
        homes = [(tensors, [""])] if in_place else []
        return cls._from_sources(
            layer.with_types(None, out_dtype), "", [Source(tensors)], homes, device, batch_invariant
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[..., in_features]` of `dtype` to `[..., out_features]` of `out_dtype`."""
        if x.dtype is self.dtype and not x.requires_grad:
            return _call(x, self._weights(), self._key, self.out_features, self.out_dtype)
        if x.requires_grad and torch.is_grad_enabled():
            return cast(
                torch.Tensor, _gradients.linear(x, self._weights(), self._key, self.out_features, *self._types(x))
            )
        return self._given(_call(self._taken(x), self._weights(), self._key, self.out_features, self.out_dtype), x)

    def prepare(self, max_rows: int, min_rows: int = 1) -> None:
        """Compiles now what contiguous inputs of these many rows need. Otherwise the first such call does."""
        self._prepare(max_rows, min_rows)

    def reload(self, layer: Layer) -> None:
        """Takes new weights at the old addresses, so that captured graphs stay valid. A refusal changes nothing."""
        with self._changing() as view:
            view.reload(layer)

    def repack(self, tensors: CheckpointTensors) -> None:
        """As `reload`, from tensors on the layer's device. They may lie in the storage of its own weights."""
        self._repack([Source(tensors)])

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
        """`repack`, with the fields of `CheckpointTensors` as arguments."""
        self.repack(
            CheckpointTensors(
                layout,
                codes,
                scales,
                zeros=zeros,
                offsets=offsets,
                global_scale=global_scale,
                bias=bias,
                input_scale=input_scale,
                input_zero_point=input_zero_point,
                input_global_scale=input_global_scale,
            )
        )

    def read_back(self) -> Layer:
        """The layer as the kernels see it, unpacked from the device."""
        return cast(Layer, self._view().read())

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}, on {self._where()}"

    @staticmethod
    def _describe(outline: Layer) -> dict[str, object]:
        names = ("in_features", "out_features", "scheme", "dtype", "out_dtype")
        return {name: getattr(outline, name) for name in names}


def _linear_shape(
    x: torch.Tensor, weights: list[torch.Tensor], key: str, out_features: int, out_dtype: torch.dtype
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=out_dtype)


def _linear(
    x: torch.Tensor, weights: list[torch.Tensor], key: str, out_features: int, out_dtype: torch.dtype
) -> torch.Tensor:
    own = site(key, weights[0].device)
    if (out := own.kernels.linear_of(own.queue(), weights, x, out_features, out_dtype)) is not None:
        return out
    rows, out = rows_of("the input", x, own.place), _linear_shape(x, weights, key, out_features, out_dtype)
    own.kernels.linear(own.queue(), weights, rows, out if out.dim() == 2 else out.view(rows.size(0), out_features))
    return out


_call = _ops.define("linear", _linear, _linear_shape)
