"""What stands between an engine's loaders and a layer's parameters."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from bittile import _native
from bittile._engines import conversions
from bittile._engines.files import Transforms, digest
from bittile._engines.formats import Format, Share, Stored

Loader = Callable[..., object]


def converting(loader: Loader, layer: str, format: Format, share: Share, stored: Stored) -> Loader:
    """The layer's own `loader`, after `conversions.arrived`."""

    def load(own: Loader, param: torch.Tensor, loaded_weight: torch.Tensor, *args: object, **kwargs: object) -> object:
        if stored.field == "codes" and param.dtype == loaded_weight.dtype != stored.dtype:
            # vLLM runs some FP8 layers dequantized, without bittile, and gives their weight the type that arrives.
            return own(param, loaded_weight, *args, **kwargs)
        before = param.data.clone() if stored.extent == "column" else None
        outcome = own(param, conversions.arrived(layer, format, share, stored, loaded_weight), *args, **kwargs)
        if before is not None and ((before != stored.blank_value) & (before != param.data)).any():
            raise _native.Error(f"{layer}: its parts share their input, so their {stored.name} cannot differ")
        return outcome

    return _around(loader, load)


def of_one_value(loader: Loader) -> Loader:
    """For experts. Under its own name, up's input scale would overwrite the gate's."""

    def load(
        own: Loader, param: torch.Tensor, loaded_weight: torch.Tensor, weight_name: str, *args: object, **kwargs: object
    ) -> object:
        return own(param, loaded_weight, "weight_scale", *args, **kwargs)

    return _around(loader, load)


def of_gate_and_up(loader: Loader, rows: int) -> Loader:
    """For experts. Llama 4 hands over a stack of all `rows` of scales as if it were the gate's."""

    def load(own: Loader, param: torch.Tensor, loaded_weight: torch.Tensor, *args: object, **kwargs: object) -> object:
        if loaded_weight.dim() != 3 or loaded_weight.size(1) != rows or kwargs.get("shard_id") != "w1":
            return own(param, loaded_weight, *args, **kwargs)
        gate, up = loaded_weight.chunk(2, 1)
        own(param, gate, *args, **kwargs)
        return own(param, up, *args, **kwargs | {"shard_id": "w3"})

    return _around(loader, load)


def _around(loader: Loader, load: Loader) -> Loader:
    """Engines read a loader's signature and attributes, and free a layer only if its loaders are its methods."""
    if not isinstance(loader, MethodType):
        return functools.wraps(loader)(lambda *args, **kwargs: load(loader, *args, **kwargs))
    function = loader.__func__

    @functools.wraps(function)
    def method(layer: torch.nn.Module, *args: object, **kwargs: object) -> object:
        return load(MethodType(function, layer), *args, **kwargs)

    return MethodType(method, loader.__self__)


def add_unused(layer: torch.nn.Module, name: str, format: Format, prefix: str) -> None:
    """Gives the tensors that are not packed a place to go."""
    for own in format.unused:
        _add_empty(layer, prefix + own, lambda _: True, "")
    for own in format.zeroed:
        fault = f"{name}: its scheme is symmetric, but {own} is not 0"
        _add_empty(layer, prefix + own, lambda tensor: not tensor.float().any(), fault)


def add_refused(layer: torch.nn.Module, name: str, fault: str) -> None:
    _add_empty(layer, name, lambda _: False, fault)


def add_transforms(layer: torch.nn.Module, name: str, transforms: Transforms) -> None:
    for path, digests in transforms.digests.items():
        child, _, last = path.rpartition(".")
        if child and not hasattr(layer, child):
            layer.add_module(child, torch.nn.Module())
        fault = f"{name}: {path} is not the one that the model started with; start it again from the new checkpoint"
        _add_empty(layer.get_submodule(child), last, functools.partial(_is_among, digests), fault)


def _is_among(digests: set[bytes], tensor: torch.Tensor) -> bool:
    return digest(tensor) in digests


def _add_empty(module: torch.nn.Module, name: str, is_right: Callable[[torch.Tensor], bool], fault: str) -> None:
    def check(param: torch.Tensor, loaded_weight: torch.Tensor, *args: object, **kwargs: object) -> bool:
        if not is_right(loaded_weight):
            raise _native.Error(fault)
        return True

    # vLLM's layerwise reload drops what comes after a layer's last weight, by a wrapper of this name. It leaves a
    # loader alone that seems to have that wrapper already.
    @functools.wraps(check, assigned=())
    def online_process_loader(*args: Any, **kwargs: Any) -> bool:  # noqa: ANN401
        return check(*args, **kwargs)

    online_process_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    parameter = torch.nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
    vars(parameter)["weight_loader"] = online_process_loader
    module.register_parameter(name, parameter)
