"""Chooses, layer by layer, between bittile and the method that the engine has for the checkpoint."""

import copy
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from bittile import _native
from bittile._engines.files import Files, Rename, Transforms
from bittile._engines.formats import Declined, Family, Format
from bittile._planning import why_unsupported

NOT_QUANTIZED = "`--quantization bittile` runs quantized checkpoints, and this config.json has no quantization_config"
SAVED_PACKED = "bittile saved this model packed, which engines cannot cut; serve the checkpoint that it was loaded from"

# A `quant_method`, as bittile's readers spell it.
Reader = Family | Literal["mxfp8", "auto-round"]

_USUAL_PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_EXCLUSIONS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules", "exclude")
_LISTS_OF_LAYERS = (*_EXCLUSIONS, "targets", "quantized_layers", "layer_quant_config", "extra_config")


class Declarations:
    """What a quantization config says of each layer. The `reader` is `None` if the plugin takes none of them."""

    def __init__(self, config: Mapping[str, Any], method: str, reader: Reader | None) -> None:
        # Engines put their own names of methods in its place.
        self._config = json.loads(json.dumps({**config, "quant_method": reader}, default=str))
        self.reader, self._refusal = reader, f"the plugin does not take {method} checkpoints"
        self._reported: set[tuple[str, str]] = set()
        schemes = (self._config.pop("transform_config", None) or {}).get("config_groups", {}).values()
        # Whether any is left for run time.
        self.rotations = any(use["location"] in ("input", "output") for scheme in schemes for use in scheme["apply"])
        self.files: Files | None = None
        if reader == "auto-round":
            # The engine says which layers are quantized. Without these keys, fewer names can be mistaken for patterns.
            for key in ("block_name_to_quantize", "to_quant_block_names"):
                self._config.pop(key, None)
            extra = self._config.get("extra_config") or {}
            self._config["extra_config"] = {name: own for name, own in extra.items() if own.get("bits", 0) < 16}

    def changed(self, **keys: object) -> "Declarations":
        other = copy.copy(self)
        other._config = self._config | keys
        return other

    def rename(self, rename: Rename, rename_pattern: Callable[[str], str | None] = str) -> None:
        """Follows an engine that has other names for the layers than the checkpoint."""

        def renamed(name: str) -> list[str]:
            if name.startswith("re:"):
                return [f"re:{pattern}" for pattern in [rename_pattern(name[3:])] if pattern is not None]
            return rename([name]) if "." in name else [name]

        def visit(key: str, value: object) -> object:
            if isinstance(value, dict) and key in _LISTS_OF_LAYERS:
                return {new: own for name, own in value.items() for new in renamed(name)}
            if isinstance(value, list) and key in _LISTS_OF_LAYERS:
                return [new for name in value for new in renamed(name)]
            return {name: visit(name, own) for name, own in value.items()} if isinstance(value, dict) else value

        self._config = visit("", self._config)
        if self.files is not None:
            self.files.rename(rename)

    def of_linear(self, prefix: str, fused: Mapping[str, Sequence[str]], dtype: torch.dtype) -> Format:
        """`fused` gives the checkpoint's layers behind each of the engine's."""
        if self.reader == "torchao":
            return self._files().torchao_format(self.stored_names(prefix, fused), dtype)
        return self._format(_parts(prefix, fused), prefix, dtype)

    def stored_names(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
        return self._files().names(_parts(prefix, fused), prefix)

    def transforms(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> Transforms | None:
        """Of a linear layer."""
        if not self.rotations and self.reader != "torchao":
            return None
        if not (names := self.stored_names(prefix, fused)):
            raise Declined("its rotations are unknown, since no quantized layer is stored under its name")
        return self._files().transforms(names)

    def rotated_plain(self) -> list[str]:
        """The weights that are rotated at run time and are not quantized."""
        return self.files.rotated_plain if self.rotations and self.files is not None else []

    def may_rotate(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> bool:
        try:
            return bool(self.rotations) and self.transforms(prefix, fused) is not None
        except Declined:
            return True

    def of_experts(self, prefix: str, projections: Sequence[str], dtype: torch.dtype) -> Format:
        names = [f"{prefix}.0.{name}" for name in projections]
        # A writer may have left out single experts.
        lists = (self._config.get(key) or () for key in _EXCLUSIONS)
        names += [name for listed in lists for name in listed if re.match(rf"{re.escape(prefix)}\.\d", name)][:1]
        if self.rotations and self._files().transforms(self._files().names(names, prefix)):
            # No fallback: the engines' own methods would leave the rotation out.
            raise _native.Error(f"{prefix}: rotating the inputs or outputs of experts at run time is not supported")
        return self._format(names, prefix, dtype)

    def report(self, logger: logging.Logger, prefix: str, reason: Declined) -> None:
        """Logs one line for all the layers that differ only in their numbers."""
        layers = "every layer" if str(reason) == self._refusal else re.sub(r"(?<=\.)\d+(?=\.|$)", "*", prefix)
        if (layers, str(reason)) not in self._reported:
            self._reported.add((layers, str(reason)))
            logger.warning("bittile leaves %s to the engine's own method: %s", layers, reason)

    def report_refusal(self, logger: logging.Logger) -> None:
        self.report(logger, "", Declined(self._refusal))

    def _files(self) -> Files:
        if self.files is None:
            raise Declined("only the checkpoint's files describe it, and the engine does not say where they are")
        return self.files

    def _format(self, names: Sequence[str], whole: str, dtype: torch.dtype) -> Format:
        if self.reader is None:
            raise Declined(self._refusal)
        config = json.dumps(self._config)
        try:
            found = {_native.scheme_from_config(config, name, dtype) for name in names}
            declared = found.pop() or (None if found else _native.scheme_from_config(config, whole, dtype))
        except _native.Error as error:
            raise Declined(str(error)) from None
        if found:
            raise Declined("its parts are quantized in different ways")
        if declared is None:
            raise Declined("the config does not quantize a layer of this name")
        format = Format(_family(self.reader, *declared), *declared, dtype)
        if not _has_act_order(self._config) or format.group is None:
            return format
        if format.family != "gptq":
            raise Declined("the plugin takes act-order only from GPTQ")
        return dataclasses.replace(format, has_act_order=True)


def _parts(prefix: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
    parent, dot, last = prefix.rpartition(".")
    return [parent + dot + part for part in fused.get(last) or _USUAL_PARTS.get(last) or [last]]


def _family(reader: Reader, scheme: str, layout: str) -> Family:
    """AutoRound has no tensors of its own, and NVFP4 experts among FP8 layers have those of their writer."""
    if reader == "auto-round":
        floats: Family = "fp8" if re.search(r":b\d+x", scheme) else "compressed-tensors"
        return "gptq" if layout.startswith("gptq") else "awq" if layout == "awq" else floats
    if reader == "fp8" or reader == "mxfp8":
        return "modelopt" if layout == "modelopt" else "compressed-tensors" if ":global" in scheme else "fp8"
    return reader


def _has_act_order(config: Mapping[str, Any]) -> bool:
    return (
        bool(config.get("desc_act") and config.get("group_size") != -1)
        or config.get("actorder") in (True, "group", "dynamic")
        or any(_has_act_order(own) for own in config.values() if isinstance(own, dict))
    )


def expect_to_run(format: Format, k: int, n: int, batch_invariant: bool) -> None:
    try:
        reason = why_unsupported(format.scheme, k, n, dtype=format.dtype, batch_invariant=batch_invariant)
    except _native.Error as error:
        reason = str(error)
    if reason is not None:
        raise Declined(reason)


class Takeover:
    """Mixed into the engine's own config of the checkpoint, whose class, name and fields many models look at.

    The engine so keeps everything but the quantized linear layers and experts: KV-cache scales, embeddings, the head.
    """

    declarations: Declarations

    @classmethod
    def of(cls, own: object, declarations: Declarations) -> "Takeover":
        config = _blank(cls, type(own))
        vars(config).update(vars(own), declarations=declarations)
        return config

    def __reduce__(self) -> tuple[object, ...]:
        return _blank, type(self).__bases__, vars(self)


@functools.cache
def _mixed(takeover: type, own: type) -> type[Takeover]:
    return type(own.__name__, (takeover, own), {})


def _blank(takeover: type, own: type) -> Takeover:
    return object.__new__(_mixed(takeover, own))
