"""torch's own kernels. It has none that quantizes an input or sorts tokens, so those steps are left out of its time."""

import torch
from data import Block, Dense, Weights, to_fp8_groups
from torch import Tensor
from torch.nn.functional import pad, silu

from contenders import Call, Loaded, Settings

VERSION = str(torch.__version__)


def dense(data: Dense, settings: Settings) -> Loaded:
    return {None: _int4, "e4m3": _fp8_block, "int8": _int8}[data.case.scheme.inputs](data.weights)


def _int4(weights: Weights) -> Loaded:
    packed = torch._convert_weight_to_int4pack(weights.codes[:, ::2] * 16 + weights.codes[:, 1::2], 8)
    # A weight is (code - 8) * scale + zero.
    scales_and_zeros = torch.stack([weights.scales.T, torch.zeros_like(weights.scales.T)], -1).contiguous()
    return lambda x: Call(lambda: torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros))


def _fp8_block(weights: Weights) -> Loaded:
    def bind(x: Tensor) -> Call:
        # cuBLAS takes rows in fours, and their scales column by column.
        codes, scales = to_fp8_groups(pad(x, (0, 0, 0, -len(x) % 4)))
        scales = scales.T.contiguous().T
        return Call(
            lambda: torch._scaled_mm(codes, weights.codes.T, scales, weights.scales.T, out_dtype=x.dtype),
            lambda output: output[: len(x)],
        )

    return bind


def _int8(weights: Weights) -> Loaded:
    """The nearest that torch has to W4A8: int8 on both sides, with the sums left unscaled."""
    weight_codes, weight_scales = _rows_to_int8(weights.dequantize())

    def bind(x: Tensor) -> Call:
        # It refuses 16 rows or fewer.
        codes, scales = _rows_to_int8(pad(x, (0, 0, 0, max(0, 32 - len(x)))).float())
        return Call(
            lambda: torch._int_mm(codes, weight_codes.T), lambda sums: (sums * scales * weight_scales.T)[: len(x)]
        )

    return bind


def _rows_to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (values / scales).round().to(torch.int8), scales


def moe(data: Block, settings: Settings) -> Loaded:
    """Grouped GEMMs on the same weights in bfloat16."""
    case = data.case
    gate_up, down = (
        torch.stack([stack[e].dequantize().bfloat16() for e in range(case.experts)]).mT
        for stack in (data.gate_up, data.down)
    )

    def bind(x: Tensor) -> Call:
        ids, weights = data.route(x)
        order = ids.flatten().argsort()
        tokens, slots, factors = order // case.top_k, order.argsort(), weights[:, None].to(x.dtype)
        ends = ids.flatten().bincount(minlength=case.experts).cumsum(0).int()

        def run() -> Tensor:
            gate, up = torch._grouped_mm(x[tokens], gate_up, offs=ends).chunk(2, -1)
            outputs = torch._grouped_mm(silu(gate) * up, down, offs=ends)
            return (factors @ outputs[slots].view(len(x), case.top_k, -1)).squeeze(1)

        return Call(run)

    return bind
