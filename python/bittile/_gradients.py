"""The ops that a module calls where autograd follows its input. The weights are constants, and so is a quantizer."""

import json
from typing import Any

import torch

from bittile import _activations, _native, _ops
from bittile._device import rows_of
from bittile._sites import site, with_packing
from bittile._state import in_block

# The steps of a block that have no gradient here, by their names in its packing.
_OTHER_STEPS = ("expert_map", "shared", "plain_shared", "weights_input", "input_norm", "latent")


@torch.library.custom_op("bittile::linear_with_gradient", mutates_args=())
def linear(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    out_features: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    result: torch.dtype,
) -> torch.Tensor:
    """`bittile::linear`, with `x` cast to `dtype` and the output to `result`."""
    y: torch.Tensor = torch.ops.bittile.linear.default(x.detach().to(dtype), weights, key, out_features, out_dtype)
    return y.to(result)


@torch.library.custom_op("bittile::linear_backward", mutates_args=())
def _linear_backward(
    dy: torch.Tensor, weights: list[torch.Tensor], key: str, in_features: int, dtype: torch.dtype, result: torch.dtype
) -> torch.Tensor:
    own, scales = site(key, weights[0].device), None
    rows = rows_of("the gradient", dy, own.place)
    if dtype == torch.float16 and dy.dtype != dtype:
        # The gradients of a model in a wider type are not scaled to f16's range.
        scales = rows.abs().amax(1, keepdim=True).float().clamp(min=torch.finfo(torch.float32).tiny)
        rows = rows / scales
    is_direct = scales is None and result in (torch.float16, torch.bfloat16)
    dx = dy.new_empty((len(rows), in_features), dtype=result if is_direct else torch.float32)
    own.kernels.linear_backward(own.queue(), weights, rows.to(dtype), dx)
    return (dx if scales is None else dx * scales).to(result).view(*dy.shape[:-1], in_features)


def _remember_linear(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:  # noqa: ANN401
    x, weights, key, _, dtype, *_ = inputs
    ctx.save_for_backward(*weights)
    ctx.rest = key, x.size(-1), dtype, x.dtype


def _linear_gradients(ctx: Any, dy: torch.Tensor) -> tuple[object, ...]:  # noqa: ANN401
    weights = list(ctx.saved_tensors)
    return _linear_backward(dy, weights, *ctx.rest), [None] * len(weights), *[None] * 5


@torch.library.custom_op("bittile::moe_with_gradient", mutates_args=())
def moe(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    ids: torch.Tensor,
    factors: torch.Tensor,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    result: torch.dtype,
) -> torch.Tensor:
    """As `linear`, for `bittile::moe` with a given routing."""
    taken = x.detach().to(dtype)
    y: torch.Tensor = torch.ops.bittile.moe.default(taken, weights, key, ids, factors.detach(), out_dtype)
    return y.to(result)


class _Projection:
    """One projection of a block, whose experts each run as a linear layer on their rows of its arrays."""

    def __init__(self, key: str, packing: str, arrays: dict[str, torch.Tensor], name: str) -> None:
        own = json.loads(_native.projection(packing, name))
        own["outline"] = {"linear": own["outline"]["grouped"]["layer"]}
        self.key, self.layer = with_packing(key, json.dumps(own)), _native.outline(json.dumps(own))
        names = site(self.key, next(iter(arrays.values())).device).shapes
        self.arrays = [arrays[in_block(name, array)] for array in names]

    def _weights(self, expert: int) -> list[torch.Tensor]:
        return [own.clone() if own.data_ptr() % 16 else own for own in (array[expert] for array in self.arrays)]

    def forward(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        own: Any = self.layer
        rest = own.out_features, own.dtype, own.out_dtype, torch.float32
        y: torch.Tensor = linear(x, self._weights(expert), self.key, *rest)
        return y

    def backward(self, expert: int, dy: torch.Tensor) -> torch.Tensor:
        own: Any = self.layer
        dx: torch.Tensor = _linear_backward(dy, self._weights(expert), self.key, own.in_features, own.dtype, dy.dtype)
        return dx


@torch.library.custom_op("bittile::moe_backward", mutates_args=())
def _moe_backward(
    dy: torch.Tensor, x: torch.Tensor, weights: list[torch.Tensor], key: str, ids: torch.Tensor, factors: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Computes each expert again, so that the forward pass keeps nothing but its arguments."""
    own = site(key, weights[0].device)
    block = json.loads(own.packing)["outline"]["moe"]
    if step := next((name for name in _OTHER_STEPS if block[name]), None):
        raise _native.Error(f"a block with `{step}` has no gradient")
    arrays, (expert, count) = dict(zip(own.shapes, weights, strict=True)), block["experts"][0]
    up, down = (_Projection(key, own.packing, arrays, name) for name in ("up", "down"))
    gate = None if expert["stored_as"] == "Ungated" else _Projection(key, own.packing, arrays, "gate")
    activation = _activations.in_packing(block["activation"])

    rows, dy = x.reshape(-1, x.size(-1)), dy.reshape(-1, x.size(-1)).float()
    ids, scales = ids.reshape(-1, ids.size(-1)), factors.reshape(-1, ids.size(-1)).float()
    dx, dscales = dy.new_zeros(dy.shape), scales.new_zeros(scales.shape)
    for index in sorted(set(ids.flatten().tolist()) & set(range(count))):
        tokens, slots = torch.where(ids == index)
        taken = rows[tokens]
        first, second = (gate or up).forward(index, taken), up.forward(index, taken) if gate else None
        inner, by_first, by_second = _activations.with_slopes(first, second, **activation)
        dscales[tokens, slots] = (dy[tokens] * down.forward(index, inner)).sum(1)
        dinner = down.backward(index, dy[tokens] * scales[tokens, slots, None])
        dx.index_add_(0, tokens, (gate or up).backward(index, dinner * by_first))
        if gate:
            dx.index_add_(0, tokens, up.backward(index, dinner * by_second))
    return dx.to(x.dtype).view(x.shape), dscales.to(factors.dtype).view(factors.shape)


def _remember_moe(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:  # noqa: ANN401
    x, weights, ctx.key, ids, factors, *_ = inputs
    ctx.save_for_backward(x, ids, factors, *weights)


def _moe_gradients(ctx: Any, dy: torch.Tensor) -> tuple[object, ...]:  # noqa: ANN401
    x, ids, factors, *weights = ctx.saved_tensors
    dx, dfactors = _moe_backward(dy, x, weights, ctx.key, ids, factors)
    return dx, [None] * len(weights), None, None, dfactors, None, None, None


linear.register_fake(_ops.on_one_device(lambda x, _, key, n, *types: x.new_empty((*x.shape[:-1], n), dtype=types[-1])))
_linear_backward.register_fake(lambda dy, weights, key, k, *types: dy.new_empty((*dy.shape[:-1], k), dtype=types[-1]))
linear.register_autograd(_linear_gradients, setup_context=_remember_linear)
moe.register_fake(_ops.on_one_device(lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1])))
_moe_backward.register_fake(lambda dy, x, weights, key, ids, own: (x.new_empty(x.shape), own.new_empty(own.shape)))
moe.register_autograd(_moe_gradients, setup_context=_remember_moe)
