"""Humming, from the 16-bit input to the output, with the kernels that its own rules choose.

It leaves an MoE block's routing and sorting to its caller, so those steps are left out of its time.
"""

import json
from typing import Any

import humming
import torch
from data import Block, Dense, Weights
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from contenders import Call, Loaded, Settings

VERSION = humming.__version__

_WEIGHTS: dict[str, dict[str, object]] = {
    "int4": {"dtype": "int4", "group_size": 128},
    "e2m1": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "e4m3": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
_INPUTS: dict[str | None, dict[str, object]] = {
    None: {},
    "int8": {"dtype": "int8"},
    "e4m3": {"dtype": "float8e4m3", "group_size": 128},
}


def dense(data: Dense, settings: Settings) -> Loaded:
    layer = _layer(data.weights)

    def bind(x: Tensor) -> Call:
        config = json.dumps(_config(layer, "dense", len(x)))
        return Call(lambda: layer(x, tuning_config=config))

    return bind


def moe(data: Block, settings: Settings) -> Loaded:
    case, gate_up, down = data.case, _layer(data.gate_up), _layer(data.down)

    def bind(x: Tensor) -> Call:
        ids, weights = data.route(x)
        first, second = _indexed(gate_up, ids, case.top_k), _indexed(down, ids, 1)
        factors = weights[:, None].to(x.dtype)

        def run() -> Tensor:
            inner, _, _ = humming.ops.process_input(
                gate_up(x, **first), activation_type="binary_split", activation_impl="a / (1.0f + __expf(-a)) * b"
            )
            outputs: Tensor = down(inner, **second)
            return (factors @ outputs.view(len(x), case.top_k, -1)).squeeze(1)

        return Call(run)

    return bind


def _layer(weights: Weights) -> HummingLayer:
    scheme, codes = weights.scheme, weights.codes
    *stack, n, k = codes.shape
    layer = HummingLayer(
        n,
        k,
        dict(_WEIGHTS[scheme.weights]),
        dict(_INPUTS[scheme.inputs]),
        # Its tiles need these multiples, which 576 and 2880 are not.
        pad_n_to_multiple=256 if stack else 128,
        pad_k_to_multiple=128,
        num_experts=stack[0] if stack else None,
        torch_dtype=scheme.dtype,
    ).to(codes.device)
    packed = codes if scheme.weights == "e4m3" else codes[..., ::2] + 16 * codes[..., 1::2]
    layer.load_from_tensors({"weight": packed.view(torch.int32), "weight_scale": weights.scales})
    layer.transform()
    return layer


def _config(layer: HummingLayer, gemm_type: str, rows: int) -> dict[str, Any]:
    """The one configuration that it would pick. Left to itself, it compiles those of every M."""
    ranges = get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    return next(dict(config) for low, high, config in ranges if low < rows <= high)


def _indexed(layer: HummingLayer, ids: Tensor, rows_per_input: int) -> dict[str, object]:
    """The arguments of an indexed GEMM. The sorting depends on its tile."""
    config = _config(layer, "indexed", ids.numel())
    *_, sorted_ids, expert_ids, padded = generate_moe_tensors(
        ids, layer.num_experts, "indexed", config["block_shape"][0]
    )
    return {
        "sorted_ids": sorted_ids,
        "expert_ids": expert_ids,
        "num_tokens_padded": padded,
        "top_k": rows_per_input,
        "compute_config": json.dumps({"gemm_type": "indexed"}),
        "tuning_config": json.dumps(config),
    }
