"""Quantized GEMM and MoE layers for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from bittile._native import Checkpoint, Error, FusedLayer, Layer, MoeBlock, __version__

__all__ = [
    "Checkpoint",
    "Error",
    "FusedLayer",
    "FusedLinear",
    "Layer",
    "Linear",
    "Moe",
    "MoeBlock",
    "Report",
    "__version__",
    "check",
    "tune",
]

if TYPE_CHECKING:
    from bittile import check
    from bittile._fused import FusedLinear
    from bittile._linear import Linear
    from bittile._moe import Moe
    from bittile._report import Report
    from bittile._tune import tune
else:
    _HOMES = {
        "FusedLinear": "_fused",
        "Linear": "_linear",
        "Moe": "_moe",
        "Report": "_report",
        "tune": "_tune",
        "check": "check",
    }

    # The command imports this package too, and it neither needs torch nor should wait for it.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bittile' has no attribute {name!r}")
        module = importlib.import_module(f"bittile.{_HOMES[name]}")
        globals()[name] = module if name == "check" else getattr(module, name)
        return globals()[name]
