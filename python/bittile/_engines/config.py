"""Chooses, layer by layer, between bittile and the method that the engine has for the checkpoint."""

import functools
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bittile import _native
from bittile._engines.formats import Declined, Family, Format
from bittile._planning import scheme_from_config, why_unsupported

NOT_QUANTIZED = "`--quantization bittile` runs quantized checkpoints, and this config.json has no quantization_config"
SAVED_PACKED = "bittile saved this model packed, which engines cannot cut; serve the checkpoint that it was loaded from"

_USUAL_PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_LISTS_OF_LAYERS = "ignore targets modules_to_not_convert ignored_layers exclude_modules quantized_layers".split()


class Declarations:
    """What a quantization config says of each layer. The `family` is `None` if the plugin takes none of them."""

    def __init__(self, config: Mapping[str, Any], method: str, family: Family | None) -> None:
        # Engines put their own names of methods in its place.
        self._config = json.loads(json.dumps({**config, "quant_method": family}, default=str))
        self._family, self._refusal = family, f"the plugin does not take {method} checkpoints"
        self._reported: set[tuple[str, str]] = set()

    def rename(self, rename: Callable[[list[str]], list[str]]) -> None:
        """Follows an engine that has other names for the layers than the checkpoint."""

        def renamed(name: str) -> list[str]:
            return rename([name]) if "." in name and not name.startswith("re:") else [name]

        def visit(key: str, value: object) -> object:
            if isinstance(value, dict) and key in _LISTS_OF_LAYERS:
                return {new: own for name, own in value.items() for new in renamed(name)}
            if isinstance(value, list) and key in _LISTS_OF_LAYERS:
                return [new for name in value for new in renamed(name)]
            return {name: visit(name, own) for name, own in value.items()} if isinstance(value, dict) else value

        self._config = visit("", self._config)

    def of_linear(self, prefix: str, fused: Mapping[str, Sequence[str]], dtype: torch.dtype) -> Format:
        """`fused` gives the checkpoint's layers behind each of the engine's."""
        parent, dot, last = prefix.rpartition(".")
        parts = fused.get(last) or _USUAL_PARTS.get(last) or [last]
        return self._format([parent + dot + part for part in parts], prefix, dtype)

    def of_experts(self, prefix: str, projections: Sequence[str], dtype: torch.dtype) -> Format:
        return self._format([f"{prefix}.0.{name}" for name in projections], prefix, dtype)

    def report(self, logger: logging.Logger, prefix: str, reason: Declined) -> None:
        """Logs one line for all the layers that differ only in their numbers."""
        layers = "every layer" if str(reason) == self._refusal else re.sub(r"(?<=\.)\d+(?=\.|$)", "*", prefix)
        if (layers, str(reason)) not in self._reported:
            self._reported.add((layers, str(reason)))
            logger.warning("bittile leaves %s to the engine's own method: %s", layers, reason)

    def _format(self, names: Sequence[str], whole: str, dtype: torch.dtype) -> Format:
        if self._family is None:
            raise Declined(self._refusal)
        try:
            found = {scheme_from_config(self._config, name, dtype=dtype) for name in names}
            declared = found.pop() or (None if found else scheme_from_config(self._config, whole, dtype=dtype))
        except _native.Error as error:
            raise Declined(str(error)) from None
        if found:
            raise Declined("its parts are quantized in different ways")
        if declared is None:
            raise Declined("the config does not quantize a layer of this name")
        if _has_act_order(self._config):
            raise Declined("the plugin does not take act-order")
        return Format(self._family, *declared, dtype, self._is_in_words(declared[0]))

    def _is_in_words(self, scheme: str) -> bool:
        integers = re.match(r"w=int(\d)", scheme)
        if self._family != "compressed-tensors" or integers is None:
            return False
        answers = {
            (group.get("format") or self._config.get("format")) == "pack-quantized"
            for group in self._config["config_groups"].values()
            if isinstance(group, dict)
            and (group.get("weights") or {}).get("num_bits") == int(integers[1])
            and group["weights"].get("type", "int") == "int"
            and (group.get("input_activations") is None) == bool(re.search(r",a=b?f16", scheme))
        }
        if len(answers) != 1:
            raise Declined("the config does not say whether its codes are packed")
        return True in answers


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
