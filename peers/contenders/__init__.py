"""Who is measured. Each contender is a module with `dense` and perhaps `moe`, imported only when its turn comes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from cases import FP8_BLOCK, INT4_BF16, INT4_F16, W4A8, Case
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """One contender's work on one input."""

    # What is timed.
    run: Callable[[], Tensor]
    # Turns its result into the layer's output, for the check alone.
    finish: Callable[[Tensor], Tensor] = lambda output: output
    # Further keys for its result.
    details: dict[str, Any] = field(default_factory=dict)


# A layer whose weights are loaded. What it does with an input before it returns the call is not timed.
Loaded = Callable[[Tensor], Call]


@dataclass(frozen=True)
class Settings:
    # As bittile names it: `cuda:0`, or `sim:G` for a rehearsal.
    device: str
    tune_seconds: float


@dataclass(frozen=True)
class Contender:
    module: str
    runs: Callable[[Case], bool]
    # Whether it compiles for seconds at each M, and is worth doing ahead on all cores.
    compiles_slowly: bool = False
    # Whether it searches at each M on first use, and so comes after the others.
    searches: bool = False
    # Whether it runs without being asked for by name.
    by_default: bool = True


CONTENDERS = {
    "bittile": Contender("ours", lambda case: True),
    "cublas": Contender("cublas", lambda case: not case.experts),
    "torch": Contender("aten", lambda case: bool(case.experts) or case.scheme in (INT4_BF16, FP8_BLOCK, W4A8)),
    "humming": Contender("humming", lambda case: True, compiles_slowly=True),
    "gemlite": Contender(
        "gemlite",
        lambda case: not case.experts and case.scheme in (INT4_F16, INT4_BF16, FP8_BLOCK),
        compiles_slowly=True,
        searches=True,
    ),
    # It is built from source, so most hosts lack it.
    "deepgemm": Contender(
        "deepgemm",
        lambda case: not case.experts and case.scheme == FP8_BLOCK,
        compiles_slowly=True,
        by_default=find_spec("deep_gemm") is not None,
    ),
}
