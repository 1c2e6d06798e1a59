"""vLLM has LoRA kernels for experts only on GPUs. These follow the same contract."""

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class WithExperts(PunicaWrapperCPU):
    def add_lora_w13(self, y, x, downs, ups, topk_ids, topk_weights, expert_map, *_, **__):
        experts = topk_ids if expert_map is None else expert_map[topk_ids]
        slots = x[:, None].expand(-1, experts.size(1), -1)
        y += torch.cat([self._product(slots, experts, *pair) for pair in zip(downs, ups, strict=True)], -1)
        return None, experts, None, None

    def add_lora_w2(self, y, x, downs, ups, topk_weights, _, experts, *__, **___):
        y += self._product(x.unflatten(0, experts.shape), experts, downs[0], ups[0]) * topk_weights[..., None]

    def _product(self, slots, experts, down, up):
        adapters = self.token_lora_indices[: len(slots), None].expand_as(experts)
        pair = (own[adapters, experts].float() for own in (down, up))
        return torch.einsum("msk,msrk,msnr->msn", slots.float(), *pair) * ((adapters >= 0) & (experts >= 0))[..., None]
