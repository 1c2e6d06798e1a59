"""A rotated layer that stays with vLLM, among layers that bittile runs."""

from typing import Any

import torch
from compressed_tensors.utils import is_match
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_layer_partition_names,
    get_schemes_args,
)

from bittile._engines.files import Files


def why_wrong(method: Any, config: Any, layer: torch.nn.Module, prefix: str, files: Files) -> str | None:  # noqa: ANN401
    """What vLLM's `method` would leave out. Alone it fails on the tensors of these, which bittile's layers now take."""
    if layer.has_bias:
        return "takes no bias"
    online = [args for _, _, args in get_schemes_args(config.transform_config) if args.is_online()]
    for part in get_layer_partition_names(prefix, config.packed_modules_mapping):
        sides = [args.location for args in online if is_match(part, layer, args.targets, args.ignore)]
        if len(set(sides)) < len(sides):
            return "has only one rotation for each side"
    for name, scheme, _ in (*method.input_tfms.values(), *method.output_tfms.values()):
        if scheme.type == "random-matrix":
            return "scales every matrix as if it were a Hadamard matrix"
        if scheme.randomize:
            return "permutes no rotation"
        if scheme.requires_grad and scheme.type == "hadamard":
            return "would not use the learned matrix"
        if not files.shares_matrices(name):
            return "has one matrix for all layers of a size"
    return None


def bring_matrices(method: Any, files: Files) -> None:  # noqa: ANN401
    """Layers that share a matrix store it once. vLLM's method would never get it if it went to one of bittile's."""
    create = method.create_weights

    def create_weights(*args: object, **kwargs: object) -> None:
        create(*args, **kwargs)
        for transform in filter(None, (method.input_transform, method.output_transform)):
            for index, partition in transform.weight.partitions.items():
                name, scheme, _ = transform.transforms[index]
                if scheme.type != "hadamard":
                    partition.data.copy_(files.shared_matrix(name, len(partition.data)))

    method.create_weights = create_weights
