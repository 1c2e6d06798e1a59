"""Claims a checkpoint, and gives each of its layers bittile's method or vLLM's own.

Every vLLM process imports this file, whether or not it uses bittile, so the layers are imported only when needed.
"""

import contextlib
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from bittile._engines.config import NOT_QUANTIZED, SAVED_PACKED, Declarations, Takeover
from bittile._engines.formats import Declined, Family

# vLLM's handlers and level serve only the loggers under its name.
logger = init_logger("vllm.bittile")

# Some methods depend on the kind of model, which `from_config` is not told. So the choice travels under this key.
_OWN_METHOD = "bittile_takes_over"
_FAMILIES: dict[str, Family] = {
    "compressed-tensors": "compressed-tensors",
    "auto_gptq": "gptq",
    "auto_awq": "awq",
    "fp8": "fp8",
    "modelopt": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mxfp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
}


class BittileConfig(QuantizationConfig):
    """Has no instances: it makes vLLM's own config for the checkpoint, with `_Takeover` mixed in."""

    def __new__(cls) -> "BittileConfig":
        raise ValueError(NOT_QUANTIZED)

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        if user_quant != "bittile":
            return None
        claims = (
            get_quantization_config(name).override_quantization_method(hf_quant_cfg, None, hf_config=hf_config)
            for name in QUANTIZATION_METHODS
        )
        method = next(filter(None, claims), hf_quant_cfg["quant_method"])
        added = {_OWN_METHOD: method}
        # vLLM reads this file only under its own name for the method.
        if method == "modelopt_mixed" and not {"quantized_layers", "quantization"} & hf_quant_cfg.keys():
            source, revision = (getattr(hf_config, key, None) for key in ("_name_or_path", "_commit_hash"))
            added |= get_hf_file_to_dict("hf_quant_config.json", source, revision) or {}
        for holder in (hf_config, getattr(hf_config, "text_config", None)):
            for key in ("quantization_config", "compression_config"):
                if config := getattr(holder, key, None):
                    config.update(added)
        return "bittile"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Takeover:
        config = dict(config)
        method = config.pop(_OWN_METHOD, config["quant_method"])
        if method == "bittile":
            raise ValueError(SAVED_PACKED)
        own = get_quantization_config(method).from_config(config)
        family = None if method == "mxfp8" else _FAMILIES.get(own.get_name())
        return _Takeover.of(own, Declarations(config, method, family))


class _Takeover(Takeover):
    packed_modules_mapping: dict[str, list[str]]

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:  # noqa: ANN401
        super().apply_vllm_mapper(hf_to_vllm_mapper)  # type: ignore[misc]
        self.declarations.rename(hf_to_vllm_mapper.apply_list)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from bittile.vllm._linear import BittileLinearMethod
        from bittile.vllm._moe import BittileMoEMethod

        if isinstance(layer, LinearBase | RoutedExperts) and self._is_quantized(layer, prefix):
            kind = BittileLinearMethod if isinstance(layer, LinearBase) else BittileMoEMethod
            try:
                method = kind(self, layer, prefix)
            except Declined as reason:
                self.declarations.report(logger, prefix, reason)
            else:
                if not torch.cuda.is_available():
                    logger.warning_once("There is no GPU, so bittile's kernels run on its simulator, very slowly.")
                return method
        return self._own_method(layer, prefix)

    def declarations_of(self, layer: torch.nn.Module, prefix: str) -> Declarations:
        """AutoRound's integers are stored as GPTQ's or AWQ's, with settings for each layer that vLLM works out."""
        own: Any = self
        if own.get_name() != "inc" or own.data_type != "int":
            return self.declarations
        found = own.config_parser.resolve(layer, prefix)
        family: Family = "awq" if found.packing_format.endswith("awq") else "gptq"
        config = {"bits": found.bits, "group_size": found.group_size} | ({"sym": found.sym} if family == "gptq" else {})
        return Declarations(config, "auto-round", family)

    def _own_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        """vLLM knows best, since it also looks at the checkpoint's tensors, and models add to its exclusions."""
        from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

        # Having no kernel for the layer raises all kinds of errors. One that matters comes again if bittile declines.
        with contextlib.suppress(Exception), skip_checkpoint_backend_selection():
            method = self._own_method(layer, prefix)
            vars(layer).pop("scheme", None)
            return not isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod | None)
        return True
