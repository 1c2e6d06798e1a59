"""What is measured: schemes, shapes and values of M, with the most important first."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Scheme:
    name: str
    # As bittile spells it.
    spelling: str
    weights: Literal["int4", "e2m1", "e4m3"]
    dtype: torch.dtype
    # Inputs arrive in `dtype`. This is what they are quantized to, if anything.
    inputs: Literal["int8", "e4m3"] | None = None
    # The largest relative L2 error of a row that counts as right. It has room for peers that sum in 16 bits.
    tolerance: float = 3e-2


INT4_F16 = Scheme("int4-f16", "w=int4:g128,a=f16", "int4", torch.float16)
INT4_BF16 = Scheme("int4-bf16", "w=int4:g128,a=bf16", "int4", torch.bfloat16)
MXFP4 = Scheme("mxfp4-bf16", "MXFP4A16", "e2m1", torch.bfloat16)
W4A8 = Scheme("w4a8", "W4A8", "int4", torch.bfloat16, "int8")
# Rounding the input to e4m3 alone costs 2.7e-2.
FP8_BLOCK = Scheme("fp8-block", "FP8_BLOCK", "e4m3", torch.bfloat16, "e4m3", tolerance=5e-2)


@dataclass(frozen=True)
class Case:
    """A dense N x K layer, or an MoE block of hidden size K whose experts are N wide."""

    label: str
    scheme: Scheme
    n: int
    k: int
    ms: tuple[int, ...]
    experts: int = 0
    top_k: int = 0
    # Headline cases run first, and bittile is tuned for them.
    headline: bool = False

    @property
    def name(self) -> str:
        shape = f"{self.experts}x{self.n}x{self.k}" if self.experts else f"{self.n}x{self.k}"
        return f"{self.label} {shape} {self.scheme.name}"


# 72, 136 and 264 lie just past a power of two, where too few tile heights would show.
_EVERY_M = (1, 4, 8, 16, 32, 64, 72, 128, 136, 256, 264, 512, 1024, 2048, 4096, 8192)
_MOE_M = (1, 4, 16, 64, 256, 1024, 8192)
_FEW_M = (1, 16, 72, 136, 264, 1024, 8192)

# With so short a K, the ends of a tile take about as long as its loop.
_SHORT_K = {"deepseek-v3/kv_up": (32768, 512), "llama-3-70b-tp8/out": (8192, 1024)}
_SHORT_K_M = (16, 264, 4096)

# Hidden size, intermediate size and the width of the fused QKV projection.
_MODELS = {
    "llama-3-8b": (4096, 14336, 6144),
    "llama-3-70b": (8192, 28672, 10240),
    "qwen3-4b": (2560, 9728, 6144),
    "qwen2.5-72b": (8192, 29568, 10240),
}


def full() -> list[Case]:
    shapes = {}
    for model, (hidden, inner, qkv) in _MODELS.items():
        shapes[f"{model}/qkv"] = qkv, hidden
        shapes[f"{model}/gate_up"] = 2 * inner, hidden
        shapes[f"{model}/down"] = hidden, inner
    del shapes["qwen2.5-72b/qkv"]  # It is Llama's.
    shapes |= {"qwen3-4b/out": (2560, 4096), "qwen3-30b-a3b/qkv": (5120, 2048), "deepseek-v3/kv_down": (576, 7168)}
    return [
        *(Case("square", s, 8192, 8192, _EVERY_M, headline=True) for s in (INT4_F16, INT4_BF16, FP8_BLOCK, W4A8)),
        Case("qwen3-30b-a3b/moe", INT4_BF16, 768, 2048, _MOE_M, experts=128, top_k=8, headline=True),
        Case("gpt-oss-20b/moe", MXFP4, 2880, 2880, _MOE_M, experts=32, top_k=4, headline=True),
        *(Case(label, s, n, k, _SHORT_K_M) for label, (n, k) in _SHORT_K.items() for s in (INT4_BF16, FP8_BLOCK)),
        *(Case(label, INT4_BF16, n, k, _FEW_M) for label, (n, k) in shapes.items()),
        Case("deepseek-v3/down", FP8_BLOCK, 7168, 18432, _FEW_M),
        Case("mixtral-8x7b/moe", INT4_BF16, 14336, 4096, _FEW_M, experts=8, top_k=2),
    ]


def rehearsal() -> list[Case]:
    """Every scheme and kind of layer, at sizes that suit the simulator."""
    return [
        *(Case("square", s, 128, 512, (1, 24), headline=True) for s in (INT4_F16, INT4_BF16, FP8_BLOCK, W4A8)),
        *(Case("small/moe", s, 128, 128, (1, 6), experts=4, top_k=2, headline=True) for s in (INT4_BF16, MXFP4)),
    ]
