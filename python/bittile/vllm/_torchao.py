"""torchao's checkpoints. bittile takes their tensors as they are stored, which needs no torchao.

vLLM's own method has them put together into torchao's classes first. That holds for the whole load, so either bittile
runs every quantized layer, or none.
"""

import re
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from bittile import Error
from bittile._engines import loaders
from bittile._engines.config import Declarations, Takeover, expect_to_run
from bittile._engines.formats import Declined
from bittile.vllm._takeover import VllmTakeover, logger


class TorchaoTakeover(VllmTakeover):
    stored_config: dict[str, Any]
    _refusal: str | None

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> Takeover:
        own = get_quantization_config("torchao")(None, is_checkpoint_torchao_serialized=True)
        own.stored_config = config
        return cls.of(own, Declarations(config, "torchao", "torchao"))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.linear import LinearBase

        if not isinstance(layer, LinearBase):
            return None
        if "_refusal" not in vars(self):
            self._refusal = self._first_refusal(layer.params_dtype)
        if self._refusal is None:
            return self._taken(layer, prefix)
        self.declarations.report(logger, "every layer", Declined(self._refusal))
        get_current_vllm_config().load_config.safetensors_load_strategy = "torchao"
        own = get_quantization_config("torchao").from_config(self.stored_config)
        return own.get_quant_method(layer, prefix)

    def _taken(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if self._is_quantized(layer, prefix):
            # LoRA and latent attention ask it for its device and its type, which torchao gives as the model's.
            vars(layer)["weight"] = torch.empty(layer.output_size, 0, dtype=layer.params_dtype)  # type: ignore[call-overload]
        else:
            # Some models pass over a tensor whose name they do not find.
            fault = f"{prefix} is quantized, but under another name in the checkpoint; serve it without bittile"
            loaders.add_refused(layer, "_weight_qdata", fault)
        return super().get_quant_method(layer, prefix)

    def _first_refusal(self, dtype: torch.dtype) -> str | None:
        """Of all the layers, before any is made. torchao too can cut them only between groups."""
        files = self.declarations.files
        assert files is not None
        try:
            kinds = set()
            for name, layer in files.layers():
                if re.search(r"\.experts\.\d", name):
                    raise Declined("the plugin does not take torchao's experts")
                kinds.add((files.torchao_format([name], dtype), layer.in_features, layer.out_features))
            for format, k, n in kinds:
                expect_to_run(format, k, n, envs.VLLM_BATCH_INVARIANT)
        except (Declined, Error) as reason:
            return str(reason)
        return None

    def _fallback(self, layer: torch.nn.Module, prefix: str, reason: Declined) -> QuantizeMethodBase | None:
        raise Error(f"bittile cannot run {prefix}, and one of torchao's layers cannot be left to vLLM alone: {reason}")

    def _own_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        return UnquantizedLinearMethod()

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        try:
            return bool(self.declarations.stored_names(prefix, self.packed_modules_mapping))
        except Declined:
            return True
