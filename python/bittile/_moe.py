"""A quantized mixture-of-experts block as a torch module, and its custom ops."""

import json
import os
from collections.abc import Sequence
from typing import Any, cast

import torch

from bittile import _gradients, _native, _ops, _sources, _stages
from bittile._device import DeviceLike, resolve, rows_of
from bittile._grouped import GroupedLinear, as_int32
from bittile._module import PackedModule, Source
from bittile._native import Checkpoint, Layer, MoeBlock
from bittile._sites import site
from bittile._sources import CheckpointTensors
from bittile._state import Record, in_block, projection_of


class Moe(PackedModule):
    """A router, its experts and their weighted sum. The options are those of `Linear`.

    Methods name an expert by the router's index, and the shared one by `None`.
    """

    _KIND = "moe"
    hidden_size: int
    num_experts: int
    top_k: int

    def __init__(self, block: MoeBlock, *, device: DeviceLike = None, batch_invariant: bool = False) -> None:
        if not isinstance(block, MoeBlock):
            raise TypeError("Moe takes a bittile.MoeBlock; see also Moe.from_checkpoint")
        super().__init__(device, batch_invariant)
        self._pack(block, block.name, resolve(device)[1])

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
        description: dict[str, object] | None = None,
    ) -> "Moe":
        """The block `name` of a published checkpoint, as from `Checkpoint.moe`. The types default to the model's."""
        opened = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        block = opened.moe(name, description=description)
        return cls(block.with_types(dtype, out_dtype), device=device, batch_invariant=batch_invariant)

    @classmethod
    def from_tensors(
        cls,
        scheme: str,
        gate_up: CheckpointTensors,
        down: CheckpointTensors,
        top_k: int,
        *,
        gated: bool = True,
        interleaved: bool = False,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        in_place: bool = False,
        device: DeviceLike = None,
        batch_invariant: bool = False,
        **options: Any,  # noqa: ANN401
    ) -> "Moe":
        """As `Linear.from_tensors`, for stacked experts: `gate_up` is E x 2I x H, and `down` is E x H x I.

        The gate's outputs come first, or are the even ones if `interleaved`. Unless `gated`, there is only up. The
        `options` are those of `MoeBlock`, without `shared` and `latent`.
        """
        if options.get("shared") is not None or options.get("latent") is not None:
            raise _native.Error("stacked tensors hold only the routed experts; run `shared` and `latent` as layers")
        experts = _experts(gate_up, down, gated, interleaved)
        hidden, inner = _sources.outputs(experts[0]["down"]), _sources.outputs(experts[0]["up"])
        first, last = _sources.typical_scale(gate_up), _sources.typical_scale(down)

        def layer(tensors: CheckpointTensors, scale: float = first, width: int = hidden) -> Layer:
            return _sources.placeholder(scheme, tensors, scale, width, dtype)

        layers = [
            (layer(own["gate"]) if gated else None, layer(own["up"]), layer(own["down"], last, inner))
            for own in experts
        ]
        block = MoeBlock(layers, top_k, **options).with_types(None, out_dtype)
        homes = [(gate_up, ["gate_", "up_"] if gated else ["up_"]), (down, ["down_"])] if in_place else []
        return cls._from_sources(block, block.name, _listed(experts), homes, device, batch_invariant)

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        x_scales: torch.Tensor | None = None,
        counts: torch.Tensor | None = None,
        expected_rows: int | None = None,
    ) -> torch.Tensor:
        """`[..., hidden_size]` of `dtype` to the same shape of `out_dtype`.

        `topk_ids` and `topk_weights`, both `[..., k]`, take the router's place. An id that is out of range, or is
        another rank's, adds nothing. `out` is contiguous, in a 16-bit type or float32. A `workspace` is a contiguous
        tensor of any type, with at least `workspace_bytes`.

        `x_scales`, for a quantized input, and `counts` with `expected_rows`, for a batched one, are as for
        `GroupedLinear`. A quantized input needs `counts` or a routing. The projections then run one by one.
        """
        if x_scales is not None or counts is not None:
            if workspace is not None:
                raise _native.Error("a quantized or batched input takes no `workspace`")
            _ops.expect_no_gradient(out, x, x_scales, topk_weights)
            y = x.new_zeros(x.shape, dtype=self.out_dtype) if out is None else out
            taken, expected = self._taken(x) if x_scales is None else x.detach(), expected_rows
            rest = topk_ids, _detached(topk_weights), counts, _detached(x_scales), -1 if expected is None else expected
            _stages.call(taken, self._weights(), self._key, *rest, y)
            if out is not None:
                return out
            return self._given(y, x) if x_scales is None else _ops.refusing(y, x, x_scales, topk_weights)
        is_routed = topk_ids is not None and topk_weights is not None
        if is_routed and out is None and _ops.needing_gradient(x, topk_weights) is not None:
            return cast(
                torch.Tensor, _gradients.moe(x, self._weights(), self._key, topk_ids, topk_weights, *self._types(x))
            )
        given = self._taken(x), self._weights(), self._key, topk_ids, _detached(topk_weights)
        if out is None and workspace is None:
            return self._given(_call(*given, self.out_dtype), x, topk_weights)
        _ops.expect_no_gradient(out, x, topk_weights)
        y = x.new_empty(x.shape, dtype=self.out_dtype) if out is None else out
        _call_with_out(*given, y, workspace)
        return self._given(y, x, topk_weights) if out is None else out

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The router's choice: int32 ids, best first, and float32 weights, both `[..., top_k]`."""
        ids, weights = _call_router(self._taken(x), self._weights(), self._key, self.top_k)
        return ids, _ops.refusing(weights, x)

    def prepare(self, max_rows: int, min_rows: int = 1) -> None:
        """Compiles now what contiguous inputs of these many tokens need. Otherwise the first such call does."""
        self._prepare(max_rows, min_rows)

    def workspace_bytes(self, max_rows: int) -> int:
        """The workspace that calls of up to these many tokens need. It prepares them."""
        self.prepare(max_rows)
        return self._site().kernels.workspace_bytes(max_rows)

    def projection(self, name: str) -> GroupedLinear:
        """The `gate`, `up` or `down` projection of the experts that it holds, which shares their memory."""
        packing = projection_of(self._record.packing, name)
        grouped = GroupedLinear._empty(self._simulator, self._batch_invariant)
        arrays = grouped._site_of(packing, self.device).shapes
        tensors = [self.get_parameter(in_block(name, own)).detach() for own in arrays]
        grouped._adopt(Record(packing, "", [str(index) for index in range(len(tensors[0]))]), tensors)
        return grouped

    def set_expert_map(self, expert_map: Sequence[int] | torch.Tensor) -> None:
        """Gives the experts that it holds other ids, as `MoeBlock`'s `expert_map` does. Captured graphs follow."""
        with self._changing() as view:
            view.write_map(expert_map.tolist() if isinstance(expert_map, torch.Tensor) else list(expert_map))

    def reload(self, block: MoeBlock) -> None:
        """Takes a new router and new experts at the old addresses. A refusal changes nothing."""
        with self._changing() as view:
            view.reload(block)

    def reload_expert(self, expert: int | None, gate: Layer | None, up: Layer, down: Layer) -> None:
        """As `reload`, for one expert."""
        with self._changing() as view:
            view.reload_expert(expert, (gate, up, down))

    def repack(self, gate_up: CheckpointTensors, down: CheckpointTensors, *, interleaved: bool = False) -> None:
        """As `Linear.repack`, for all the routed experts that it holds, stacked as for `from_tensors`."""
        runs = json.loads(self._record.packing)["outline"]["moe"]["experts"]
        experts = _experts(gate_up, down, runs[0][0]["stored_as"] != "Ungated", interleaved)
        if len(experts) != (held := sum(count for _, count in runs)):
            raise _native.Error(f"the block holds {held} routed experts, not {len(experts)}")
        self._repack(_listed(experts))

    def reload_tensors(
        self,
        expert: int | None,
        projection: str,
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
        """As `Linear.reload_tensors`, for the `gate`, `up` or `down` projection of one expert."""
        tensors = CheckpointTensors(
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
        self._repack([Source(tensors, expert, projection, is_id=True)])

    def read_back(self, expert: int | None) -> tuple[Layer | None, Layer, Layer]:
        """One expert's gate, up and down projections, unpacked from the device. An ungated one's gate is `None`."""
        return self._view().read_expert(expert)

    def extra_repr(self) -> str:
        return f"{self.hidden_size} wide, top {self.top_k} of {self.num_experts}, on {self._where()}"

    @staticmethod
    def _describe(outline: MoeBlock) -> dict[str, object]:
        names = ("hidden_size", "num_experts", "top_k", "dtype", "out_dtype")
        return {name: getattr(outline, name) for name in names}


_Experts = list[dict[str, CheckpointTensors]]


def _experts(gate_up: CheckpointTensors, down: CheckpointTensors, gated: bool, interleaved: bool) -> _Experts:
    """Each expert's projections. The gate comes first, since up may share its input scales."""
    firsts, downs = _sources.experts_of(gate_up), _sources.experts_of(down)
    if len(firsts) != len(downs):
        raise _native.Error(f"`gate_up` has {len(firsts)} experts, but `down` has {len(downs)}")
    if down.parts is not None or gate_up.parts is not None:
        raise _native.Error("the experts of a block have no `parts` besides gate and up")
    names = ("gate", "up", "down") if gated else ("up", "down")
    cut = [_sources.halves(both, interleaved) if gated else [both] for both in firsts]
    return [dict(zip(names, [*first, last], strict=True)) for first, last in zip(cut, downs, strict=True)]


def _listed(experts: _Experts) -> list[Source]:
    return [Source(tensors, at, name) for at, expert in enumerate(experts) for name, tensors in expert.items()]


def _detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _moe_out(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    ids: torch.Tensor | None,
    factors: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
) -> None:
    own, routing = site(key, weights[0].device), None
    if ids is not None and factors is not None:
        ids = as_int32("topk_ids", ids)
        _ops.expect_routing(x, ids, factors)
        routing = rows_of("topk_ids", ids, own.place), rows_of("topk_weights", factors.float(), own.place)
    elif ids is not None or factors is not None:
        raise _native.Error("give both topk_ids and topk_weights, or neither")
    rows = rows_of("the input", x, own.place)
    _ops.expect_output(out, x.shape, own.place)
    if workspace is not None:
        if not workspace.is_contiguous():
            raise _native.Error("the workspace must be contiguous")
        workspace = rows_of("the workspace", workspace.view(-1).view(torch.uint8), own.place)
    own.kernels.moe(own.queue(), weights, rows, routing, out.view(rows.shape), workspace)
    torch.autograd.graph.increment_version(out)


def _moe_shape(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    ids: torch.Tensor | None,
    factors: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _moe(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    ids: torch.Tensor | None,
    factors: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    _moe_out(x, weights, key, ids, factors, out, None)
    return out


def _route_shape(
    x: torch.Tensor, weights: list[torch.Tensor], key: str, top_k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*x.shape[:-1], top_k)
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


def _route(x: torch.Tensor, weights: list[torch.Tensor], key: str, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    own = site(key, weights[0].device)
    rows, (ids, factors) = rows_of("the input", x, own.place), _route_shape(x, weights, key, top_k)
    own.kernels.route(own.queue(), weights, rows, ids.view(-1, top_k), factors.view(-1, top_k))
    return ids, factors


_call = _ops.define("moe", _moe, _moe_shape)
_call_with_out = _ops.define("moe_out", _moe_out, lambda *arguments: None, ["out", "workspace"])
_call_router = _ops.define("route", _route, _route_shape)
