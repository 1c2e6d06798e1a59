"""Models of transformers whose quantized layers are bittile's."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers

from bittile._device import DeviceLike, resolve
from bittile._module import PackedModule
from bittile._native import Error
from bittile._transformers import loading, modules
from bittile._transformers.quantizer import BittileConfig

_REFUSED = {
    "distributed_config": "the model is on one `device`",
    "tp_plan": "the model is on one `device`",
    "quantization_config": "give a `scheme`",
    "gguf_file": "read its layers with `bittile.Checkpoint`",
    "state_dict": "load it into the model afterwards",
    "variant": "give a folder that holds only one",
}


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: DeviceLike = None,
    scheme: str | None = None,
    skip: str | Iterable[str] = (),
    batch_invariant: bool = False,
    description: dict[str, object] | None = None,
    model_class: Any = transformers.AutoModelForCausalLM,  # noqa: ANN401
    **kwargs: Any,  # noqa: ANN401
) -> Any:  # noqa: ANN401
    """What `model_class.from_pretrained(source, **kwargs)` gives, with bittile's linear layers and experts.

    `source` is a folder or a hub id: of a quantized checkpoint, of a model that was saved from here, or with a `scheme`
    of an unquantized model, which is rounded to nearest. A module whose path contains a text of `skip` stays torch's,
    dequantized if need be. `description` is as for `Checkpoint.moe`, and the other options are as for `Linear`.
    A `device_map` has to come to one device.
    """
    for name, way_out in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise Error(f"bittile.from_pretrained takes no `{name}`; {way_out}")
    if (device_map := kwargs.pop("device_map", None)) is not None:
        device = _only_device(device_map, device)
    place, wants_info = resolve(device)[1], kwargs.pop("output_loading_info", False)
    options = BittileConfig(scheme, [skip] if isinstance(skip, str) else list(skip), description)
    model, packed, info = loading.read(source, model_class, options, kwargs)
    model.to(place)
    for path in list(packed):
        with loading.naming(path):
            model.set_submodule(path, modules.build(packed.pop(path), device, batch_invariant).eval())
    return (model, info) if wants_info else model


def reload(model: torch.nn.Module, source: str | os.PathLike[str], **kwargs: Any) -> None:  # noqa: ANN401
    """Gives a model from `from_pretrained` the weights of `source`, at the old addresses. A refusal changes nothing.

    An unquantized `source` takes the model's `scheme`. Adapters stay as they are. `kwargs` are the hub's options.
    """
    inner = next((own for own in model.modules() if isinstance(own, transformers.PreTrainedModel)), None)
    options = getattr(getattr(inner, "config", None), "quantization_config", None)
    if inner is None or not isinstance(options, BittileConfig):
        raise Error("bittile.reload takes a model from bittile.from_pretrained")
    if unknown := sorted(kwargs.keys() - loading.HUB_OPTIONS):
        raise TypeError(f"reload() got an unexpected keyword argument {unknown[0]!r}")
    new, packed, info = loading.read(source, type(inner), options, kwargs | {"dtype": inner.dtype}, is_reload=True)
    if info["missing_keys"]:
        raise Error(f"{source} lacks `{min(info['missing_keys'])}`")

    layers = {_unwrapped(path): own for path, own in inner.named_modules() if isinstance(own, PackedModule)}
    if differing := layers.keys() ^ packed.keys():
        raise Error(f"`{min(differing)}` is quantized in only one of the model and {source}")
    old, values = {_unwrapped(key): own for key, own in inner.state_dict().items()}, new.state_dict()
    for key, value in values.items():
        if key not in old or old[key].shape != value.shape:
            raise Error(f"{source} has a `{key}` of the shape {list(value.shape)}, which the model has not")
    _expect_same_ties(old, values)
    staged = {}
    for path, layer in layers.items():
        with loading.naming(path):
            staged[path] = modules.packed_like(layer, packed.pop(path))

    for path, layer in layers.items():
        layer._copy(staged.pop(path))
    with torch.inference_mode():
        for key, value in values.items():
            old[key].copy_(value)


def _only_device(device_map: DeviceLike | Mapping[str, DeviceLike], device: DeviceLike) -> DeviceLike:
    """The one device that a `device_map` names, or leaves to choose."""
    if isinstance(device_map, str) and device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        if device is None and (count := torch.cuda.device_count()) > 1:
            raise Error(f"device_map={device_map!r} would spread the model over {count} GPUs; give one `device`")
        return device
    named = list(device_map.values()) if isinstance(device_map, Mapping) else [device_map]
    named = named if device is None else [device, *named]
    if not named or "disk" in named or len({resolve(own)[1] for own in named}) > 1:
        raise Error(f"the model runs on one device, but `device_map` and `device` name {named}")
    return named[0]


def _unwrapped(path: str) -> str:
    """Without the steps that PEFT's wrappers add."""
    return ".".join(step for step in path.split(".") if step not in ("base_layer", "original_module"))


def _expect_same_ties(old: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    firsts: dict[int, str] = {}
    for key in values:
        first = firsts.setdefault(old[key].data_ptr(), key)
        if first != key and old[key].numel() and not torch.equal(values[first], values[key]):
            raise Error(f"`{first}` and `{key}` are one tensor in the model, but their new values differ")
