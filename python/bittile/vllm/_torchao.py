"""torchao's checkpoints. bittile takes their tensors as they are stored, which needs no torchao.

vLLM's own method has them put together into torchao's classes first. That holds for the whole load, so either bittile
runs every quantized layer, or none.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from bittile import Error
from bittile._engines.config import Declarations, Takeover
from bittile._engines.formats import Declined
from bittile.vllm._takeover import VllmTakeover, logger


class TorchaoTakeover(VllmTakeover):
    stored_config: dict[str, Any]

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> Takeover:
        own = get_quantization_config("torchao")(None, is_checkpoint_torchao_serialized=True)
        own.stored_config = config
        return cls.of(own, Declarations(config, "torchao", "torchao"))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.config import get_current_vllm_config

        assert self.declarations.files is not None
        if (refusal := self.declarations.files.refusal(of_every_layer=True)) is None:
            return super().get_quant_method(layer, prefix)
        self.declarations.report(logger, "every layer", Declined(refusal))
        get_current_vllm_config().load_config.safetensors_load_strategy = "torchao"
        return get_quantization_config("torchao").from_config(self.stored_config).get_quant_method(layer, prefix)

    def _fallback(self, layer: torch.nn.Module, prefix: str, reason: Declined) -> QuantizeMethodBase | None:
        raise Error(f"bittile cannot run {prefix}, and one of torchao's layers cannot be left to vLLM alone: {reason}")

    def _own_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        try:
            return bool(self.declarations.stored_names(prefix, self.packed_modules_mapping))
        except Declined:
            return True
