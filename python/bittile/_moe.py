"""A quantized mixture-of-experts block as a torch module, and its custom ops."""

import os

import torch

from bittile import _native, _ops
from bittile._device import DeviceLike
from bittile._module import DeviceModule, stored_input
from bittile._native import Checkpoint, Layer, MoeBlock


class Moe(DeviceModule):
    """A router, its experts and their weighted sum, for inference. The options are those of `Linear`.

    Methods name an expert by the router's index, and the shared one by `None`.
    """

    _live: _native.Moe

    def __init__(self, block: MoeBlock, *, device: DeviceLike = None, batch_invariant: bool = False) -> None:
        if not isinstance(block, MoeBlock):
            raise TypeError("Moe takes a bittile.MoeBlock; see also Moe.from_checkpoint")
        super().__init__(block.name, block.dtype, block.out_dtype, device)
        self.hidden_size, self.num_experts, self.top_k = block.hidden_size, block.num_experts, block.top_k
        self._live = _native.Moe(self._device, block, batch_invariant)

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

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor | None = None, topk_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`[..., hidden_size]` of `dtype` to the same shape of `out_dtype`.

        `topk_ids` and `topk_weights`, both `[..., k]`, take the router's place. An id that is out of range, or is
        another rank's, adds nothing.
        """
        y: torch.Tensor = torch.ops.bittile.moe(x, self._handle, topk_ids, topk_weights, self.out_dtype)
        return y

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The router's choice: int32 ids, best first, and float32 weights, both `[..., top_k]`."""
        ids, weights = torch.ops.bittile.route(x, self._handle, self.top_k)
        return ids, weights

    def prepare(self, max_rows: int, min_rows: int = 1) -> None:
        """Compiles now what contiguous inputs of these many tokens need. Otherwise the first such call does."""
        self._live.prepare(min_rows, max_rows)

    def reload(self, block: MoeBlock) -> None:
        """Takes a new router and new experts at the old addresses. A refusal changes nothing."""
        self._live.reload(self._queue(), block)

    def reload_expert(self, expert: int | None, gate: Layer | None, up: Layer, down: Layer) -> None:
        """As `reload`, for one expert."""
        self._live.reload_expert(self._queue(), expert, (gate, up, down))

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
        tensors = {"codes": codes, "scales": scales, "zeros": zeros, "global_scale": global_scale, "bias": bias}
        tensors["offsets"] = offsets
        stored = stored_input(input_scale, input_zero_point, input_global_scale)
        self._live.reload_tensors(self._queue(), expert, projection, self._new_tensors(layout, tensors) | stored)

    def read_back(self, expert: int | None) -> tuple[Layer | None, Layer, Layer]:
        """One expert's gate, up and down projections, unpacked from the device. An ungated one's gate is `None`."""
        return self._live.read_back(self._queue(), expert)

    def extra_repr(self) -> str:
        return f"{self.hidden_size} wide, top {self.top_k} of {self.num_experts}, on {self._device.name}"


def _moe_shape(
    x: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _moe(
    x: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    module, routing = Moe._of(handle), None
    if ids is not None and weights is not None:
        if ids.dtype not in (torch.int32, torch.int64):
            raise _native.Error(f"topk_ids must be int32 or int64, not {ids.dtype}")
        # Rows pair up once flattened, so other leading axes would give a token another's experts.
        if ids.shape != weights.shape or ids.shape[:-1] not in (x.shape[:-1], (x.shape[:-1].numel(),)):
            shapes = f"topk_ids is {list(ids.shape)} and topk_weights is {list(weights.shape)}"
            raise _native.Error(f"{shapes}, but both need one row for each token of the input, {list(x.shape)}")
        # An id beyond 32 bits must stay out of range, not wrap into it.
        ids = ids if ids.dtype == torch.int32 else ids.clamp(-1, module.num_experts).int()
        routing = module._rows("topk_ids", ids), module._rows("topk_weights", weights.float())
    elif ids is not None or weights is not None:
        raise _native.Error("give both topk_ids and topk_weights, or neither")
    rows, out = module._rows("the input", x), _moe_shape(x, handle, ids, weights, dtype)
    module._live.forward(module._queue(), rows, routing, out.view(rows.shape))
    return out


def _route_shape(x: torch.Tensor, handle: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*x.shape[:-1], top_k)
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


def _route(x: torch.Tensor, handle: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    module = Moe._of(handle)
    rows, (ids, weights) = module._rows("the input", x), _route_shape(x, handle, top_k)
    module._live.route(module._queue(), rows, ids.view(-1, top_k), weights.view(-1, top_k))
    return ids, weights


_ops.define("moe", _moe, _moe_shape)
_ops.define("route", _route, _route_shape)
