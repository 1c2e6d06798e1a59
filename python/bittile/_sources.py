"""Quantized tensors as a checkpoint lays them out, and as engines fuse and stack them."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import torch

from bittile import _native
from bittile._device import rows_of
from bittile._native import Layer

_WEIGHTS = ("codes", "scales", "zeros", "offsets", "global_scale", "bias")
_INPUTS = ("input_scale", "input_zero_point", "input_global_scale")
_TRANSPOSED = ("gptq", "gptq_v2", "gptq_p", "awq")


@dataclasses.dataclass(frozen=True, eq=False)
class CheckpointTensors:
    """One projection's tensors on a device, in a checkpoint's `layout`. For experts, each has a first axis of them.

    `layout` is `compressed-tensors`, `compressed-tensors-padded`, `modelopt`, `gptq`, `gptq_v2`, `gptq_p`, `awq`,
    `mlx`, `bitsandbytes`, with N rows of uint8 and scales that are not nested, or `gguf`, whose `codes` are the blocks
    as uint8 and hold the scales too. `group_index` is each column's group, for act-order.

    `parts` are the numbers of outputs of the layers that were fused into this one: a vector of as many
    scales, global scales or input values then has one for each. The parts' input values must be equal.
    """

    layout: str
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    _: dataclasses.KW_ONLY
    zeros: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    group_index: torch.Tensor | None = None
    input_scale: float | torch.Tensor | None = None
    input_zero_point: int | torch.Tensor | None = None
    input_global_scale: float | torch.Tensor | None = None
    parts: Sequence[int] | None = None


def _changed(
    tensors: CheckpointTensors, names: Sequence[str], change: Callable[[str, torch.Tensor], torch.Tensor]
) -> CheckpointTensors:
    given = {name: getattr(tensors, name) for name in names}
    new = {name: change(name, own) for name, own in given.items() if isinstance(own, torch.Tensor)}
    return dataclasses.replace(tensors, **new)  # type: ignore[arg-type]


def outputs(tensors: CheckpointTensors) -> int:
    """N, of one matrix."""
    if tensors.codes.dim() < 2:
        raise _native.Error(f"the codes must be a matrix, not of the shape {list(tensors.codes.shape)}")
    if tensors.layout in _TRANSPOSED:
        return tensors.codes.size(1) * (8 if tensors.layout == "awq" else 1)
    return tensors.codes.size(0)


def experts_of(stack: CheckpointTensors) -> list[CheckpointTensors]:
    """A single input value serves them all."""
    if stack.codes.dim() < 3 or len(stack.codes) == 0:
        raise _native.Error(f"stacked codes have a first axis of experts, unlike the shape {list(stack.codes.shape)}")
    count = len(stack.codes)

    def checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in _INPUTS and tensor.numel() == 1:
            tensor = tensor.reshape(1).expand(count)
        if tensor.shape[:1] != (count,):
            raise _native.Error(f"`{name}` has the shape {list(tensor.shape)}, but the codes have {count} experts")
        return tensor if name in _WEIGHTS else tensor.cpu()

    names = (*_WEIGHTS, *_INPUTS, "group_index")
    stack = _changed(stack, names, checked)

    def expert(index: int) -> CheckpointTensors:
        return _changed(stack, names, lambda _, tensor: tensor[index])

    return [expert(index) for index in range(count)]


def halves(both: CheckpointTensors, interleaved: bool) -> list[CheckpointTensors]:
    """Gate and up. Unless they are interleaved, each has its own blocks of scales."""
    n = outputs(both)

    def half(index: int) -> CheckpointTensors:
        def cut(name: str, tensor: torch.Tensor) -> torch.Tensor:
            axis = int(both.layout in _TRANSPOSED and tensor.dim() == 2 and name not in ("bias", "global_scale"))
            if tensor.numel() == 1:
                return tensor
            extent, is_packed = tensor.size(axis), name == "zeros" and tensor.dtype == torch.int32
            is_pair = tensor.shape == (2,)
            # A word of zero points holds several outputs, and must not hold some of each half.
            if extent % 2 or is_packed and extent * 32 % n or interleaved and extent != n and not is_pair:
                raise _native.Error(f"`{name}` of the shape {list(tensor.shape)} cannot be cut into gate and up")
            if interleaved:
                return torch.unflatten(tensor, axis, (-1, 2)).select(axis + 1, index)
            return tensor.chunk(2, axis)[index]

        return _changed(dataclasses.replace(both, parts=None), (*_WEIGHTS, *_INPUTS), cut)

    if both.layout == "compressed-tensors-padded" and both.zeros is not None and both.zeros.dtype == torch.int32:
        raise _native.Error("padded words of zero points cannot be cut into gate and up; give them as int8")
    return [half(0), half(1)]


def arguments(tensors: CheckpointTensors, place: torch.device) -> dict[str, object]:
    """What the native repack takes."""
    parts, n = tensors.parts, outputs(tensors)
    if tensors.layout == "bitsandbytes":
        tensors = _with_low_nibbles_first(tensors)
    if parts is not None and (sum(parts) != n or min(parts) < 1):
        raise _native.Error(f"the parts {list(parts)} do not make up the {n} outputs")

    def matrix(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name == "codes":
            tensor = tensor.flatten(1)
        elif name == "bias":
            tensor = tensor.reshape(1, -1)
        elif parts is not None and len(parts) > 1 and tensor.shape == (len(parts),):
            tensor = torch.cat([value.expand(count) for value, count in zip(tensor, parts, strict=True)])[:, None]
        elif name == "global_scale" or tensor.dim() < 2:
            tensor = tensor.reshape(-1, 1)
        return rows_of(f"`{name}`", tensor.detach(), place)

    matrices = _changed(tensors, _WEIGHTS, matrix)
    return {"layout": tensors.layout, **{name: getattr(matrices, name) for name in _WEIGHTS}, **_inputs(tensors)}


def _with_low_nibbles_first(tensors: CheckpointTensors) -> CheckpointTensors:
    codes, scales = tensors.codes, tensors.scales
    if codes.dtype != torch.uint8 or codes.size(1) == 1:
        raise _native.Error("give bitsandbytes' codes as `weight.view(torch.uint8).view(out_features, -1)`")
    if scales is None or not scales.is_floating_point():
        raise _native.Error("give bitsandbytes' `absmax` as `scales`, dequantized if it is nested")
    if scales.numel() % len(codes):
        raise _native.Error("blocks that run on from one row into the next need a `Checkpoint`")
    swapped, scales = codes << 4 | codes >> 4, scales.reshape(len(codes), -1)
    return dataclasses.replace(tensors, layout="compressed-tensors", codes=swapped, scales=scales)


def _inputs(tensors: CheckpointTensors) -> dict[str, object]:
    def number(name: str) -> object:
        value = getattr(tensors, name)
        if not isinstance(value, torch.Tensor):
            return value
        values = value.flatten().tolist()
        if len(values) not in (1, len(tensors.parts or [0])):
            raise _native.Error(f"`{name}` must be one value, not a tensor of the shape {list(value.shape)}")
        if len(set(values)) > 1:
            raise _native.Error(f"the parts share their input, so `{name}` cannot differ among them: {values}")
        return values[0]

    return {name: number(name) for name in _INPUTS}


def expect_whole_blocks(parts: Sequence[int], scheme: str) -> None:
    """Each part starts a new block of scales, which the fused layer can say only where a block would end anyway."""
    block = re.search(r"w=[^,]*?(\d+)x\d+", scheme)
    if block and any(count % int(block[1]) for count in parts[:-1]):
        raise _native.Error(f"of the parts {list(parts)}, one ends inside a block of {block[1]} outputs")


def typical_scale(tensors: CheckpointTensors) -> float:
    """One that leads to the packing which all of them need, or allow."""
    scales = tensors.scales
    if scales is None or scales.numel() == 0 or scales.dtype not in (torch.float16, torch.float32):
        return 1.0
    if scales.dtype == torch.float16:
        return float(scales.detach().abs().max())
    are_powers = (scales.detach().frexp().mantissa == 0.5).all() & (scales != 1).any()
    return 2.0 if are_powers else 3.0


def placeholder(
    scheme: str, tensors: CheckpointTensors, scale: float, in_features: int | None, dtype: torch.dtype | None
) -> Layer:
    """A layer with no values, which is planned and packed as these tensors have to be."""
    given = arguments(tensors, tensors.codes.device)
    for name in ("codes", "scales"):
        tensor = given[name]
        given[name] = (tensor.dtype, tuple(tensor.shape)) if isinstance(tensor, torch.Tensor) else None
    sample = given | {"scale": scale, "group_index": tensors.group_index, "bias": tensors.bias is not None}
    return _native.placeholder(scheme, sample, in_features, dtype)
