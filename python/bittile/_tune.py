"""The tuner."""

import warnings
from collections.abc import Iterable

from bittile import _native
from bittile._device import DeviceLike, resolve
from bittile._native import Checkpoint, FusedLayer, Layer, MoeBlock
from bittile._report import Report
from bittile._sites import note_tuning


def tune(
    weights: Checkpoint | Layer | FusedLayer | MoeBlock | Iterable[Layer | FusedLayer | MoeBlock],
    *,
    m: int | Iterable[int] | None = None,
    budget: float | None = None,
    candidates: int | None = None,
    device: DeviceLike = None,
    batch_invariant: bool = False,
) -> Report:
    """Finds the fastest correct kernels for layers of these schemes and shapes, and keeps them in the cache.

    `m` limits it to the ranges of M that hold these values, `budget` to about that many seconds, and `candidates` to
    that many tilings for each problem. Modules that exist already may keep their kernels, so tune first.
    """
    if isinstance(weights, Checkpoint):
        blocks, refusals = _native.runnable_blocks(weights)
        if refusals:
            warnings.warn(f"taking experts as single layers: {refusals[0]}", stacklevel=2)
        experts = tuple(f"{block.name}.experts." for block in blocks)
        layers = [weights.layer(name) for name in weights.layer_names() if not name.startswith(experts)]
        weights = [*layers, *blocks]
    listed = list(weights) if isinstance(weights, Iterable) else [weights]
    if not all(isinstance(item, Layer | FusedLayer | MoeBlock) for item in listed):
        raise TypeError("tune takes weights on the host: a Checkpoint, Layers, FusedLayers or MoeBlocks")
    rows = None if m is None else [m] if isinstance(m, int) else list(m)
    note_tuning()
    return Report(*_native.tune(resolve(device)[0], listed, rows, batch_invariant, budget, candidates))
