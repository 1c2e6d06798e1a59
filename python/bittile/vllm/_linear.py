"""vLLM's method for a linear layer that bittile runs."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, register_weight_loader_v2_supported_method

from bittile._engines.formats import Declined
from bittile._engines.weights import LinearWeights
from bittile.vllm._loading import pack


@register_weight_loader_v2_supported_method
class BittileLinearMethod(LinearMethodBase):
    def __init__(self, quant_config: Any, layer: LinearBase, prefix: str) -> None:  # noqa: ANN401
        """Raises `Declined` if the layer cannot run."""
        self.quant_config, self._config = quant_config, get_current_vllm_config()
        if not hasattr(layer, "output_partition_sizes"):
            raise Declined(f"a {type(layer).__name__} does not say how it is cut")
        declarations = quant_config.declarations_of(layer, prefix)
        format = declarations.of_linear(prefix, quant_config.packed_modules_mapping, layer.params_dtype)
        if prefix.endswith("kv_b_proj") and format.quantizes_input:
            # It finds the weights by multiplying an identity, which would be rounded, and may pass in an FP8 cache.
            raise Declined("latent attention cannot use it through a quantized input")
        k = getattr(layer, "input_size_per_partition", layer.input_size)
        shape = layer.output_partition_sizes, k, layer.input_size
        self.weights = LinearWeights(prefix, format, envs.VLLM_BATCH_INVARIANT, *shape)

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,  # noqa: ANN401
    ) -> None:
        self.weights = self.weights.of_share(output_partition_sizes, input_size_per_partition, input_size)
        self.weights.create(layer, parameter, attributes["weight_loader"])

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        pack(self.weights, layer, self._config)
        self.weights.module.prepare(self._config.scheduler_config.max_num_batched_tokens)

    def apply(self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.weights.apply(x, bias)
