"""A module goes round torch's dispatcher only where nothing would notice."""

import pytest
import torch
from support import random_layer, tokens
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import bittile


@pytest.fixture
def linear():
    return bittile.Linear(random_layer(), device="cpu")


def test_every_input_gives_what_the_op_gives(linear):
    x, rest = tokens(2, 2, 256), (list(linear.parameters()), linear._key, 64, torch.float16)
    expected = torch.ops.bittile.linear(x.mT.contiguous().mT, *rest)
    for index in (..., 0, (1, 1), (slice(None), 1), slice(0)):
        assert torch.equal(linear(x[index]), expected[index])
    assert torch.equal(linear(torch._neg_view(-x)), expected)
    with pytest.raises(bittile.Error, match="128"):
        linear(x.view(8, 128))


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_op(linear, kind):
    def record(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **kwargs or {})

    seen, x = [], tokens(2, 256)
    with type("Recorder", (kind,), {"__torch_dispatch__": record, "__torch_function__": record})():
        linear(x)
    assert torch.ops.bittile.linear.default in seen


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_tracers_subclasses_and_the_profiler_see_the_op(linear):
    x, other = tokens(2, 2, 256)
    for traced in (torch.jit.trace(linear, x), make_fx(linear)(x), torch.func.functionalize(linear)):
        assert torch.equal(traced(other), linear(other))
    assert torch.equal(linear(TwoTensor(x, other.clone())).b, linear(other))
    with torch.autograd.profiler.profile() as profile:
        linear(x)
    assert "bittile::linear" in [event.name for event in profile.function_events]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_tangent_is_refused_and_not_dropped(linear):
    x = tokens(2, 256)
    with pytest.raises(bittile.Error, match="no forward-mode derivative"):
        torch.func.jvp(linear, (x,), (x,))
    with forward_ad.dual_level():
        assert linear(x).shape == (2, 64)
        with pytest.raises(bittile.Error, match="no forward-mode derivative"):
            linear(forward_ad.make_dual(x, x))
