"""From the many spellings of a tensor to the one that is packed: some before an engine cuts it, and some after."""

import torch

from bittile import _native
from bittile._engines.formats import Format, Share, Stored

_E8M0 = torch.float8_e8m0fnu
_AS_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
# The top bit of each nibble, which turns two's complement into a code that counts from the lowest value.
_SIGNS = 0x88888888 - (1 << 32)
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_WORDS_AT_ONCE = 1 << 24


def arrived(layer: str, format: Format, share: Share, stored: Stored, tensor: torch.Tensor) -> torch.Tensor:
    """A checkpoint's whole tensor, with the axes of its parameter and in a type that `copy_` takes there unharmed."""
    if stored.field == "zeros" and format.in_words and tensor.dtype == torch.int8:
        return _in_words(tensor, format.bits)
    if stored.field in ("codes", "zeros"):
        if tensor.dtype != stored.dtype and (tensor.dtype not in _AS_BYTES or stored.dtype.itemsize != 1):
            raise _native.Error(f"{layer}: its config implies a {stored.name} of {stored.dtype}, not {tensor.dtype}")
        return tensor.view(stored.dtype)
    if stored.extent == "tensor":
        tensor = tensor.reshape(1) if tensor.numel() == 1 else tensor
    if stored.field not in ("scales", "offsets"):
        return tensor
    tensor = _typed(layer, stored, tensor)
    if format.layout == "torchao-int4":
        return tensor.T
    if format.has_swizzled_scales:
        return _unswizzled(tensor, share.whole_k // (format.group or 1))[: share.whole_n]
    if stored.extent == "channel" and not format.is_transposed and tensor.dim() < 3:
        return tensor.reshape(-1, *stored.shape[1:])
    if stored.extent == "block" and tensor.dim() == 4:
        # ModelOpt keeps the axes within a block.
        return tensor.squeeze((1, 3))
    if format.rows_per_scale > 1:
        return tensor.repeat_interleave(format.rows_per_scale, -2)[..., : share.whole_n, :]
    return tensor


def _in_words(zeros: torch.Tensor, bits: int) -> torch.Tensor:
    """Early releases of compressed-tensors left zero points signed and unpacked. Later ones pack each column."""
    places = torch.arange(32, device=zeros.device)
    stream = ((zeros.mT.long() + (1 << bits - 1))[..., None] >> places[:bits] & 1).flatten(-2)
    words = torch.nn.functional.pad(stream, (0, -stream.size(-1) % 32)).reshape(*stream.shape[:-1], -1, 32)
    return (words << places).sum(-1).int().mT


def _typed(layer: str, stored: Stored, scales: torch.Tensor) -> torch.Tensor:
    """A byte is e4m3 where that is expected, and else an exponent."""
    if scales.dtype == torch.uint8:
        scales = scales.view(stored.dtype if stored.dtype == torch.float8_e4m3fn else _E8M0)
    if stored.dtype != torch.uint8:
        return scales.float() if scales.dtype == _E8M0 else scales
    exponents = scales.to(_E8M0)
    if scales.dtype != _E8M0 and not torch.equal(exponents.float(), scales.float()):
        raise _native.Error(f"{layer}: its config implies powers of two in {stored.name}, which has other values")
    return exponents.view(torch.uint8)


def _unswizzled(scales: torch.Tensor, groups: int) -> torch.Tensor:
    """From cuBLAS's tiles of 128 rows by 4 groups, in which rows that are 32 apart are neighbours."""
    across = -(-groups // 4)
    tiles = scales.view(torch.uint8).reshape(-1, across, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1, 4 * across)[:, :groups].view(scales.dtype)


def rewrite(format: Format, tensors: dict[str, torch.Tensor]) -> str:
    """Brings a rank's tensors, by their fields, into a layout that is packed, and names that. Their memory stays."""
    if format.layout == "torchao-int4":
        tensors["codes"] = tensors["codes"].view(torch.int32).bitwise_xor_(_SIGNS)
        if "offsets" in tensors:
            # torchao stores the weight of the middle code.
            tensors["offsets"].sub_(tensors["scales"], alpha=8)
        return "compressed-tensors"
    if not format.layout.startswith("awq-"):
        return format.layout.removesuffix("-unpacked")
    # AWQ's config does not tell Quark's signed codes from unsigned ones, whose zero points lie in the middle.
    is_centred = format.family == "awq" and int(tensors["zeros"].flatten()[0]) == _SIGNS
    for field in tensors.keys() & {"codes", "zeros"}:
        if "signed" in format.layout and not is_centred:
            tensors[field].bitwise_xor_(_SIGNS)
        if "in-order" in format.layout:
            _interleave(tensors[field])
    return "awq"


def widest_range(format: Format, scales: torch.Tensor, zeros: torch.Tensor) -> dict[str, torch.Tensor]:
    """The static scale and zero point of an input, which cover those of all the parts along the last axis."""
    top = (1 << format.input_bits - 1) - 1
    low, high = (scales * (-top - 1 - zeros)).amin(-1), (scales * (top - zeros)).amax(-1)
    scale = (high - low) / (2 * top + 1)
    are_alike = ((scales == scales[..., :1]) & (zeros == zeros[..., :1])).all(-1)
    return {
        "input_scale": torch.where(are_alike, scales[..., 0], scale),
        "input_zero_point": torch.where(are_alike, zeros[..., 0], (-top - 1 - low / scale).round().int()),
    }


def _interleave(tensor: torch.Tensor) -> None:
    for words in torch.split(tensor.view(-1), _WORDS_AT_ONCE):
        in_order = words.clone()
        words.zero_()
        for place, origin in enumerate(_AWQ_ORDER):
            words |= (in_order >> 4 * origin & 15) << 4 * place
