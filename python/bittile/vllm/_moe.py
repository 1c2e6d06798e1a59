"""vLLM's method for routed experts that bittile runs."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from bittile import Error
from bittile._engines.formats import Declined
from bittile._engines.weights import ExpertWeights
from bittile.vllm._experts import BittileBatchedExperts, BittileExperts
from bittile.vllm._loading import pack


class _WrittenDirectly(torch.nn.Parameter):
    """gpt-oss copies Quark's experts past their loaders. A layerwise reload would lose them, and keep the old ones."""

    @property
    def data(self) -> torch.Tensor:
        if self.is_meta:
            raise Error("vLLM reloads the experts of Quark's gpt-oss only with VLLM_RELOAD_MODE=direct")
        return super().data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, tensor)  # type: ignore[attr-defined]


class BittileMoEMethod(FusedMoEMethodBase):
    moe_kernel: FusedMoEKernel | None

    def __init__(self, quant_config: Any, layer: RoutedExperts, prefix: str) -> None:  # noqa: ANN401
        """Raises `Declined` if the layer cannot run."""
        moe = layer.moe_config
        super().__init__(moe)
        self.quant_config, self._config = quant_config, get_current_vllm_config()
        names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
        self._format = quant_config.format_of_experts(layer, prefix, list(names))
        activation = _activation(moe)
        # gpt-oss has a loader of its own, which knows these two families and looks for the type of the codes.
        self._is_mx_of_gpt_oss = activation["interleaved"] and self._format.scheme.startswith("w=e2m1:g32")
        if activation["interleaved"]:
            is_fp8 = self._format.scheme.startswith("w=e4m3") and self._format.group is None
            if self._format.family not in ("mxfp4", "quark") or not (self._is_mx_of_gpt_oss or is_fp8):
                raise Declined("vLLM loads interleaved experts only as gpt-oss's MXFP4, or as Quark's MXFP4 or FP8")
            self.weight_dtype = "fp8" if is_fp8 else "gpt_oss_mxfp4"
        if self._config.parallel_config.enable_elastic_ep or moe.moe_parallel_config.use_passthrough_all2all:
            raise Declined("the plugin does not take this kind of expert parallelism")
        sizes = self.maybe_roundup_sizes(
            moe.hidden_dim, moe.intermediate_size_per_partition, moe.in_dtype, moe.moe_parallel_config
        )
        self.weights = ExpertWeights(
            prefix,
            self._format,
            envs.VLLM_BATCH_INVARIANT,
            (moe.num_local_experts, *sizes),
            ranks=moe.tp_size,
            bias_name="bias" if moe.has_bias else None,
            top_k=moe.experts_per_token,
            **activation,
        )

    @property
    def supports_eplb(self) -> bool:
        return True

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: object,
    ) -> tuple[int, int]:
        hidden, inner = super().maybe_roundup_sizes(
            hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config
        )
        return hidden, self._format.in_whole_groups(inner) if self._is_mx_of_gpt_oss else inner

    def create_weights(self, layer: RoutedExperts, **attributes: Any) -> None:  # noqa: ANN401
        self.weights.create(layer, attributes["weight_loader"])
        if self._format.family == "quark" and self.weights.options["interleaved"]:
            for name in self.weights.sources:
                layer.get_parameter(name).__class__ = _WrittenDirectly

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        # Tokens travel between ranks as they are, and bittile quantizes them by the checkpoint's rule.
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.weights.options["expert_map"] = None if layer.expert_map is None else layer.expert_map.tolist()
        pack(self.weights, layer, self._config)
        if self.moe_kernel is not None:
            return
        # The modular interface passes these around, and counts the experts by them.
        for name in ("w13_weight", "w2_weight"):
            if not hasattr(layer, name):
                setattr(layer, name, torch.empty(self.weights.shape[0], 0, 0, device=self.weights.module.device))
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        dispatch = maybe_make_prepare_finalize(
            self.moe, self.moe_quant_config, layer._expert_routing_tables(), allow_new_interface=True
        )
        experts: BittileExperts | BittileBatchedExperts
        if dispatch.activation_format.is_batched:
            sizes = dispatch.max_num_tokens_per_rank(), dispatch.num_dispatchers()
            experts = BittileBatchedExperts(self.weights, self.moe, self.moe_quant_config, *sizes)
        else:
            experts = BittileExperts(self.weights, self.moe, self.moe_quant_config)
            self.weights.module.prepare(self._config.scheduler_config.max_num_batched_tokens * self.moe.dp_size)
        self.moe_kernel = FusedMoEKernel(dispatch, experts)
        if self.moe.moe_parallel_config.enable_eplb:
            self._expect_one_packing([own._record.packing for own in experts.projections.values()])

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        assert self.moe_kernel is not None
        output: torch.Tensor = self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
        return output

    def _expect_one_packing(self, own: list[str]) -> None:
        """Rebalancing copies packed bytes between ranks."""
        group = get_ep_group()
        packings = [own] * group.world_size
        torch.distributed.all_gather_object(packings, own, group=group.cpu_group)
        if any(other != own for other in packings):
            raise Error(f"{self.weights.name}: the ranks' scales led to different packings; serve it without EPLB")


def _activation(moe: FusedMoEConfig) -> dict[str, Any]:
    """The options of `Moe.from_tensors` that say what lies between the two products."""
    name, limit = moe.activation.value.removesuffix("_no_mul"), moe.swiglu_limit
    options = {"gated": moe.activation.is_gated, "interleaved": name == "swigluoai"}
    if name == "swigluoai":
        return options | {"activation": "clamped_swiglu", "limit": limit or 7.0, "alpha": moe.swiglu_alpha or 1.702}
    if name == "swigluoai_uninterleave" and moe.swiglu_beta == 1 and limit is not None:
        return options | {"activation": "clamped_swiglu", "limit": limit, "alpha": moe.swiglu_alpha or 1.0}
    if moe.swiglu_alpha in (None, 1) and moe.swiglu_beta in (None, 0):
        if name == "silu" and options["gated"] and limit is not None:
            return options | {"activation": "clamped_silu", "limit": limit}
        if name in ("silu", "gelu", "gelu_tanh", "relu2") and limit is None:
            return options | {"activation": name}
    raise Declined(f"bittile has no such activation as its {moe.activation.value}")
