"""Reads a model to the host: transformers takes the plain weights, and the quantized ones are set aside by path."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from bittile import _native
from bittile._native import Checkpoint, Error, Layer
from bittile._state import RECORD
from bittile._transformers import experts, rounding
from bittile._transformers.modules import QuantizedExperts, QuantizedLinear, Weights, is_experts, linear_shape
from bittile._transformers.quantizer import METHOD, STAND_INS, BittileConfig, Loading, vacate

_FETCH_OPTIONS = {"cache_dir", "force_download", "local_files_only", "revision", "token"}
HUB_OPTIONS = _FETCH_OPTIONS | {"subfolder", "trust_remote_code"}

_State = dict[str, torch.Tensor]
_Packed = dict[str, Weights]


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{path}: {error}") from None


def read(
    source: str | os.PathLike[str],
    model_class: Any,  # noqa: ANN401
    options: BittileConfig,
    kwargs: dict[str, Any],
    is_reload: bool = False,
) -> tuple[Any, _Packed, dict[str, Any]]:
    """The model, in which the quantized modules have no weights; those weights; and transformers' report."""
    hub = {name: kwargs.pop(name) for name in HUB_OPTIONS & kwargs.keys()}
    folder, old_dtype = _folder(source, hub), kwargs.pop("torch_dtype", None)
    dtype: Any = kwargs.pop("dtype", None) or old_dtype or "auto"
    config, kwargs = _config(source, hub, kwargs)
    declared: dict[str, Any] = {}
    for own in (config.get_text_config(decoder=True), config):
        declared = vars(own).pop("quantization_config", None) or declared

    is_saved = declared.get("quant_method") == METHOD
    has_tensors = any(folder.glob("*.safetensors"))
    checkpoint = Checkpoint(folder) if not is_saved and (declared or has_tensors) else None
    if not is_saved and not (checkpoint and checkpoint.layer_names()):
        if options.scheme is None:
            raise Error(f'{source} is not quantized; load it with a `scheme`, such as "W4A16"')
        loading = {"config": config, "dtype": dtype, "quantization_config": Loading(options, [], False)}
        model, info = model_class.from_pretrained(source, output_loading_info=True, **loading, **hub, **kwargs)
        return model, _rounded(model, options), info
    if options.scheme is not None and not is_reload:
        raise Error(f"{source} is quantized already; leave out `scheme`")

    if dtype == "auto":
        dtype = checkpoint.dtype if checkpoint else config.dtype
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    skeleton = _skeleton(model_class, config, hub)
    if checkpoint:
        places = _Places(skeleton, kwargs.get("key_mapping"))
        state, packed, unplaced = _published(checkpoint, places, options, dtype, experts.settings(folder))
    else:
        if options.skip and not is_reload:
            raise Error(f"the layers of {source} are packed already; leave out `skip`")
        options = BittileConfig(**declared)
        (state, packed), unplaced = _saved(folder, skeleton), []
    if skeleton.get_output_embeddings() in map(skeleton.get_submodule, packed):
        skeleton.config.tie_word_embeddings = False
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists() and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
    loading = {"state_dict": state, "dtype": dtype, "quantization_config": Loading(options, list(packed), is_saved)}
    model, info = type(skeleton).from_pretrained(
        None, config=skeleton.config, output_loading_info=True, **loading, **kwargs
    )
    if unplaced and info["missing_keys"]:
        raise Error(f"{unplaced[0]} has no place in the model, and nothing fills `{min(info['missing_keys'])}`")
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return model, packed, info


def _folder(source: str | os.PathLike[str], hub: dict[str, Any]) -> Path:
    subfolder = hub.get("subfolder") or ""
    if os.path.isdir(source):
        return Path(source, subfolder)
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or os.path.exists(source):
        raise Error(f"{source} is neither a folder nor a hub id")
    stem = os.path.join(subfolder, "")
    wanted, others = [f"{stem}*.json", f"{stem}*.safetensors"], [f"{stem}*/*", f"{stem}consolidated*"]
    fetch = {name: hub[name] for name in _FETCH_OPTIONS & hub.keys()}
    return Path(snapshot_download(source, allow_patterns=wanted, ignore_patterns=others, **fetch), subfolder)


def _config(source: str | os.PathLike[str], hub: dict[str, Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config of our own, and the arguments that are not its."""
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return type(given).from_dict(given.to_dict()), kwargs
    config, rest = transformers.AutoConfig.from_pretrained(given or source, return_unused_kwargs=True, **hub, **kwargs)
    return config, {name: own for name, own in kwargs.items() if name in rest}


def _skeleton(model_class: Any, config: object, hub: dict[str, Any]) -> Any:  # noqa: ANN401
    with torch.device("meta"):
        if issubclass(model_class, transformers.PreTrainedModel):
            return model_class._from_config(config)
        return model_class.from_config(config, trust_remote_code=hub.get("trust_remote_code"))


def _rounded(model: Any, options: BittileConfig) -> _Packed:  # noqa: ANN401
    packed: _Packed = {}
    top_k = experts.top_k(model)
    for path in rounding.chosen(model, options):
        with naming(path):
            packed[path] = rounding.quantized(model.get_submodule(path), path, str(options.scheme), top_k)
        vacate(model.get_submodule(path))
    return packed


class _Places:
    """Where transformers puts a checkpoint's tensors in a model."""

    def __init__(self, skeleton: Any, key_mapping: dict[str, str] | None) -> None:  # noqa: ANN401
        self.skeleton, self.state = skeleton, skeleton.state_dict()
        conversions = get_model_conversion_mapping(skeleton, key_mapping)
        self.renamings = [own for own in conversions if isinstance(own, WeightRenaming)]
        self.converters = [own for own in conversions if isinstance(own, WeightConverter)]

    def of(self, key: str) -> tuple[str, bool] | None:
        """The path of its module, and whether it gets there unchanged."""
        for renamings, converters in ((self.renamings, self.converters), ([], [])):
            name, pattern = rename_source_key(key, renamings, converters, self.skeleton.base_model_prefix, self.state)
            if name in self.state:
                return name.rpartition(".")[0], pattern is None
        return None


def _published(
    checkpoint: Checkpoint, places: _Places, options: BittileConfig, dtype: torch.dtype, settings: list[str]
) -> tuple[_State, _Packed, list[str]]:
    """The plain tensors, the packed modules, and the layers that the model has no place for."""
    own_type = dtype if dtype in (torch.float16, torch.bfloat16) else None
    names, state, packed = checkpoint.layer_names(), _State(), _Packed()
    plain = _native.plain_tensor_names(checkpoint)
    for block in checkpoint.moe_names():
        place = places.of(f"{block}.experts.down_proj")
        module = places.skeleton.get_submodule(place[0] if place else "")
        is_routed = re.compile(rf"{re.escape(block)}\.(?!shared).*\.\d+(\.|$)").match
        is_known = is_experts(module) and (options.description or experts.activation(module))
        if place and is_known and not options.skips(place[0]):
            inside = (name.removeprefix(f"{block}.") for name in (*names, *plain) if name.startswith(f"{block}."))
            members = {name.split(".")[0] for name in inside if not is_routed(f"{block}.{name}")} - {"experts"}
            fields = experts.description(places.skeleton, module, members, settings)
            description = json.dumps(fields | (options.description or {}))
            packed[place[0]] = _native.routed_experts(checkpoint, block, description).with_types(own_type)
            names = [name for name in names if not is_routed(name)]
        elif place and not all(places.of(f"{name}.weight") for name in filter(is_routed, names)):
            raise Error(f"the experts of {block} can neither run in {type(module).__name__} nor be dequantized into it")

    dequantized, unplaced = list[str](), list[str]()
    for name in names:
        place = places.of(f"{name}.weight")
        if place is None:
            # transformers then says whether the model may do without it.
            state[f"{name}.weight"] = torch.empty(0)
            unplaced.append(name)
            continue
        layer, shape = checkpoint.layer(name), linear_shape(places.skeleton.get_submodule(place[0]))
        if place[1] and shape and not options.skips(place[0]):
            if shape != (layer.out_features, layer.in_features):
                raise Error(f"{name} is {layer.out_features} x {layer.in_features}, not {shape[0]} x {shape[1]}")
            packed[place[0]] = layer.with_types(own_type)
            continue
        module = places.skeleton.get_submodule(place[0])
        state |= _dequantized(layer, dtype, is_transposed=bool(shape) and not isinstance(module, torch.nn.Linear))
        dequantized += [] if options.skips(place[0]) else [name]
    if dequantized:
        count = f"{len(dequantized)} layers, such as {dequantized[0]},"
        warnings.warn(f"{count} are no plain linear layers of the model, so they are dequantized", stacklevel=2)

    for name in plain:
        place = places.of(name)
        if place is None or place[0] not in packed:
            state[name] = checkpoint.tensor(name) if place else torch.empty(0)
    return state, packed, unplaced


def _dequantized(layer: Layer, dtype: torch.dtype, is_transposed: bool) -> _State:
    if any(own is not None for own in (layer.input_factors, layer.input_rotation, layer.output_rotation)):
        raise Error(f"{layer.name} has rotations or input factors, so it cannot be left to torch")
    weight = layer.dequantize().to(dtype)
    state = {f"{layer.name}.weight": weight.T.contiguous() if is_transposed else weight}
    return state if layer.bias is None else state | {f"{layer.name}.bias": layer.bias}


def _saved(folder: Path, skeleton: torch.nn.Module) -> tuple[_State, _Packed]:
    files, index = {transformers.utils.SAFE_WEIGHTS_NAME}, folder / transformers.utils.SAFE_WEIGHTS_INDEX_NAME
    if index.exists() and not (folder / transformers.utils.SAFE_WEIGHTS_NAME).exists():
        files = set(json.loads(index.read_text())["weight_map"].values())
    by_module: dict[str, _State] = {}
    for file in sorted(files):
        for key, tensor in load_file(folder / file).items():
            path, _, name = key.rpartition(".")
            by_module.setdefault(path, {})[name] = tensor

    modules, packed = dict(skeleton.named_modules()), _Packed()
    for path in [path for path, own in by_module.items() if RECORD in own]:
        if path not in modules:
            raise Error(f"{folder} has the packed weights of `{path}`, which {type(skeleton).__name__} has not")
        kind = QuantizedLinear if STAND_INS[QuantizedLinear] in by_module[path] else QuantizedExperts
        packed[path] = kind, by_module.pop(path)
    plain = {f"{path}.{name}".lstrip("."): own for path, tensors in by_module.items() for name, own in tensors.items()}
    return plain, packed
