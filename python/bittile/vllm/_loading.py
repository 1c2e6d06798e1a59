"""What follows each load, of a linear layer or of experts."""

import hashlib

import torch
from vllm.config import VllmConfig

from bittile import __version__
from bittile._engines.weights import ExpertWeights, LinearWeights


def pack(weights: LinearWeights | ExpertWeights, layer: torch.nn.Module, config: VllmConfig) -> None:
    is_first = not weights.is_packed
    # A direct reload marks the tensors whose memory it will load into.
    weights.pack(layer, keep_storage=any(hasattr(own, "_ckpt") for own in layer.parameters(recurse=False)))
    if is_first and isinstance(config.additional_config, dict):
        # A traced graph holds the packings, which depend on the scales. vLLM's cache of graphs is keyed by its config.
        keys = " ".join(own._key for own in weights.packed)
        seen = f"{config.additional_config.get('bittile', __version__)} {keys}"
        config.additional_config["bittile"] = hashlib.sha256(seen.encode()).hexdigest()
