"""An engine's linear layer whose input or output is rotated, or whose input has factors."""

import bisect
import itertools
from typing import cast

import torch

from bittile import _native, _sources
from bittile._engines.files import Transforms
from bittile._engines.formats import Declined, Format, Share
from bittile._linear import Linear
from bittile._module import Source
from bittile._sources import CheckpointTensors


class SideBySide(torch.nn.ModuleList):
    """The parts of a fused layer, where their transforms differ."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.forward(x) for part in self], -1)

    def prepare(self, max_rows: int) -> None:
        for part in self:
            cast(Linear, part).prepare(max_rows)


def are_alike(transforms: Transforms) -> bool:
    return all(_native.transform_alike(transforms.layers[0], other) for other in transforms.layers[1:])


def rotates_output(transforms: Transforms) -> bool:
    return any(_native.transforms_of(layer)[1] for layer in transforms.layers)


def for_each_part(transforms: Transforms, share: Share) -> Transforms:
    """An engine may cut a stored layer into several parts, as it does Qwen3.5's `in_proj_qkv`."""
    ends = list(itertools.accumulate(layer.out_features for layer in transforms.layers))
    own = [end * share.whole_n // sum(share.parts) for end in itertools.accumulate(share.parts)]
    if len(ends) in (1, len(own)) or ends[-1] != own[-1] or not set(ends) <= set(own):
        return transforms
    return transforms._replace(layers=[transforms.layers[bisect.bisect_left(ends, end)] for end in own])


def expect_whole_blocks(transforms: Transforms, share: Share) -> None:
    layers, parts = transforms.layers, share.parts
    if len(layers) != len(parts) and not are_alike(transforms):
        raise Declined("its parts have different transforms, and are not those of the checkpoint")
    if len(layers) == 1 and sum(parts) == share.whole_n:
        parts = [share.whole_n]
    for index, count in enumerate(parts):
        inputs, outputs, _ = _native.transforms_of(layers[index if len(layers) == len(parts) else 0])
        if share.k % (inputs or 1) or count % (outputs or 1):
            raise Declined("a rank's share ends inside a block of a rotation")


def parts_of(format: Format, share: Share, tensors: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Views of a fused layer's tensors, whose first axis is N."""
    alone = [format.tensors(share._replace(parts=[count], whole_n=count)) for count in share.parts]
    lengths = [{stored.field: stored.shape[0] for stored in listed} for listed in alone]
    views = {field: torch.split(tensor, [own[field] for own in lengths]) for field, tensor in tensors.items()}
    return [{field: own[index] for field, own in views.items()} for index in range(len(lengths))]


def linear(
    format: Format,
    share: Share,
    tensors: CheckpointTensors,
    whole: _native.Layer,
    in_place: bool,
    batch_invariant: bool,
) -> Linear:
    """As `Linear.from_tensors`, with this rank's share of the transforms of `whole`."""
    plain = _sources.placeholder(format.scheme, tensors, _sources.typical_scale(tensors), share.k, format.dtype)
    outline = _native.with_transforms_of(plain, whole, share.first_column)
    homes = [(tensors, [""])] if in_place else []
    return Linear._from_sources(outline, "", [Source(tensors)], homes, None, batch_invariant)
