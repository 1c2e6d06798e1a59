"""What a model's experts compute, learnt from their module and not from a table of families."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from bittile import _activations
from bittile._transformers.modules import is_llama4

_TOP_K = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_k", "moe_top_k", "moe_topk")


def top_k(model: Any) -> int:  # noqa: ANN401
    """It only chooses tilings, since the model does the routing."""
    config = model.config.get_text_config()
    return next((own for key in _TOP_K if isinstance(own := getattr(config, key, None), int) and own > 0), 1)


def settings(folder: Path) -> list[str]:
    """The keys of a config, and of those inside it."""
    keys: list[str] = []
    json.loads((folder / "config.json").read_bytes(), object_hook=keys.extend)
    return keys


def description(model: Any, module: Any, members: Iterable[str], ignored: list[str]) -> dict[str, object]:  # noqa: ANN401
    """For a checkpoint's reader. The model keeps the block's other `members`, and knows what its config means."""
    count, given = len(module.down_proj), activation(module)
    fields: dict[str, object] = {"score": "external", "experts": count, "top_k": min(top_k(model), count)}
    fields |= {"router": "|".join(sorted(members)), "groups": 1, "kept_groups": 1, "choice_bias": None}
    if given is None:
        return fields
    fields |= {"ignore": ignored, "gated": hasattr(module, "gate_up_proj"), "limit": None, "alpha": None} | given
    fields |= {"activation": "silu"} if given["activation"] == "clamped_silu" else {}
    return fields if getattr(module, "is_concatenated", True) else fields | {"interleaved": True}


def activation(module: Any) -> dict[str, Any] | None:  # noqa: ANN401
    """The options of `MoeBlock` for what it computes between its products. Each family spells that in its own code."""
    if any(child.state_dict() for child in module.children()):
        return None
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", None))
    alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", None))
    # From far below to far beyond any limit, with both signs.
    values = torch.logspace(-2, 3, 32, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).T
    is_gated = hasattr(module, "gate_up_proj")
    known: list[dict[str, Any]] = [{"activation": name} for name in _activations.PLAIN]
    if is_gated and isinstance(limit, int | float):
        known.append({"activation": "clamped_silu", "limit": limit})
        if isinstance(alpha, int | float):
            known.append({"activation": "clamped_swiglu", "limit": limit, "alpha": alpha})

    if not is_gated:
        actual = module.act_fn(gate)
    elif is_llama4(module):
        actual = module.act_fn(gate) * up
    else:
        actual = module._apply_gate(torch.stack([gate, up], 1)).flatten()
    expected = ((own, _activations.applied(gate, up if is_gated else None, **own)) for own in known)
    return next((own for own, values in expected if torch.allclose(actual, values, 1e-6, 1e-9)), None)
