"""The entries that a layer has in a `state_dict`: its packed tensors, and the record that says how to read them."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import torch

from bittile import _native

RECORD = "packing"
PACKED = "packed_"


def spelled(fields: object) -> str:
    """A packing's one spelling. Its text is the key of its kernels, so another would prepare them again."""
    return json.dumps(fields, separators=(",", ":"))


def projection_of(packing: str, name: str) -> str:
    """The packing of a block's `gate`, `up` or `down`."""
    return spelled(json.loads(_native.projection(packing, name)))


def in_block(projection: str, array: str) -> str:
    """What a block calls an array of one of its projections."""
    return f"{PACKED}{projection}_{array.removeprefix(PACKED)}"


class Record(NamedTuple):
    packing: str
    name: str
    # What the weight checker calls the parts.
    names: list[str]

    def to_tensor(self) -> torch.Tensor:
        """JSON as bytes, since safetensors holds only tensors."""
        text = spelled(json.loads(self.packing) | {"name": self.name, "names": self.names})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()

    @classmethod
    def read(cls, state: Mapping[str, torch.Tensor], prefix: str) -> "Record":
        if prefix + RECORD not in state:
            raise _native.Error(f"the state has no `{prefix}{RECORD}`, which says how its weights are packed")
        try:
            fields = json.loads(bytes(state[prefix + RECORD].tolist()))
            name, names = str(fields.pop("name", "")), [str(own) for own in fields.pop("names", [])]
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise _native.Error(f"`{prefix}{RECORD}` is damaged, or was cast: {error}") from None
        return cls(spelled(fields), name, names)


def packed_tensors(
    state: Mapping[str, torch.Tensor], prefix: str, shapes: dict[str, tuple[int, int]]
) -> list[torch.Tensor]:
    """The tensors of these names, each checked. A part of them would be of no use."""
    for name, shape in shapes.items():
        tensor = state.get(prefix + name)
        if not isinstance(tensor, torch.Tensor):
            raise _native.Error(f"the state lacks `{prefix}{name}`")
        if (tensor.dtype, tensor.shape) != (torch.uint8, shape):
            given = f"{list(tensor.shape)} of {tensor.dtype}"
            raise _native.Error(f"`{prefix}{name}` must be {list(shape)} of torch.uint8, not {given}")
    return [state[prefix + name].detach() for name in shapes]
