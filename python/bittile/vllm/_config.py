"""Claims a checkpoint. Every vLLM process imports this file, whether or not it uses bittile."""

from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from bittile._engines.config import NOT_QUANTIZED, SAVED_PACKED, Declarations, Reader, Takeover
from bittile.vllm._takeover import VllmTakeover, logger
from bittile.vllm._torchao import TorchaoTakeover

# Some methods depend on the kind of model, which `from_config` is not told. So the choice travels under this key.
_OWN_METHOD = "bittile_takes_over"
# By vLLM's names of its methods.
_READERS: dict[str, Reader] = {
    "compressed-tensors": "compressed-tensors",
    "auto_gptq": "gptq",
    "auto_awq": "awq",
    "fp8": "fp8",
    "deepseek_v4_fp8": "fp8",
    "modelopt": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mxfp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
    "inc": "auto-round",
    "quark": "quark",
}
# With the other names that a checkpoint may give. A model that bittile has saved is claimed to be refused.
_CLAIMED = {*_READERS, "gptq", "gptq_marlin", "awq", "awq_marlin", "mxfp8", "torchao", "bittile"}


class BittileConfig(QuantizationConfig):
    """Has no instances: it makes vLLM's own config for the checkpoint, with `VllmTakeover` mixed in."""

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
        # As in vLLM, Inkling 2 comes first: its config.json also describes it as ModelOpt's.
        claims = (
            get_quantization_config(name).override_quantization_method(hf_quant_cfg, None, hf_config=hf_config)
            for name in ("inkling2", *QUANTIZATION_METHODS)
        )
        method: str = next(filter(None, claims), hf_quant_cfg["quant_method"])
        if method not in _CLAIMED:
            # vLLM and its models go by this name too, so they then do all that they do without the flag.
            Declarations({}, method, None).report_refusal(logger)
            return method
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
        if method == "torchao":
            return TorchaoTakeover.of_config(config)
        own = get_quantization_config(method).from_config(config)
        reader = "mxfp8" if method == "mxfp8" else _READERS.get(own.get_name())
        return VllmTakeover.of(own, Declarations(config, method, reader))
