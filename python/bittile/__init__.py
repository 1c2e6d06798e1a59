"""Quantized GEMM and MoE layers for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from bittile._native import Checkpoint, Error, FusedLayer, Layer, MoeBlock, __version__

# `from_pretrained` and `reload` are left out, since they need transformers.
__all__ = [
    "Checkpoint",
    "CheckpointTensors",
    "Error",
    "FusedLayer",
    "FusedLinear",
    "GroupedLinear",
    "Layer",
    "Linear",
    "Moe",
    "MoeBlock",
    "Report",
    "__version__",
    "check",
    "scheme_from_config",
    "tune",
    "why_unsupported",
]

if TYPE_CHECKING:
    from bittile import check
    from bittile._fused import FusedLinear
    from bittile._grouped import GroupedLinear
    from bittile._linear import Linear
    from bittile._moe import Moe
    from bittile._planning import scheme_from_config, why_unsupported
    from bittile._report import Report
    from bittile._sources import CheckpointTensors
    from bittile._transformers import from_pretrained as from_pretrained
    from bittile._transformers import reload as reload
    from bittile._tune import tune
else:
    _HOMES = {
        "CheckpointTensors": "_sources",
        "FusedLinear": "_fused",
        "GroupedLinear": "_grouped",
        "Linear": "_linear",
        "Moe": "_moe",
        "Report": "_report",
        "from_pretrained": "_transformers",
        "reload": "_transformers",
        "scheme_from_config": "_planning",
        "tune": "_tune",
        "why_unsupported": "_planning",
        "check": "check",
    }

    # The command imports this package too, and it neither needs torch nor should wait for it.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bittile' has no attribute {name!r}")
        module = importlib.import_module(f"bittile.{_HOMES[name]}")
        globals()[name] = module if name == "check" else getattr(module, name)
        return globals()[name]
