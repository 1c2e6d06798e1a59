"""cuBLAS through torch, on the same weights in 16 bits."""

import torch
from data import Dense

from contenders import Call, Loaded, Settings

VERSION = f"CUDA {torch.version.cuda}"


def dense(data: Dense, settings: Settings) -> Loaded:
    weight = data.weights.dequantize().to(data.case.scheme.dtype)
    return lambda x: Call(lambda: torch.nn.functional.linear(x, weight))
