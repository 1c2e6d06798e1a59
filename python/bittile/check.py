"""The weight checker: proof that an update rewrote every weight, or that two copies of a model are the same.

A module's entries are its bittile layers as read back from the device, and the rest of its `state_dict`. A layer has
the name that it was loaded under, else its path in the module. An entry is left out if its name contains a text of
`skip`.
"""

import json
from collections.abc import Iterable
from typing import Any

import torch

from bittile import _native
from bittile._module import PackedModule
from bittile._native import Checkpoint, Snapshot
from bittile._report import Report
from bittile._state import PACKED, RECORD

__all__ = ["Snapshot", "checksum", "compare", "scramble", "snapshot"]

_Source = torch.nn.Module | Checkpoint | Snapshot


def snapshot(source: _Source) -> Snapshot:
    """A copy of every entry on the host."""
    return Snapshot(_entries(source))


def scramble(model: torch.nn.Module, *, skip: str | Iterable[str] = (), seed: int = 0) -> list[str]:
    """Fills every entry with random values, in place. Returns a warning for each skip that matches nothing."""
    entries, views = _opened(model)
    tensors, warnings = entries.scramble(_texts(skip), seed)
    for view in views:
        view.deliver()
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        noise = torch.rand(tensor.shape, generator=generator, device="cpu")
        with torch.inference_mode():
            tensor.copy_(noise < 0.5 if tensor.dtype == torch.bool else 0.5 + 5 * noise)
    return warnings


def compare(
    first: _Source, second: _Source, *, skip: str | Iterable[str] = (), allow_quant_error: bool = False
) -> Report:
    """Compares by value. With `allow_quant_error`, an element may differ by the two sides' quantization steps."""
    return Report(*_native.compare(_entries(first), _entries(second), _texts(skip), allow_quant_error))


def checksum(source: _Source, *, skip: str | Iterable[str] = (), rank: int = 0, world_size: int = 1) -> dict[str, Any]:
    """A hash of each entry's values, as `bittile check checksum --json` gives them, for one tensor-parallel rank."""
    report = json.loads(_native.checksum(_entries(source), _texts(skip), rank, world_size))
    return {"hash_version": report.pop("version"), **report}


def _texts(skip: str | Iterable[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def _entries(source: _Source) -> _native.Model | Checkpoint | Snapshot:
    return source if isinstance(source, Checkpoint | Snapshot) else _opened(source)[0]


def _opened(model: torch.nn.Module) -> tuple[_native.Model, list[_native.View]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, a Checkpoint or a Snapshot, not {type(model).__name__}")
    layers = [(path, module) for path, module in model.named_modules() if isinstance(module, PackedModule)]
    parts = [("" if module.name else path, module._view()) for path, module in layers]
    # A layer's own entries are checked by value, not as they are packed.
    packed = {id(tensor) for _, module in layers for tensor in module._weights()}
    state = {key: own for key, own in model.state_dict(keep_vars=True).items() if isinstance(own, torch.Tensor)}
    records = {key.rpartition(PACKED)[0] + RECORD for key, own in state.items() if id(own) in packed}
    tensors = [(key, own.detach()) for key, own in state.items() if id(own) not in packed and key not in records]
    return _native.Model(parts, tensors), [view for _, view in parts]
