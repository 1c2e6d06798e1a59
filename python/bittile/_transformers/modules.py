"""bittile's modules in the shapes that transformers and PEFT expect."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers.pytorch_utils import Conv1D

from bittile._device import DeviceLike
from bittile._linear import Linear
from bittile._module import PackedModule
from bittile._moe import Moe
from bittile._native import Error, Layer, MoeBlock
from bittile._state import PACKED

# The weights of one module on the host: as they were quantized, or as the entries of a saved state.
Weights = Layer | MoeBlock | tuple[type[PackedModule], dict[str, torch.Tensor]]

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_UNREADABLE = (
    "`{}` is packed, so torch can neither read it nor add an adapter to its values; "
    "name the module in `skip` of bittile.from_pretrained to leave it to torch"
)


class Unreadable(torch.Tensor):
    """The shape, the type and the device of a packed tensor, which models and PEFT ask for."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_hf_initialized = True
    what: str

    @classmethod
    def of(cls, layer: Linear, name: str, *shape: int) -> "Unreadable":
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=layer._cast or layer.dtype, device=layer.device)
        tensor.what = f"{layer.name}.{name}"
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:  # type: ignore[override]
        what = next(own.what for own in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(own, cls))
        raise Error(_UNREADABLE.format(what))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.what}, packed>"


class _InAModel(PackedModule):
    _is_hf_initialized = True

    def _casts(self, x: torch.Tensor) -> bool:
        # transformers and PEFT change a model's type without `to`.
        return x.is_floating_point()


class QuantizedLinear(_InAModel, Linear, torch.nn.Linear):
    """PEFT adapts only what is a `torch.nn.Linear`."""

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return Unreadable.of(self, "weight", self.out_features, self.in_features)

    @property
    def bias(self) -> torch.Tensor | None:  # type: ignore[override]
        return Unreadable.of(self, "bias", self.out_features) if f"{PACKED}bias" in self._arrays else None


class QuantizedExperts(_InAModel, Moe):
    """The routed experts of a block. Its router and its shared expert stay modules of their own."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if top_k_index is None:
            # Llama 4 gives every expert every token, times a weight that is mostly zero.
            rows = hidden_states.view(self.num_experts, -1, self.hidden_size)
            experts = torch.arange(self.num_experts, device=rows.device)[:, None]
            top_k_index = torch.where(rows.any(-1), experts, -1).view(-1, 1)
            top_k_weights = torch.ones_like(top_k_index, dtype=torch.float32)
        return super().forward(hidden_states, top_k_index, top_k_weights)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        # PEFT looks for an adapter's targets so, and silently drops the parts whose target it does not find.
        for name in () if recurse else _STACKS:
            yield f"{prefix}.{name}".lstrip("."), torch.nn.Parameter(self._weights()[0].new_empty(0), False)

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        if name in _STACKS:
            raise AttributeError(_UNREADABLE.format(f"{self.name}.experts.{name}"))
        return super().__getattr__(name)


def linear_shape(module: Any) -> tuple[int, int] | None:  # noqa: ANN401
    """N and K, if all that it computes is a linear layer."""
    if type(module) is Conv1D:
        return module.nf, module.nx
    # Falcon's only adds its bias in a step of its own.
    is_plain = type(module) is torch.nn.Linear or type(module).__name__ == "FalconLinear"
    return (module.out_features, module.in_features) if is_plain else None


def is_llama4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it is called as `QuantizedExperts` is, and has no step that those lack."""
    has_interface = hasattr(module, "is_concatenated") and not getattr(module, "has_post_expert_norm", False)
    return has_interface or is_llama4(module)


def build(weights: Weights, device: DeviceLike, batch_invariant: bool) -> PackedModule:
    if isinstance(weights, Layer):
        return QuantizedLinear(weights, device=device, batch_invariant=batch_invariant)
    if isinstance(weights, MoeBlock):
        return QuantizedExperts(weights, device=device, batch_invariant=batch_invariant)
    return weights[0].from_state_dict(weights[1], device=device, batch_invariant=batch_invariant)


def packed_like(module: PackedModule, weights: Weights) -> list[torch.Tensor]:
    """The tensors that `module` would have with these weights, on the host."""
    scratch = build((type(module), module.state_dict()), module._where(), module._batch_invariant)
    if isinstance(weights, tuple):
        scratch._load(weights[1], "", assign=False)
    else:
        with scratch._changing() as view:
            view.reload(weights)
    return [tensor.cpu() for tensor in scratch._weights()]
