"""What an engine asks before it has any weights."""

import json
from collections.abc import Mapping

import torch

from bittile import _native
from bittile._device import DeviceLike, resolve


def scheme_from_config(
    config: Mapping[str, object], name: str, *, dtype: torch.dtype | None = None
) -> tuple[str, str] | None:
    """The scheme of the linear layer `name` and the layout of its tensors, or `None` if the config leaves it alone.

    `config` is a model's `config.json`, or only its `quantization_config`. `dtype` replaces the model's type. Ask for
    the parts of a fused layer by their own names. A format that only its tensors can explain raises an error.
    """
    declared = _native.scheme_from_config(json.dumps(dict(config), default=str), name, dtype)
    if declared is None:
        return None
    scheme, layout = declared
    if layout.startswith("awq-"):
        raise _native.Error(
            "AWQ with signed codes, or with codes in order, apart from its checkpoint, is not supported"
        )
    return scheme, layout.removesuffix("-unpacked")


def why_unsupported(
    scheme: str,
    in_features: int,
    out_features: int,
    *,
    dtype: torch.dtype | None = None,
    device: DeviceLike = None,
    batch_invariant: bool = False,
) -> str | None:
    """Why such a layer, or an expert's projection, cannot run on `device`, or `None` if it can."""
    return _native.why_unsupported(resolve(device)[0], scheme, (out_features, in_features), dtype, batch_invariant)
