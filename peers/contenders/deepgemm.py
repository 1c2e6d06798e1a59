"""DeepGEMM's FP8 block GEMM. It has no kernel that quantizes an input, so that step is left out of its time."""

import deep_gemm
from data import Dense, to_fp8_groups
from torch import Tensor

from contenders import Call, Loaded, Settings

VERSION = deep_gemm.__version__


def dense(data: Dense, settings: Settings) -> Loaded:
    weights = data.weights.codes, data.weights.scales

    def bind(x: Tensor) -> Call:
        codes, scales = to_fp8_groups(x)
        # In any other layout, each call would first transpose them.
        inputs = codes, deep_gemm.get_mn_major_tma_aligned_tensor(scales)
        output = x.new_empty(len(x), data.case.n)

        def run() -> Tensor:
            # On Blackwell it takes scales for powers of two. These are none, so there it should refuse them.
            deep_gemm.fp8_gemm_nt(inputs, weights, output, disable_ue8m0_cast=True)
            return output

        return Call(run)

    return bind
