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


def applied(
    gate: torch.Tensor, up: torch.Tensor | None, activation: str, limit: float = torch.inf, alpha: float = 1.0
) -> torch.Tensor:
    """What goes into the down projection. An ungated expert has only the first argument."""
    low = gate if limit == torch.inf else gate.clamp(max=limit)
    if activation == "relu2":
        value = low.relu().square()
    elif activation in ("gelu", "gelu_tanh"):
        value = functional.gelu(low, approximate="none" if activation == "gelu" else "tanh")
    else:
        value = functional.silu(low) if alpha == 1 else low * (alpha * low).sigmoid()
    if up is None:
        return value
    up = up if limit == torch.inf else up.clamp(-limit, limit)
    return value * (up + 1 if activation == "clamped_swiglu" else up)


def with_slopes(
    gate: torch.Tensor, up: torch.Tensor | None, activation: str, limit: float = torch.inf, alpha: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The value of `applied`, and its derivatives by `gate` and by `up`."""
    ones, low = torch.ones_like(gate), gate.clamp(max=limit)
    up, value = ones if up is None else up, applied(gate, None, activation, limit, alpha)
    if activation == "relu2":
        slope = 2 * low.relu()
    elif activation in ("gelu", "gelu_tanh"):
        slope = torch.ops.aten.gelu_backward(ones, low, approximate="none" if activation == "gelu" else "tanh")
    else:
        slope = torch.ops.aten.silu_backward(ones, alpha * low)
    factor = up.clamp(-limit, limit) + (activation == "clamped_swiglu")
    return value * factor, slope * (gate <= limit) * factor, value * (up.abs() <= limit)
