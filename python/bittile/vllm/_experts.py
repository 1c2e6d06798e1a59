"""bittile's experts behind vLLM's modular interface, through which dispatch between ranks and LoRA reach them."""

import torch
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    ExpertTokensMetadata,
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    TopKWeightAndReduce,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from bittile import _activations
from bittile._engines.weights import ExpertWeights

_Shapes = tuple[tuple[int, ...], ...]
# Scratch space comes from torch's allocator, like that of the linear layers.
_NO_WORKSPACES = (0,), (0,)


def _taken(*_: object) -> bool:
    """The method has already declined whatever cannot run."""
    return True


class _Experts(FusedMoEExpertsModular):
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_taken)
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = staticmethod(_taken)

    def __init__(self, weights: ExpertWeights, *arguments: object) -> None:
        super().__init__(*arguments)
        self.weights = weights
        names = ("gate", "up", "down") if weights.options["gated"] else ("up", "down")
        self.projections = {name: weights.module.projection(name) for name in names}

    def _activated(self, firsts: list[torch.Tensor]) -> torch.Tensor:
        """Of gate and up, or of up alone. The whole block has this in its kernel."""
        options = {name: own for name, own in self.weights.options.items() if name in ("activation", "limit", "alpha")}
        up = firsts[1].float() if len(firsts) > 1 else None
        return _activations.applied(firsts[0].float(), up, **options).to(firsts[0].dtype)


class BittileExperts(LoRAExpertsMixin, _Experts):
    """Takes tokens with the router's ids, and gives their weighted sums."""

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: object) -> _Shapes:
        return *_NO_WORKSPACES, (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        ids = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
        # The dispatch has then multiplied the input by them.
        factors = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        if self._lora_context is None:
            self.weights.module.forward(hidden_states, ids, factors, out=output)
        else:
            torch.sum(self._with_adapters(hidden_states, ids, factors.float(), expert_map), 1, out=output)

    def _with_adapters(
        self, x: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor, expert_map: torch.Tensor | None
    ) -> torch.Tensor:
        """Each slot's weighted output, with vLLM's own LoRA kernels after each product."""
        (*firsts, down), (experts, hidden, inner) = self.projections.values(), self.weights.shape
        local = ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids.clamp(min=0)])
        parts, is_interleaved = [own(x, local) for own in firsts], self.weights.options["interleaved"]
        y = torch.stack(parts, -1).flatten(-2) if is_interleaved else torch.cat(parts, -1)
        # Only their shapes are read, to choose a tiling.
        w1, w2 = (torch.empty(experts, *own, device="meta") for own in ((y.size(-1), hidden), (hidden, inner)))
        shared = {"topk_weights": factors, "w1": w1, "w2": w2, "num_tokens": len(x), "top_k_num": ids.size(1)}
        order = self.apply_w13_lora(self._lora_context, y=y, x=x, topk_ids=ids, expert_map=expert_map, **shared)
        halves = (y[..., ::2], y[..., 1::2]) if is_interleaved else y.chunk(len(parts), -1)
        activated = self._activated(list(halves))
        slots: torch.Tensor = down(activated, local, factors)
        names = ("sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping")
        shared |= dict(zip(names, order, strict=True))
        self.apply_w2_lora(self._lora_context, y=slots, x=activated.flatten(0, 1), **shared)
        return slots


class BittileBatchedExperts(_Experts):
    """Takes experts x tokens x hidden, as the low-latency dispatchers deliver it, and gives each row's output."""

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: object) -> _Shapes:
        return *_NO_WORKSPACES, (self.weights.shape[0], M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_tokens_meta: ExpertTokensMetadata,
        **_: object,
    ) -> None:
        *firsts, down = self.projections.values()
        # Each rank sends about as many slots as it gets.
        rows = {"counts": expert_tokens_meta.expert_num_tokens, "expected_rows": topk_ids.numel()}
        down(self._activated([own(hidden_states, **rows) for own in firsts]), out=output, **rows)
