"""bittile, from the 16-bit input to the output. An MoE block includes its router and its sorting."""

from typing import Any

from cases import Case
from data import Block, Dense, Weights

import bittile
from contenders import Call, Loaded, Settings

VERSION = bittile.__version__


def dense(data: Dense, settings: Settings) -> Loaded:
    layer = _layer(data.weights)
    tuned = _tune(layer, data.case, settings)
    linear = bittile.Linear(layer, device=settings.device)
    return lambda x: Call(lambda: linear(x), details=_tuning_at(tuned, len(x)))


def moe(data: Block, settings: Settings) -> Loaded:
    case = data.case
    experts = [
        (_layer(data.gate_up[e][: case.n]), _layer(data.gate_up[e][case.n :]), _layer(data.down[e]))
        for e in range(case.experts)
    ]
    block = bittile.MoeBlock(experts, case.top_k, router=data.router, rule="topk_softmax")
    tuned = _tune(block, case, settings)
    module = bittile.Moe(block, device=settings.device)
    return lambda x: Call(lambda: module(x), details=_tuning_at(tuned, len(x)))


def _layer(weights: Weights) -> bittile.Layer:
    return bittile.Layer.from_tensors(weights.scheme.spelling, weights.codes, weights.scales)


def _tune(weights: bittile.Layer | bittile.MoeBlock, case: Case, settings: Settings) -> list[dict[str, Any]]:
    """The tuner's result for each problem."""
    if not case.headline or settings.tune_seconds <= 0:
        return []
    return list(bittile.tune(weights, m=case.ms, budget=settings.tune_seconds, device=settings.device)["results"])


def _tuning_at(results: list[dict[str, Any]], m: int) -> dict[str, Any]:
    own = [result for result in results if result["rows"][0] <= m <= result["rows"][1]]
    if not any(result["winner"] for result in own):
        return {"tuned": "no", "tuning": own}
    return {"tuned": "fully" if all(result["finished"] for result in own) else "partly", "tuning": own}
