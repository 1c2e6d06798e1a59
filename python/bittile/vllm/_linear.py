"""vLLM's method for a linear layer that bittile runs."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, register_weight_loader_v2_supported_method

from bittile._engines.formats import Declined, Share
from bittile._engines.transformed import rotates_output
from bittile._engines.weights import LinearWeights
from bittile.vllm._loading import pack


@register_weight_loader_v2_supported_method
class BittileLinearMethod(LinearMethodBase):
    def __init__(self, quant_config: Any, layer: LinearBase, prefix: str) -> None:  # noqa: ANN401
        """Raises `Declined` if the layer cannot run."""
        self.quant_config, self._config = quant_config, get_current_vllm_config()
        if not hasattr(layer, "output_partition_sizes"):
            raise Declined(f"a {type(layer).__name__} does not say how it is cut")
        if prefix.endswith(".wo_a"):
            raise Declined("DeepSeek-V4's attention reads its tensors directly")
        format = quant_config.format_of_linear(layer, prefix)
        # It finds the weights by multiplying an identity, which would be rounded, and may pass in an FP8 cache.
        # torchao's own method rounds it too, and gets no FP8.
        if prefix.endswith("kv_b_proj") and format.quantizes_input and format.family != "torchao":
            raise Declined("latent attention cannot use it through a quantized input")
        transforms = quant_config.declarations.transforms(prefix, quant_config.packed_modules_mapping)
        if transforms is not None and layer.has_bias and rotates_output(transforms):
            raise Declined("vLLM adds its bias after the rotation of its output")
        k = getattr(layer, "input_size_per_partition", layer.input_size)
        self._is_one_part = quant_config.is_one_part(prefix, format)
        share = self._share(layer, layer.output_partition_sizes, k, layer.output_size, layer.input_size)
        self.weights = LinearWeights(prefix, format, envs.VLLM_BATCH_INVARIANT, share, transforms)

    def _share(self, layer: LinearBase, parts: list[int], k: int, whole_n: int, whole_k: int) -> Share:
        if self._is_one_part:
            return Share([sum(parts)], k, sum(parts), whole_k)
        return Share(list(parts), k, whole_n, whole_k, 0 if k == whole_k else k * layer.tp_rank)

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
        share = self._share(layer, output_partition_sizes, input_size_per_partition, output_size, input_size)
        self.weights = self.weights.of_share(share)
        self.weights.create(layer, parameter, attributes["weight_loader"])

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        pack(self.weights, layer, self._config)
        self.weights.module.prepare(self._config.scheduler_config.max_num_batched_tokens)

    def apply(self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.weights.apply(x, bias)
