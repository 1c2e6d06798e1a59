"""A dense layer with its norm and residual as a torch module, and its custom ops."""

from collections.abc import Callable
from typing import Any, cast

import torch

from bittile import _native, _ops, _sources
from bittile._device import DeviceLike, resolve, rows_of
from bittile._module import PackedModule, Source
from bittile._native import FusedLayer
from bittile._sites import site
from bittile._sources import CheckpointTensors


class FusedLinear(PackedModule):
    """A `FusedLayer` on a device: a linear layer, a gated one or an MLP, with its norm and residual.

    `device` and `batch_invariant` are as for `Linear`. `prefetch` is the module that runs next: where tuning has found
    that it pays, this one asks L2 for the start of its weights.
    """

    _KIND = "fused"
    in_features: int
    out_features: int
    residual: str | None
    # The next module's codes, in a tuple so that they are no parameter of this one.
    _following: tuple[torch.Tensor, ...] = ()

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
        super().__init__(device, batch_invariant)
        self._pack(fused, fused.layers[0].name, resolve(device)[1])
        if prefetch is not None:
            if prefetch._where() != self._where():
                raise _native.Error(f"the next weights are on {prefetch._where()}, not on {self._where()}")
            self._following = (prefetch._weights()[0],)

    @classmethod
    def from_tensors(
        cls,
        scheme: str,
        layer: CheckpointTensors,
        up: CheckpointTensors | None = None,
        down: CheckpointTensors | None = None,
        *,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
        in_place: bool = False,
        device: DeviceLike = None,
        batch_invariant: bool = False,
        **options: Any,  # noqa: ANN401
    ) -> "FusedLinear":
        """As `Linear.from_tensors`, for each projection. The `options` are those of `FusedLayer`."""
        given, widths = (layer, up, down), (in_features, in_features, _sources.outputs(layer))
        first, *others = (
            None if own is None else _sources.placeholder(scheme, own, _sources.typical_scale(own), width, dtype)
            for own, width in zip(given, widths, strict=True)
        )
        outline, sources = FusedLayer(cast(_native.Layer, first), *others, **options), _in_order(*given)
        prefixes = [""] if up is None else ["gate_", "up_", "down_"]
        homes = [(source.tensors, [prefix]) for source, prefix in zip(sources, prefixes, strict=False) if in_place]
        return cls._from_sources(outline, "", sources, homes, device, batch_invariant)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """`[..., in_features]` to `[..., out_features]`. `x` is added to a residual that comes before the layer."""
        weights = self._weights()
        if self._following and self._following[0].device == x.device:
            weights.append(self._following[0])
        rest = self._key, self.out_features, self.out_dtype
        if residual is None or self.residual not in ("before", "around"):
            added = None if residual is None else self._taken(residual)
            return self._given(_fused(self._taken(x), weights, added, *rest), x, residual)
        followed = _ops.needing_gradient(x, residual)
        sums = residual if followed is None else residual.detach().clone()
        y = _fused_in_place(self._taken(x), weights, sums, *rest)
        if followed is not None:
            residual.copy_(_ops.without_gradient(sums, followed))
        return self._given(y, x, residual)

    def prepare(self, max_rows: int, min_rows: int = 1) -> None:
        """Compiles now what contiguous inputs of these many rows need. Otherwise the first such call does."""
        self._prepare(max_rows, min_rows)

    def reload(self, fused: FusedLayer) -> None:
        """Takes new weights at the old addresses, so that captured graphs stay valid. A refusal changes nothing."""
        with self._changing() as view:
            view.reload(fused)

    def repack(
        self, layer: CheckpointTensors, up: CheckpointTensors | None = None, down: CheckpointTensors | None = None
    ) -> None:
        """As `Linear.repack`, for every projection. The norm stays."""
        self._repack(_in_order(layer, up, down))

    def read_back(self) -> FusedLayer:
        """The layer as the kernels see it, unpacked from the device."""
        return cast(FusedLayer, self._view().read())

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, on {self._where()}"

    def _notice(self) -> None:
        if self.device.type == "cuda":
            following = [codes for codes in self._following if codes.device == self.device]
            self._site().kernels.notice(self._site().queue(), self._weights() + following)

    @staticmethod
    def _describe(outline: FusedLayer) -> dict[str, object]:
        first, last = outline.layers[0], outline.layers[-1 if len(outline.layers) == 3 else 0]
        inputs = {"in_features": first.in_features, "dtype": first.dtype, "scheme": first.scheme}
        return inputs | {"out_features": last.out_features, "out_dtype": last.out_dtype, "residual": outline.residual}


def _in_order(*projections: CheckpointTensors | None) -> list[Source]:
    return [Source(own, at) for at, own in enumerate(projections) if own is not None]


def _fused_shape(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    residual: torch.Tensor | None,
    key: str,
    out_features: int,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=out_dtype)


def _define(name: str, is_changed: bool) -> Callable[..., torch.Tensor]:
    def run(
        x: torch.Tensor,
        weights: list[torch.Tensor],
        residual: torch.Tensor | None,
        key: str,
        out_features: int,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        own = site(key, weights[0].device)
        # Rows pair up once flattened, so other leading axes would give a token another's residual.
        if residual is not None and residual.shape[:-1] != x.shape[:-1]:
            raise _native.Error(f"the residual is {list(residual.shape)}, but the input is {list(x.shape)}")
        rows, out = rows_of("the input", x, own.place), _fused_shape(x, weights, None, key, out_features, out_dtype)
        sums = None if residual is None else rows_of("the residual", residual, own.place)
        if sums is not None and own.device.is_simulated:
            sums = sums.contiguous()
        own.kernels.fused(own.queue(), weights, rows, sums, is_changed, out.view(rows.size(0), out_features))
        if is_changed and residual is not None and sums is not None:
            if sums.data_ptr() != residual.data_ptr():
                residual.copy_(sums.view(residual.shape))
            torch.autograd.graph.increment_version(residual)
        return out

    return _ops.define(name, run, _fused_shape, ["residual"] if is_changed else [])


_fused = _define("fused", False)
_fused_in_place = _define("fused_in_place", True)
