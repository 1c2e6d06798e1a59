"""Quantizes the layers and the experts of a model that transformers has loaded."""

import warnings
from typing import Any

import torch

from bittile._native import Error, Layer, MoeBlock
from bittile._transformers.experts import activation
from bittile._transformers.modules import is_experts, is_llama4, linear_shape
from bittile._transformers.quantizer import BittileConfig

# A small error in one of these sends a token to other experts.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def chosen(model: Any, options: BittileConfig) -> list[str]:  # noqa: ANN401
    """The modules to quantize: no head, no router, and nothing that the model keeps in another type."""
    body, head, paths = set(model.base_model.modules()), model.get_output_embeddings(), []
    for path, module in model.named_modules():
        if module not in body or module is head or options.skips(path) or _ROUTERS & set(path.split(".")[-2:]):
            continue
        weights, kind = list(module.parameters(recurse=False)), type(module).__name__
        # Not `model.dtype`, which is that of the first parameter.
        if any(weight.dtype != model.config.dtype for weight in weights):
            continue
        if linear_shape(module) or is_experts(module) and activation(module) is not None:
            paths.append(path)
        elif weights and (isinstance(module, torch.nn.Linear) or path.endswith("experts") or "Experts" in kind):
            warnings.warn(f"bittile has no kernel for {kind}, which stays unquantized", stacklevel=2)
    if not paths:
        raise Error(f"{type(model).__name__} has no layer that bittile can quantize, outside `skip`")
    return paths


def quantized(module: Any, path: str, scheme: str, top_k: int) -> Layer | MoeBlock:  # noqa: ANN401
    if linear_shape(module):
        weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
        return _layer(scheme, weight, module.bias, path)

    def projection(name: str, index: int, role: str, rows: slice = slice(None)) -> Layer:
        weight, bias = getattr(module, name)[index], getattr(module, f"{name}_bias", None)
        weight = weight.T if is_llama4(module) or module.is_transposed else weight
        return _layer(scheme, weight[rows], None if bias is None else bias[index][rows], f"{path}.{index}.{role}_proj")

    def expert(index: int) -> tuple[Layer | None, Layer, Layer]:
        down = projection("down_proj", index, "down")
        if not hasattr(module, "gate_up_proj"):
            return None, projection("up_proj", index, "up"), down
        gate, up = _halves(module, down.in_features)
        return projection("gate_up_proj", index, "gate", gate), projection("gate_up_proj", index, "up", up), down

    experts = [expert(index) for index in range(len(module.down_proj))]
    return MoeBlock(experts, min(top_k, len(experts)), name=path.rpartition(".")[0], **(activation(module) or {}))


def _layer(scheme: str, weight: torch.Tensor, bias: torch.Tensor | None, name: str) -> Layer:
    layer = Layer.quantize(scheme, weight, bias=bias, name=name)
    if ":static" in layer.scheme:
        raise Error(f"{layer.scheme} needs input scales from a calibration; use a dynamic scheme")
    return layer


def _halves(module: torch.nn.Module, inner: int) -> tuple[slice, slice]:
    """The rows of gate and of up."""
    if getattr(module, "is_concatenated", True):
        return slice(0, inner), slice(inner, None)
    return slice(0, None, 2), slice(1, None, 2)
