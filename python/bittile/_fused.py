"""A dense layer with its norm and residual as a torch module, and its custom ops."""

import torch

from bittile import _native, _ops
from bittile._device import DeviceLike
from bittile._module import DeviceModule
from bittile._native import FusedLayer


class FusedLinear(DeviceModule):
    """A `FusedLayer` on a device: a linear layer, a gated one or an MLP, with its norm and residual.

    `device` and `batch_invariant` are as for `Linear`. `prefetch` is the module that runs next: where tuning has found
    that it pays, this one asks L2 for the start of its weights.
    """

    _live: _native.FusedLinear

    def __init__(
        self,
        fused: FusedLayer,
        *,
        device: DeviceLike = None,
        batch_invariant: bool = False,
        prefetch: "FusedLinear | None" = None,
    ) -> None:
        if not isinstance(fused, FusedLayer):
            raise TypeError("FusedLinear takes a bittile.FusedLayer")
        first, last = fused.layers[0], fused.layers[-1 if len(fused.layers) == 3 else 0]
        super().__init__(first.name, first.dtype, last.out_dtype, device)
        self.in_features, self.out_features, self.residual = first.in_features, last.out_features, fused.residual
        following = None if prefetch is None else prefetch._live
        self._live = _native.FusedLinear(self._device, fused, batch_invariant, following)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """`[..., in_features]` to `[..., out_features]`. `x` is added to a residual that comes before the layer."""
        is_changed = residual is not None and self.residual in ("before", "around")
        op = torch.ops.bittile.fused_in_place if is_changed else torch.ops.bittile.fused
        y: torch.Tensor = op(x, residual, self._handle, self.out_features, self.out_dtype)
        return y

    def prepare(self, max_rows: int, min_rows: int = 1) -> None:
        """Compiles now what contiguous inputs of these many rows need. Otherwise the first such call does."""
        self._live.prepare(min_rows, max_rows)

    def reload(self, fused: FusedLayer) -> None:
        """Takes new weights at the old addresses, so that captured graphs stay valid. A refusal changes nothing."""
        self._live.reload(self._queue(), fused)

    def read_back(self) -> FusedLayer:
        """The layer as the kernels see it, unpacked from the device."""
        return self._live.read_back(self._queue())

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, on {self._device.name}"


def _fused_shape(
    x: torch.Tensor, residual: torch.Tensor | None, handle: torch.Tensor, out_features: int, out_dtype: torch.dtype
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=out_dtype)


def _fused(
    x: torch.Tensor, residual: torch.Tensor | None, handle: torch.Tensor, out_features: int, out_dtype: torch.dtype
) -> torch.Tensor:
    module = FusedLinear._of(handle)
    # Rows pair up once flattened, so other leading axes would give a token another's residual.
    if residual is not None and residual.shape[:-1] != x.shape[:-1]:
        raise _native.Error(f"the residual is {list(residual.shape)}, but the input is {list(x.shape)}")
    rows, out = module._rows("the input", x), _fused_shape(x, residual, handle, out_features, out_dtype)
    sums = None if residual is None else module._rows("the residual", residual)
    if sums is not None and module._device.is_simulated:
        sums = sums.contiguous()
    module._live.forward(module._queue(), rows, sums, out.view(rows.size(0), out_features))
    is_changed = module.residual != "after"
    if is_changed and residual is not None and sums is not None and sums.data_ptr() != residual.data_ptr():
        residual.copy_(sums.view(residual.shape))
    return out


_ops.define("fused", _fused, _fused_shape)
# An op that changes an argument cannot have a backward of its own. torch's refuses when it runs.
torch.library.custom_op("bittile::fused_in_place", _fused, mutates_args=("residual",)).register_fake(_fused_shape)
