"""GemLite, from the 16-bit input to the output, with its default search."""

import gemlite
import torch
from data import Dense

from contenders import Call, Loaded, Settings

VERSION = gemlite.__version__


def dense(data: Dense, settings: Settings) -> Loaded:
    weights, options = data.weights, {"device": str(data.device), "dtype": data.case.scheme.dtype}
    if weights.scheme.weights == "int4":
        zeros = torch.full_like(weights.scales, 8)
        layer = gemlite.helper.A16W4_HQQ_INT(**options).from_weights(weights.codes, weights.scales, zeros)
    else:
        maker = gemlite.helper.A8W8_FP8_dynamic(fp8=torch.float8_e4m3fn, block_quant=True, **options)
        layer = maker.from_weights(weights.codes, scales=weights.scales)
    return lambda x: Call(lambda: layer(x))
