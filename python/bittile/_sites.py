"""Finds the compiled kernels that an op's `key` stands for. All layers of one packing on one device share them."""

import functools

import torch

from bittile import _native
from bittile._device import current_queue, resolve

_tunings = 0


class Site:
    """The kernels of one packing on one device."""

    def __init__(self, place: torch.device, simulator: str, batch_invariant: bool, packing: str) -> None:
        self.device, self.place = resolve(simulator if place.type == "cpu" else place)
        self.packing = packing
        ordinal = -1 if self.device.is_simulated else self.place.index
        self.kernels = _native.Kernels(self.device, ordinal, packing, batch_invariant)
        self.shapes = {f"packed_{name}": (experts, size // experts) for name, experts, size in self.kernels.arrays}

    def queue(self) -> _native.Queue:
        return current_queue(self.device, self.place)


def key_of(simulator: str, batch_invariant: bool, packing: str) -> str:
    """All that an op has to know besides its tensors. `simulator` is the GPU that stands behind CPU tensors."""
    return f"{simulator} {int(batch_invariant)} {_tunings} {packing}"


def with_packing(key: str, packing: str) -> str:
    return " ".join([*key.split(" ", 3)[:3], packing])


def note_tuning() -> None:
    """Gives later layers kernels of their own, since those that are prepared do not see new results."""
    global _tunings
    _tunings += 1


@functools.cache
def site(key: str, place: torch.device) -> Site:
    simulator, batch_invariant, tunings, packing = key.split(" ", 3)
    if place.type != "cpu" and simulator:
        return site(f" {batch_invariant} {tunings} {packing}", place)
    return Site(place, simulator, batch_invariant == "1", packing)
