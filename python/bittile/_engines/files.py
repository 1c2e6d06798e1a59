"""What only a checkpoint's files tell of its layers: their rotations, their inputs' factors, and torchao's schemes."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from bittile import _native
from bittile._engines.formats import Declined, Format

Rename = Callable[[list[str]], list[str]]

# A layer, and below it the name of a tensor that transforms its input or its output.
_TRANSFORM = re.compile(r"(.*)\.([^.]+_(?:in|out)put\.(?:weight|perm)|_weight_act_pre_scale)")


class Transforms(NamedTuple):
    """Those of one of an engine's layers. They are part of its packing, so no later load may bring others."""

    # The checkpoint's layers behind it.
    layers: Sequence[_native.Layer]
    # By the name of a tensor below the layer, the digests of the values that it may have.
    digests: dict[str, set[bytes]]


def digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data).digest()


def has_transforms(layer: _native.Layer) -> bool:
    return any(_native.transforms_of(layer))


class Files:
    """Opens the folder that `locate` gives when it is first asked, in the process that asks."""

    def __init__(self, locate: Callable[[], str]) -> None:
        self._locate = locate
        self._renames: list[Rename] = []

    def __getstate__(self) -> dict[str, object]:
        return {"_locate": self._locate, "_renames": self._renames}

    def rename(self, rename: Rename) -> None:
        self._renames.append(rename)
        for name in ("_stored_names", "_first_steps", "rotated_plain"):
            vars(self).pop(name, None)

    @property
    def is_readable(self) -> bool:
        return not isinstance(self._opened, str)

    def layers(self) -> Iterator[tuple[str, _native.Layer]]:
        """Every quantized one, with its stored name."""
        return ((name, self._layer(name)) for name in self._checkpoint.layer_names())

    def names(self, parts: Sequence[str], whole: str) -> list[str]:
        """The stored names of the quantized layers behind an engine's, which the checkpoint may hold fused."""
        if whole.partition(".")[0] not in self._first_steps:
            # A base model's checkpoint lacks the `model.` or `transformer.` that a loader puts before its names.
            whole, *parts = (name.partition(".")[2] for name in (whole, *parts))
        found = [self._stored_names[name] for name in parts if name in self._stored_names]
        if 0 < len(found) < len(parts):
            raise Declined("its parts are quantized in different ways")
        return found or [self._stored_names[name] for name in [whole] if name in self._stored_names]

    def transforms(self, names: Sequence[str]) -> Transforms | None:
        layers = [self._layer(name) for name in names]
        if not any(map(has_transforms, layers)):
            return None
        digests = {}
        for suffix, by_layer in self._transform_digests.items():
            # Layers that share a matrix store it once.
            digests[suffix] = {by_layer[name] for name in names if name in by_layer} or set(by_layer.values())
        return Transforms(layers, digests)

    def shares_matrices(self, scheme: str) -> bool:
        """Whether a rotation of this name has one matrix for each size."""
        if scheme not in self._shares:
            matrices = {(len(own), digest(own)) for own in self._matrices(scheme)}
            self._shares[scheme] = len(matrices) == len(dict(matrices))
        return self._shares[scheme]

    def shared_matrix(self, scheme: str, size: int) -> torch.Tensor:
        for matrix in self._matrices(scheme):
            if len(matrix) == size:
                return matrix
        raise _native.Error(f"no layer has a matrix of size {size} for the rotation {scheme}")

    @functools.cached_property
    def rotated_plain(self) -> list[str]:
        """By the engine's names, the weights that the reader refuses to give without their rotations."""
        if not self.is_readable:
            return []
        names = _native.rotated_plain_names(self._checkpoint)
        return list(self._renamed([name.removesuffix(".weight") for name in names]))

    def torchao_format(self, names: Sequence[str], dtype: torch.dtype) -> Format:
        def format_of(name: str) -> Format:
            scheme, described = self._layer(name).with_types(dtype).scheme, json.loads(self._notes[f"{name}.weight"])
            layout = "torchao-int4" if described["_type"] == "Int4Tensor" else "modelopt"
            is_swizzled = bool(described["_data"].get("is_swizzled_scales"))
            return Format("torchao", scheme, layout, dtype, has_swizzled_scales=is_swizzled)

        formats = set(map(format_of, names))
        if len(formats) > 1:
            raise Declined("its parts are quantized in different ways")
        return formats.pop()

    def _layer(self, name: str) -> _native.Layer:
        try:
            return self._checkpoint.layer(name)
        except _native.Error as error:
            raise Declined(str(error)) from None

    @functools.cached_property
    def _folder(self) -> str:
        return self._locate()

    @functools.cached_property
    def _opened(self) -> _native.Checkpoint | str:
        try:
            return _native.Checkpoint(self._folder)
        except (_native.Error, Declined) as error:
            return str(error)

    @property
    def _checkpoint(self) -> _native.Checkpoint:
        if isinstance(self._opened, str):
            raise Declined(self._opened)
        return self._opened

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        return self._renamed(self._checkpoint.layer_names())

    @functools.cached_property
    def _first_steps(self) -> set[str]:
        """How the engine's names of all stored modules begin."""
        modules = {name.rpartition(".")[0] for name in self._checkpoint.tensor_names()}
        return {name.partition(".")[0] for name in [*self._stored_names, *self._renamed(list(modules))]}

    def _renamed(self, layers: Sequence[str]) -> dict[str, str]:
        """By the engine's names. Its rules are written for tensors."""
        names = {f"{name}.weight": name for name in layers}
        for rename in self._renames:
            names = {new: stored for name, stored in names.items() for new in rename([name])}
        return {name.removesuffix(".weight"): stored for name, stored in names.items()}

    def _shards(self) -> list[Any]:
        files = sorted(Path(self._folder).glob("*.safetensors"))
        return [safe_open(file, "pt") for file in files]  # type: ignore[no-untyped-call]

    def _matrices(self, scheme: str) -> Iterator[torch.Tensor]:
        ends = f".{scheme}_input.weight", f".{scheme}_output.weight"
        return (shard.get_tensor(name) for shard in self._shards() for name in shard.keys() if name.endswith(ends))

    @functools.cached_property
    def _shares(self) -> dict[str, bool]:
        """The answers of `shares_matrices`, which is asked for each layer and reads those of all."""
        return {}

    @functools.cached_property
    def _notes(self) -> dict[str, str]:
        return {name: note for shard in self._shards() for name, note in (shard.metadata() or {}).items()}

    @functools.cached_property
    def _transform_digests(self) -> dict[str, dict[str, bytes]]:
        found: dict[str, dict[str, bytes]] = {}
        for shard in self._shards():
            for match in filter(None, map(_TRANSFORM.fullmatch, shard.keys())):
                found.setdefault(match[2], {})[match[1]] = digest(shard.get_tensor(match[0]))
        return found
