"""SGLang's methods for the linear layers and the experts that bittile runs."""

import dataclasses
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers import parameter
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, get_schedule

from bittile._engines.formats import Declined, Format, Share
from bittile._engines.weights import ExpertWeights, LinearWeights
from bittile.sglang._updates import Updates


class _Method:
    weights: LinearWeights | ExpertWeights
    updates: Updates

    def restore_weights_before_loading(self, layer: torch.nn.Module) -> None:
        self.updates.begin(layer)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.updates.end(layer)
        chunk = get_schedule().chunked_prefill_size
        self.weights.module.prepare(chunk if chunk and chunk > 0 else get_schedule().max_prefill_tokens)


class BittileLinearMethod(_Method, LinearMethodBase):
    weights: LinearWeights

    def __init__(self, quant_config: Any, layer: LinearBase, prefix: str) -> None:  # noqa: ANN401
        """Raises `Declined` if the layer cannot run."""
        self.quant_config = quant_config
        if prefix.endswith(("kv_b_proj", ".wo_a")):
            raise Declined("latent attention reads its tensors directly")
        declarations, fused = quant_config.declarations, quant_config.fused_layers
        format = _with_its_names(declarations.of_linear(prefix, fused, layer.params_dtype))
        parts, k = getattr(layer, "output_sizes", [layer.output_size]), layer.input_size
        if isinstance(layer, ColumnParallelLinear):
            parts = [count // get_group_rank_size(layer.tp_group)[1] for count in parts]
        elif isinstance(layer, RowParallelLinear):
            k //= get_group_rank_size(layer.tp_group)[1]
        share = Share(parts, k, layer.output_size, layer.input_size)
        self.weights = LinearWeights(prefix, format, _is_deterministic(), share, declarations.transforms(prefix, fused))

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
        share = Share(list(output_partition_sizes), input_size_per_partition, output_size, input_size)
        self.weights = self.weights.of_share(share)
        self.updates = Updates(self.weights)
        self.weights.create(layer, parameter, attributes["weight_loader"])

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # Not before: a model may put its own loader in the layer's place, as Qwen3-Next does.
        for name in () if self.weights.is_packed else self.weights.sources:
            source = vars(layer.get_parameter(name))
            source["_weight_loader"] = self.updates.watching(layer, source["_weight_loader"])
        super().process_weights_after_loading(layer)

    def apply(self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.weights.apply(x, bias)


class BittileMoEMethod(_Method, FusedMoEMethodBase):
    weights: ExpertWeights

    def __init__(self, quant_config: Any, layer: FusedMoE, prefix: str) -> None:  # noqa: ANN401
        """Raises `Declined` if the layer cannot run."""
        self.quant_config, config = quant_config, layer.moe_runner_config
        if not get_moe_a2a_backend().is_none() or not get_moe_runner_backend().is_auto():
            raise Declined("another MoE runner, or a backend for all-to-all, was chosen")
        if get_lora().enable_lora or get_lora().lora_paths or config.no_combine or config.no_combine_rows:
            raise Declined("LoRA, or the model, needs each expert's own output")
        if get_exec().moe.enable_eplb or get_exec().moe.enable_paged_experts or get_parallel().dwdp_size > 1:
            # Each rank chooses a packing from its own scales.
            raise Declined("the engine would move its experts between ranks, or to the host")
        projections = ["gate_proj", "up_proj", "down_proj"][0 if config.is_gated else 1 :]
        format = _with_its_names(quant_config.declarations.of_experts(prefix, projections, layer.params_dtype))
        activation, is_gpt_oss = _activation(config), format.family == "mxfp4"
        if (layer.with_bias or activation.get("interleaved")) and not is_gpt_oss:
            raise Declined("its experts have a loader of their own")
        is_narrower = quant_config.declarations.reader in ("fp8", "mxfp8") and format.bits == 4
        if is_narrower or getattr(quant_config, "is_fp4_experts", False):
            raise Declined("SGLang may quantize a shared expert again, to join it to these FP4 experts")
        inner = layer.intermediate_size_per_partition
        padded = format.in_whole_groups(inner) if is_gpt_oss else inner
        self.weights = ExpertWeights(
            prefix,
            format,
            _is_deterministic(),
            (layer.num_local_experts, layer.hidden_size, padded),
            ranks=layer.moe_tp_size,
            bias_name="weight_bias" if layer.with_bias else None,
            top_k=min(layer.top_k or 1, layer.num_local_experts),
            gated=config.is_gated,
            **activation,
        )
        self.updates = Updates(self.weights, is_padded=padded != inner)

    def create_weights(self, layer: FusedMoE, **attributes: Any) -> None:  # noqa: ANN401
        self.weights.create(layer, attributes["weight_loader"])
        for name in self.weights.sources:
            source = vars(layer.get_parameter(name))
            source["weight_loader"] = self.updates.watching(layer, source["weight_loader"])

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        """Without a runner, the dispatcher gives each rank its own ids, and -1 for the experts of the others."""
        self._config = moe_runner_config

    def apply(self, layer: FusedMoE, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(routing):
            raise TypeError(f"{self.weights.name}: bittile needs the router's ids, not a {type(routing).__name__}")
        factors = routing.topk_weights
        if self._config.apply_router_weight_on_input:
            if factors.size(1) != 1:
                raise ValueError(f"{self.weights.name}: only a single expert's weight can go on the input")
            x, factors = (x * factors).to(x.dtype), torch.ones_like(factors)
        # As in SGLang's own methods. On a CPU, its models scale the output themselves.
        if x.is_cuda and self._config.routed_scaling_factor not in (None, 1):
            factors = factors * self._config.routed_scaling_factor
        return StandardCombineInput(self.weights.module.forward(x, routing.topk_ids, factors))


def _with_its_names(format: Format) -> Format:
    """SGLang's method for FP8 serves MXFP8 and Quark's blocks too, and has one name for all their scales."""
    if format.family == "fp8" and format.group or format.family == "quark" and format.block:
        return dataclasses.replace(format, scales_name="weight_scale_inv")
    return format


def _is_deterministic() -> bool:
    return bool(get_exec().deterministic.enable_deterministic_inference)


def _activation(config: MoeRunnerConfig) -> dict[str, Any]:
    if (config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit) == (None, None, None):
        if config.activation == "silu" and config.is_gated and config.swiglu_limit is not None:
            return {"activation": "clamped_silu", "limit": config.swiglu_limit}
        if config.activation in ("silu", "gelu", "relu2") and config.swiglu_limit is None:
            return {"activation": config.activation}
    elif config.activation == "silu" and config.is_gated and config.gemm1_beta in (None, 1):
        if config.gemm1_alpha is not None and config.gemm1_clamp_limit is not None:
            constants = {"alpha": config.gemm1_alpha, "limit": config.gemm1_clamp_limit}
            return {"activation": "clamped_swiglu", "interleaved": config.gate_up_interleaved} | constants
    raise Declined(f"bittile has no such activation as its {config.activation}")
