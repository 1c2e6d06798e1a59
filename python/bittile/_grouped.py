"""A grouped GEMM over a stack of experts as a torch module, and its custom op."""

from collections.abc import Sequence
from typing import cast

import torch

from bittile import _native, _ops, _sources
from bittile._device import DeviceLike, resolve, rows_of
from bittile._module import PackedModule, Source
from bittile._native import Layer
from bittile._sites import site
from bittile._sources import CheckpointTensors


class GroupedLinear(PackedModule):
    """`y = quantize(x) @ W[e].T + bias[e]`, with an expert `e` for each row. The options are those of `Linear`."""

    _KIND = "grouped"
    num_experts: int
    in_features: int
    out_features: int

    def __init__(self, experts: Sequence[Layer], *, device: DeviceLike = None, batch_invariant: bool = False) -> None:
        if not isinstance(experts, Sequence) or not all(isinstance(layer, Layer) for layer in experts):
            raise TypeError("GroupedLinear takes a sequence of bittile.Layer")
        super().__init__(device, batch_invariant)
        self._pack(list(experts), "", resolve(device)[1])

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
    ) -> "GroupedLinear":
        """As `Linear.from_tensors`, for tensors whose first axis is the experts."""
        experts, scale = _sources.experts_of(tensors), _sources.typical_scale(tensors)
        layers = [_sources.placeholder(scheme, own, scale, in_features, dtype) for own in experts]
        outline = [layer.with_types(None, out_dtype) for layer in layers]
        sources, homes = [Source(own, at) for at, own in enumerate(experts)], [(tensors, [""])] if in_place else []
        return cls._from_sources(outline, "", sources, homes, device, batch_invariant)

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        offsets: torch.Tensor | None = None,
        counts: torch.Tensor | None = None,
        expected_rows: int | None = None,
        x_scales: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One of three arguments gives each row its expert. They stay on the device, so one graph serves any values.

        - `topk_ids`, `[M, k]`: the output is `[M, k, N]`, times any `topk_weights`. `x` is `[M, K]` or `[M, k, K]`.
        - `offsets`, `[E + 1]`: expert `e` has the rows of `x` from `offsets[e]` up to `offsets[e + 1]`.
        - `counts`, `[E]`: `x` is `[E, T, K]`, and expert `e` has its first `counts[e]` rows. `expected_rows`, about
          their sum, only chooses the tiling.

        With `x_scales`, `x` is already quantized as the scheme says. They are float32: one value, or one for each row
        or each group of a row. Rows of no expert are zero, or in `out` keep their values.
        """
        given = [own for own in (topk_ids, offsets, counts) if own is not None]
        if len(given) != 1 or topk_weights is not None and topk_ids is None:
            raise _native.Error("give one of topk_ids, offsets and counts, and topk_weights only with topk_ids")
        kind = "ids" if topk_ids is not None else "offsets" if offsets is not None else "counts"
        shape = (*(x.shape[:-1] if topk_ids is None else topk_ids.shape), self.out_features)
        _ops.expect_no_gradient(out, x, x_scales, topk_weights)
        y = x.new_zeros(shape, dtype=self.out_dtype) if out is None else out
        taken = self._taken(x) if x_scales is None else x
        factors = None if topk_weights is None else topk_weights.detach()
        rest = kind, given[0], factors, x_scales, -1 if expected_rows is None else expected_rows
        _call(taken, self._weights(), self._key, *rest, y)
        if out is not None:
            return out
        return self._given(y, x, topk_weights) if x_scales is None else _ops.refusing(y, x, x_scales, topk_weights)

    def reload(self, experts: Sequence[Layer]) -> None:
        """Takes new weights at the old addresses, so that captured graphs stay valid. A refusal changes nothing."""
        with self._changing() as view:
            view.reload(list(experts))

    def repack(self, tensors: CheckpointTensors) -> None:
        """As `Linear.repack`, for all the experts."""
        experts = _sources.experts_of(tensors)
        if len(experts) != self.num_experts:
            raise _native.Error(f"the stack has {self.num_experts} experts, not {len(experts)}")
        self._repack([Source(own, at) for at, own in enumerate(experts)])

    def read_back(self) -> list[Layer]:
        """The experts as the kernels see them, unpacked from the device."""
        return cast(list[Layer], self._view().read())

    def extra_repr(self) -> str:
        return f"{self.num_experts} x {self.in_features} -> {self.out_features}, {self.scheme}, on {self._where()}"

    @staticmethod
    def _describe(outline: list[Layer]) -> dict[str, object]:
        names = ("in_features", "out_features", "scheme", "dtype", "out_dtype")
        return {name: getattr(outline[0], name) for name in names} | {"num_experts": len(outline)}


def as_int32(what: str, indices: torch.Tensor) -> torch.Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise _native.Error(f"{what} must be int32 or int64, not {indices.dtype}")
    # A value beyond 32 bits must stay out of range, not wrap into it.
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int()


def grouped(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    kind: str,
    groups: torch.Tensor,
    factors: torch.Tensor | None,
    x_scales: torch.Tensor | None,
    expected_rows: int,
    out: torch.Tensor,
) -> None:
    own, leading = site(key, weights[0].device), x.shape[:-1]
    # Rows pair up once flattened, so other leading axes would give a row another's expert.
    if kind == "ids":
        fits = groups.dim() > 1 and leading in (groups.shape, groups.shape[:-1], (groups.numel(),))
        fits = fits and (factors is None or factors.shape == groups.shape)
    else:
        fits = groups.dim() == 1 and (kind == "offsets" or x.dim() == 3 and len(x) == len(groups))
    if not fits:
        shapes = " and ".join(str(list(tensor.shape)) for tensor in (groups, factors) if tensor is not None)
        raise _native.Error(f"{kind} of the shape {shapes} do not fit an input of {list(x.shape)}")
    _ops.expect_output(out, (*(groups.shape if kind == "ids" else leading), out.size(-1)), own.place)
    rows = rows_of("the input", x, own.place)
    if x_scales is not None:
        if x_scales.numel() == 1:
            x_scales = x_scales.reshape(1).expand(*leading, 1)
        if x_scales.shape[:-1] != leading:
            raise _native.Error(f"x_scales is {list(x_scales.shape)}, but the input is {list(x.shape)}")
        x_scales = rows_of("x_scales", x_scales, own.place)
    bounds = rows_of(kind, as_int32(kind, groups), own.place)
    factors = None if factors is None else rows_of("topk_weights", factors.float(), own.place)
    grouping = kind, bounds, factors, len(rows) if expected_rows < 0 else expected_rows
    own.kernels.grouped(own.queue(), weights, (rows, x_scales), grouping, out.flatten(0, -2), None)
    torch.autograd.graph.increment_version(out)


_call = _ops.define("grouped", grouped, lambda *arguments: None, ["out"])
