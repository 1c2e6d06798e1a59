"""The experts' activations in torch, under the names and options of `MoeBlock`."""

import re
from typing import Any

import torch
from torch.nn import functional

PLAIN = ("silu", "gelu", "gelu_tanh", "relu2")


def in_packing(activation: str | dict[str, dict[str, float]]) -> dict[str, Any]:
    """The options that a packing's activation stands for."""
    [(name, options)] = ({activation: {}} if isinstance(activation, str) else activation).items()
    return {"activation": re.sub(r"\B(?=[A-Z])", "_", name).lower(), **options}


def with_slopes(
    gate: torch.Tensor, up: torch.Tensor | None, activation: str, limit: float = torch.inf, alpha: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The value, and its derivatives by `gate` and by `up`. An ungated expert has only the first argument."""
    ones, low = torch.ones_like(gate), gate.clamp(max=limit)
    up = ones if up is None else up
    if activation == "relu2":
        value, slope = low.relu().square(), 2 * low.relu()
    elif activation in ("gelu", "gelu_tanh"):
        kind = "none" if activation == "gelu" else "tanh"
        value, slope = functional.gelu(low, approximate=kind), torch.ops.aten.gelu_backward(ones, low, approximate=kind)
    else:
        value, slope = low * (alpha * low).sigmoid(), torch.ops.aten.silu_backward(ones, alpha * low)
    factor = up.clamp(-limit, limit) + (activation == "clamped_swiglu")
    return value * factor, slope * (gate <= limit) * factor, value * (up.abs() <= limit)
