"""Claims a checkpoint, and gives each of its layers bittile's method or SGLang's own."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from sglang.srt.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod

from bittile import Error
from bittile._engines.config import NOT_QUANTIZED, SAVED_PACKED, Declarations, Reader, Takeover
from bittile._engines.files import Files
from bittile._engines.formats import Declined

logger = logging.getLogger("sglang.bittile")

_READERS: dict[str, Reader] = {
    "compressed-tensors": "compressed-tensors",
    "gptq": "gptq",
    "awq": "awq",
    "fp8": "fp8",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "auto-round": "auto-round",
    "quark": "quark",
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# What SGLang adds to the checkpoint's config.
_ADDED = ("hf_config", "packed_modules_mapping")


def architecture(own: Callable[[Any], object], model_config: Any) -> object:  # noqa: ANN401
    """For a method that it does not list, SGLang takes a Mixtral that runs every expert on every token."""
    stored = getattr(model_config.hf_config, "quantization_config", None)
    if model_config.quantization != "bittile" or not stored or stored.get("quant_method") not in _READERS:
        return own(model_config)
    model_config.quantization = "compressed-tensors"
    try:
        return own(model_config)
    finally:
        model_config.quantization = "bittile"


def no_runner(server_args: Any, hf_config: object) -> dict[str, str]:  # noqa: ANN401
    """For gpt-oss, SGLang would choose one of its own runners of experts, as if the user had."""
    given = resolving_view(server_args)
    is_open = given.quantization == "bittile" and given.moe_runner_backend == "auto"
    return {"moe_runner_backend": "auto"} if is_open else {}


def _folder(model: str) -> str:
    """Layers are made before SGLang fetches the weights, so this fetches them to where SGLang will look."""
    from sglang.srt.model_loader.weight_utils import download_weights_from_hf
    from sglang.srt.runtime_context import get_model

    if os.path.isdir(model):
        return model
    options = get_model()
    download_weights_from_hf(model, options.download_dir, ["*.json"], options.revision)
    return str(download_weights_from_hf(model, options.download_dir, ["*.safetensors"], options.revision))


class BittileConfig(QuantizationConfig):
    """Has no instances: it makes SGLang's own config for the checkpoint, with `_Takeover` mixed in."""

    def __new__(cls) -> "BittileConfig":
        raise ValueError(NOT_QUANTIZED)

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: dict[str, Any], user_quant: str | None) -> str | None:
        return "bittile" if user_quant == "bittile" else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Takeover:
        stored = {key: value for key, value in config.items() if key not in _ADDED}
        claims = (own.override_quantization_method(stored, None) for own in QUANTIZATION_METHODS.values())
        method = stored["quant_method"].lower()
        if method == "bittile":
            raise ValueError(SAVED_PACKED)
        # SGLang has no method of that name for NVIDIA's GPUs.
        unclaimed = "gptq_marlin" if method == "gptq" else method
        own = get_quantization_config(next(filter(None, claims), unclaimed)).from_config(config)
        taken = _Takeover.of(own, Declarations(stored, method, _READERS.get(method)))
        if "hf_config" in config:
            taken.declarations.files = Files(functools.partial(_folder, config["hf_config"].name_or_path))
        vars(taken)["fused_layers"] = config.get("packed_modules_mapping") or {}
        return taken


class _Takeover(Takeover):
    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:  # noqa: ANN401
        super().apply_weight_name_mapper(hf_to_sglang_mapper)  # type: ignore[misc]
        self.declarations.rename(hf_to_sglang_mapper.apply_list)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # That layer imports the registry of configs.
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

        from bittile.sglang._methods import BittileLinearMethod, BittileMoEMethod

        for name in self.declarations.rotated_plain():
            raise Error(f"{name} is not quantized and is rotated at run time, and SGLang applies no rotations")
        # A bare `LinearBase` is only SGLang asking whether a name is quantized.
        is_layer = isinstance(layer, LinearBase | FusedMoE) and type(layer) is not LinearBase
        if is_layer and self._is_quantized(layer, prefix):
            kind = BittileLinearMethod if isinstance(layer, LinearBase) else BittileMoEMethod
            try:
                return kind(self, layer, prefix)
            except Declined as reason:
                if self._may_rotate(layer, prefix):
                    raise Error(f"bittile cannot run {prefix}, and SGLang applies no rotations: {reason}") from None
                self.declarations.report(logger, prefix, reason)
        return self._own_method(layer, prefix)

    def _may_rotate(self, layer: torch.nn.Module, prefix: str) -> bool:
        if isinstance(layer, LinearBase):
            return self.declarations.may_rotate(prefix, vars(self)["fused_layers"])
        return any(self.declarations.may_rotate(f"{prefix}.0.{name}", {}) for name in _PROJECTIONS)

    def _own_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        # Having no kernel for the layer raises all kinds of errors. One that matters comes again if bittile declines.
        with contextlib.suppress(Exception):
            method = self._own_method(layer, prefix)
            vars(layer).pop("scheme", None)
            # Its plain AWQ has no method for experts.
            if method is None and self.get_name() == "awq":  # type: ignore[attr-defined]
                return True
            return not isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod | None)
        return True
