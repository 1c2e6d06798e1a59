"""Registers the custom ops. They keep no state: each takes its packed weights, and a key that says how to read them."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _is_torch_function_mode_enabled, _is_tracing
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from bittile import _native

# `torch.library.custom_op` would put several layers of Python around every call.
_library = torch.library.Library("bittile", "FRAGMENT")  # type: ignore[no-untyped-call]
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def define(
    name: str, run: Callable[_P, _R], shape: Callable[..., object], changes: Sequence[str] = ()
) -> Callable[_P, _R]:
    """`bittile::name`, whose schema is the signature of `run`. Its first arguments are the input and the weights.

    Returns what a module calls. That goes round the dispatcher, the larger part of a call's time, if nothing needs it.
    """
    torch.library.define(f"bittile::{name}", torch.library.infer_schema(run, mutates_args=changes), lib=_library)
    torch.library.impl(f"bittile::{name}", ("cpu", "cuda"), run, lib=_library)
    torch.library.register_fake(f"bittile::{name}", on_one_device(shape), lib=_library)
    op = getattr(torch.ops.bittile, name).default
    parameters = enumerate(op._schema.arguments)
    positions = [at for at, own in parameters if str(own.type) in ("Tensor", "Optional[Tensor]")]

    def call(*arguments: Any) -> Any:  # noqa: ANN401
        if is_dynamo_compiling():
            return op(*arguments)
        if forward_ad._current_level >= 0:
            _expect_no_tangents([arguments[at] for at in positions])
        if _is_observed() or type(codes := arguments[1][0]) not in _PLAIN or codes.is_meta:
            return op(*arguments)
        for at in positions:
            tensor = arguments[at]
            if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()):
                return op(*arguments)
        return run(*arguments)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


def _is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler wants to see ops."""
    return bool(
        _dispatch_modes()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or profiler._is_profiler_enabled
    )


def _expect_no_tangents(tensors: Sequence[torch.Tensor | None]) -> None:
    # torch would take the output for a constant.
    duals = (forward_ad.unpack_dual(own) for own in tensors if own is not None)  # type: ignore[no-untyped-call]
    if any(own.tangent is not None for own in duals):
        raise _native.Error("bittile's layers have no forward-mode derivative; use a backward pass")


def on_one_device(shape: Callable[..., object]) -> Callable[..., object]:
    """The shape function `shape`, after a check of its input and its weights."""

    def checked_shape(x: torch.Tensor, weights: list[torch.Tensor], *rest: object) -> object:
        # One tensor on the meta device is enough to get here, and the result would pass for a real one.
        for tensor in weights:
            if tensor.device != x.device:
                raise _native.Error(f"the input is on {x.device}, but the layer is on {tensor.device}")
        return shape(x, weights, *rest)

    return checked_shape


def needing_gradient(*inputs: torch.Tensor | None) -> torch.Tensor | None:
    """One of them that autograd follows, if any."""
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return tensor
    return None


def refusing(y: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
    """`y`, whose backward pass raises an error if autograd follows any of its inputs."""
    followed = needing_gradient(*inputs)
    return y if followed is None else without_gradient(y, followed)


def expect_no_gradient(out: torch.Tensor | None, *inputs: torch.Tensor | None) -> None:
    if out is not None and needing_gradient(*inputs, out) is not None:
        raise _native.Error("`out` does not go with a tensor that requires a gradient")


def expect_routing(x: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor) -> None:
    # Rows pair up once flattened, so other leading axes would give a token another's experts.
    if ids.shape != factors.shape or ids.shape[:-1] not in (x.shape[:-1], (x.shape[:-1].numel(),)):
        shapes = f"topk_ids is {list(ids.shape)} and topk_weights is {list(factors.shape)}"
        raise _native.Error(f"{shapes}, but both need one row for each token of the input, {list(x.shape)}")


def expect_output(out: torch.Tensor, shape: Sequence[int], place: torch.device) -> None:
    if out.device != place or list(out.shape) != list(shape) or not out.is_contiguous():
        given = f"{list(out.shape)} with the strides {list(out.stride())} on {out.device}"
        raise _native.Error(f"`out` must be a contiguous {list(shape)} on {place}, not {given}")


# Outside `no_grad`, torch.compile traces a backward pass that may never run. So it is an op that refuses, when it does.
@torch.library.custom_op("bittile::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor) -> torch.Tensor:
    raise _native.Error("only Linear, and Moe with a given routing, have a gradient")


@torch.library.custom_op("bittile::without_gradient", mutates_args=())
def without_gradient(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`y`, as a function of `x` whose backward pass refuses."""
    return y.clone()


def _remember_input(ctx: SimpleNamespace, inputs: tuple[torch.Tensor, torch.Tensor], output: object) -> None:
    ctx.kind = inputs[1].dtype, inputs[1].shape


def _backward(ctx: SimpleNamespace, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
    return None, _refuse(gradient).to(ctx.kind[0]).expand(ctx.kind[1])


_refuse.register_fake(lambda gradient: gradient.new_empty(()))
without_gradient.register_fake(lambda y, x: torch.empty_like(y))
without_gradient.register_autograd(_backward, setup_context=_remember_input)
