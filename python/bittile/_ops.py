"""Registers the custom ops."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

from bittile import _native


def define(name: str, run: Callable[..., object], shape: Callable[..., object]) -> None:
    """`bittile::name`, whose schema is the signature of `run`."""
    op = torch.library.custom_op(f"bittile::{name}", run, mutates_args=())
    op.register_fake(shape)
    op.register_autograd(_backward, setup_context=_remember_inputs)


# Outside `no_grad`, torch.compile traces a backward pass that may never run. So it is an op that refuses, when it does.
@torch.library.custom_op("bittile::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor) -> torch.Tensor:
    raise _native.Error("bittile's layers are for inference, and have no gradient")


_refuse.register_fake(lambda gradient: gradient.new_empty(()))


def _remember_inputs(ctx: SimpleNamespace, inputs: tuple[object, ...], output: object) -> None:
    ctx.kinds = [(x.dtype, x.shape) if isinstance(x, torch.Tensor) and x.requires_grad else None for x in inputs]


def _backward(ctx: SimpleNamespace, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    refusal = _refuse(gradients[-1])
    return tuple(kind and refusal.to(kind[0]).expand(kind[1]) for kind in ctx.kinds)
