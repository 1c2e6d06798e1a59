"""The op of a block for quantized and batched inputs: its grouped GEMMs in turn, with the activation in torch."""

import functools
import json

import torch

from bittile import _activations, _native, _ops
from bittile._grouped import as_int32, grouped
from bittile._sites import site, with_packing
from bittile._state import PACKED, in_block, projection_of

# The steps that need the tokens themselves, by their names in a packing.
_OTHER_STEPS = ("shared", "plain_shared", "weights_input", "input_norm", "latent")


class _Stages:
    """How the weights of a block divide among its projections."""

    def __init__(self, key: str, place: torch.device) -> None:
        own = site(key, place)
        block, names = json.loads(own.packing)["outline"]["moe"], list(own.shapes)
        if step := next((name for name in _OTHER_STEPS if block[name]), None):
            raise _native.Error(f"a block with `{step}` takes no quantized or batched input")
        self.activation = _activations.in_packing(block["activation"])
        self.map = names.index(f"{PACKED}expert_map") if block["expert_map"] else None
        self.projections: list[tuple[str, list[int]]] = []
        for name in ("up", "down") if block["experts"][0][0]["stored_as"] == "Ungated" else ("gate", "up", "down"):
            packing = projection_of(own.packing, name)
            arrays = site(with_packing(key, packing), place).shapes
            positions = [names.index(in_block(name, array)) for array in arrays]
            self.projections.append((with_packing(key, packing), positions))
        [down, *_] = _native.outline(packing)  # type: ignore[misc]
        self.inner, self.dtype = down.in_features, down.dtype


_stages = functools.cache(_Stages)


def _run(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    key: str,
    ids: torch.Tensor | None,
    factors: torch.Tensor | None,
    counts: torch.Tensor | None,
    x_scales: torch.Tensor | None,
    expected_rows: int,
    out: torch.Tensor,
) -> None:
    stages = _stages(key, weights[0].device)
    _ops.expect_output(out, x.shape, weights[0].device)
    if counts is not None and ids is None and factors is None:
        kind, groups, leading = "counts", counts, x.shape[:-1]
    elif counts is None and ids is not None and factors is not None:
        _ops.expect_routing(x, ids, factors)
        leading = torch.Size((*x.shape[:-1], ids.size(-1)))
        kind, groups, factors = "ids", as_int32("topk_ids", ids).reshape(leading), factors.reshape(leading)
        if stages.map is not None:
            table = weights[stages.map].view(-1).view(torch.int32)
            inside = groups.clamp(0, len(table) - 1)
            groups = torch.where(inside == groups, table[inside], -1)
    else:
        raise _native.Error("a quantized or batched input takes either `counts`, or both topk_ids and topk_weights")

    def product(at: int, rows: torch.Tensor, scales: torch.Tensor | None, y: torch.Tensor) -> torch.Tensor:
        own, positions = stages.projections[at]
        arrays = [weights[position] for position in positions]
        grouped(rows, arrays, own, kind, groups, factors if at == -1 else None, scales, expected_rows, y)
        return y

    # Rows of no expert are zero, so that they reach no scale that a whole tensor shares.
    gate, *up = (
        product(at, x, x_scales, x.new_zeros((*leading, stages.inner), dtype=torch.float32))
        for at in range(len(stages.projections) - 1)
    )
    inner = _activations.applied(gate, up[0] if up else None, **stages.activation).to(stages.dtype)
    if kind == "counts":
        product(-1, inner, None, out)
    else:
        out.copy_(product(-1, inner, None, x.new_zeros((*leading, x.size(-1)), dtype=torch.float32)).sum(-2))


call = _ops.define("moe_in_stages", _run, lambda *arguments: None, ["out"])
