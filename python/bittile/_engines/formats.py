"""The tensors that a checkpoint holds for one layer, which an engine has to allocate before it reads any."""

import dataclasses
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import torch

# Whose names the tensors have.
Family = Literal["compressed-tensors", "gptq", "awq", "fp8", "modelopt", "mxfp4", "quark", "torchao"]
# Ranks cut `group` and `block` along both axes, `channel` along N and `column` along K. `tensor` has a value for each
# fused part.
Extent = Literal["group", "block", "channel", "column", "tensor"]

_BYTE_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e8m0": torch.uint8}
_SCALE_TYPES = _BYTE_TYPES | {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_USUAL_NAMES = {
    "codes": "weight",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "global_scale": "weight_global_scale",
}
_GPTQ_NAMES = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "group_index": "g_idx"}
# Where a family's differ from the usual ones. The input's usual names are those of their fields.
_NAMES: dict[Family, dict[str, str]] = {
    "gptq": _GPTQ_NAMES,
    "awq": _GPTQ_NAMES,
    "modelopt": {"global_scale": "weight_scale_2", "input_global_scale": "input_scale"},
    "quark": {"global_scale": "weight_scale_2", "input_global_scale": "input_scale_2"},
    "torchao": {
        "codes": "_weight_qdata",
        "scales": "_weight_scale",
        "zeros": "_weight_zero_point",
        "offsets": "_weight_zero_point",
        "global_scale": "_weight_per_tensor_scale",
        "input_scale": "_weight_act_quant_scale",
        "input_zero_point": "_weight_act_quant_zero_point",
    },
}


class Declined(Exception):
    """Why a layer is left to the engine."""


class Share(NamedTuple):
    """A rank's outputs of each layer that is fused into one, its inputs, and the sizes that those were cut from."""

    parts: Sequence[int]
    k: int
    whole_n: int
    whole_k: int
    first_column: int = 0


class Stored(NamedTuple):
    """One tensor, with the field of `CheckpointTensors` that it fills."""

    name: str
    field: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    extent: Extent
    # How many outputs an element holds.
    outputs_per_element: Fraction = Fraction(1)

    @property
    def blank_value(self) -> float:
        """What it holds before a load. Padding is zero, and what has no padding is refused if it stays so."""
        return {"tensor": torch.nan, "column": -1}.get(self.extent, 0)

    @property
    def dummy_value(self) -> float | None:
        """What a model without a checkpoint gets. It leads to a packing that the real weights can take later."""
        if self.field in ("codes", "zeros", "bias", "group_index"):
            return None
        return 127 if self.dtype == torch.uint8 else 0 if self.field == "input_zero_point" else 3 / 256


@dataclasses.dataclass(frozen=True)
class Format:
    """How one layer is quantized and stored.

    The `layout` is one of `CheckpointTensors`, or one that `conversions` rewrites to such.
    """

    family: Family
    scheme: str
    layout: str
    dtype: torch.dtype
    # Where an engine's own method has another name for them than the family.
    scales_name: str | None = None
    # Scales that arrive for blocks of so many rows are kept for each row.
    rows_per_scale: int = 1
    has_swizzled_scales: bool = False
    # Whether `g_idx` gives each column its group.
    has_act_order: bool = False

    @property
    def is_transposed(self) -> bool:
        """Whether K is the first axis."""
        return self.layout.startswith(("gptq", "awq"))

    @property
    def in_words(self) -> bool:
        """Whether it is compressed-tensors' packing of integers."""
        return self.family == self.layout == "compressed-tensors" and self.scheme.startswith("w=int")

    @property
    def quantizes_input(self) -> bool:
        return self._words("a")[0] not in ("f16", "bf16")

    @property
    def input_bits(self) -> int:
        """Of an input that is quantized to integers."""
        return int(self._words("a")[0].removeprefix("int"))

    @property
    def block(self) -> list[int] | None:
        """The outputs and inputs that share a scale, if it has blocks."""
        found = re.search(r"w=[^,]*:b(\d+)x(\d+)", self.scheme)
        return [int(side) for side in found.groups()] if found else None

    @property
    def group(self) -> int | None:
        return next((int(word[1:]) for word in self._words("w") if re.fullmatch(r"g\d+", word)), None)

    @property
    def unused(self) -> list[str]:
        """The tensors that a checkpoint may hold too, and that say nothing new."""
        if self.family == "gptq":
            return ["g_idx"] * (not self.has_act_order) + ["qzeros"] * ("zp" not in self._words("w"))
        if self.family == "modelopt" and not self._inputs(1):
            return ["input_scale"]
        return ["weight_shape"] if self.in_words else []

    @property
    def zeroed(self) -> list[str]:
        """The zero points that a checkpoint may hold for a symmetric scheme, and that must then be 0."""
        if self.family not in ("quark", "torchao"):
            return []
        weights, inputs = self._words("w"), self._words("a")
        fields = {
            "zeros": weights[0].startswith("int") and not {"zp", "offset"} & set(weights),
            "input_zero_point": "static" in inputs and "zp" not in inputs,
        }
        return [self._name(field) for field, is_zeroed in fields.items() if is_zeroed]

    def in_whole_groups(self, columns: int) -> int:
        """Rounded up, as gpt-oss's loaders do with each rank's inner size."""
        return columns + -columns % (self.group or 1)

    def in_mx_groups(self) -> "Format":
        """A format with blocks of 32 columns and powers of two for scales, as MXFP8."""
        rows, columns = self.block or (1, 1)
        scheme = re.sub(r"^w=[^,]*", f"w={self._words('w')[0]}:g{columns}:e8m0", self.scheme)
        return dataclasses.replace(self, scheme=scheme, rows_per_scale=rows)

    def tensors(self, share: Share, parts_start_blocks: bool = False) -> list[Stored]:
        """Those of one rank. With `parts_start_blocks`, each fused part has its own blocks of scales."""
        weights = self._words("w")
        if self.layout == "compressed-tensors-padded":
            raise Declined("its words have spare bits, so its tensors cannot be cut as the engine cuts them")
        if self.layout == "gptq_p" and any(count % 32 for count in (*share.parts, share.k)):
            raise Declined("a rank's share ends inside a set of bit planes")
        scales = self._scales(share, parts_start_blocks)
        listed = [self._codes(share), scales]
        if "zp" in weights:
            listed.append(self._zeros(share, scales))
        if "offset" in weights:
            listed.append(scales._replace(name=self._name("offsets"), field="offsets"))
        if "global" in weights:
            listed.append(self._stored("global_scale", (len(share.parts),), torch.float32, "tensor"))
        if self.has_act_order:
            listed.append(self._stored("group_index", (share.k,), torch.int32, "column"))
        listed += self._inputs(len(share.parts))
        return [own._replace(shape=own.shape[::-1]) for own in listed] if self.is_transposed else listed

    def _words(self, key: str) -> list[str]:
        return dict(part.split("=") for part in self.scheme.split(","))[key].split(":")

    @property
    def bits(self) -> int:
        code = self._words("w")[0]
        return int(code[3:]) if code.startswith("int") else 1 + int(code[1]) + int(code[3])

    def _name(self, field: str) -> str:
        if field == "codes" and self.family == "compressed-tensors":
            is_packed = self.in_words or self.bits < 8 and not self._words("w")[0].startswith("int")
            return "weight_packed" if is_packed else "weight"
        if field == "scales" and (self.scales_name or self.family == "fp8" and self.block):
            return self.scales_name or "weight_scale_inv"
        return (_USUAL_NAMES | _NAMES.get(self.family, {})).get(field, field)

    def _stored(
        self,
        field: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        extent: Extent,
        outputs_per_element: Fraction = Fraction(1),
    ) -> Stored:
        return Stored(self._name(field), field, shape, dtype, extent, outputs_per_element)

    def _elements(self, counts: Sequence[int], whole: int, width: int = 32) -> int:
        """How many of `width` bits hold these codes. Only an axis that is neither cut nor fused may end inside one."""
        if list(counts) != [whole] and any(count * self.bits % width for count in counts):
            raise Declined("a rank's share, or a fused part, ends inside a word of codes")
        return -(-sum(counts) * self.bits // width)

    def _codes(self, share: Share) -> Stored:
        code, n, along_k = self._words("w")[0], sum(share.parts), ([share.k], share.whole_k)
        if self.layout.startswith("awq"):
            shape = self._elements(share.parts, share.whole_n), share.k
            return self._stored("codes", shape, torch.int32, "group", Fraction(8))
        if self.is_transposed or self.in_words:
            return self._stored("codes", (n, self._elements(*along_k)), torch.int32, "group")
        if self.layout == "torchao-int4":
            return self._stored("codes", (n, 4 * self._elements(*along_k)), torch.uint8, "group")
        if code.startswith("int") or code in _BYTE_TYPES:
            return self._stored("codes", (n, share.k), _BYTE_TYPES.get(code, torch.int8), "group")
        return self._stored("codes", (n, self._elements(*along_k, 8)), torch.uint8, "group")

    def _scales(self, share: Share, parts_start_blocks: bool) -> Stored:
        weights, parts, n = self._words("w"), share.parts, sum(share.parts)
        rows, columns = self.block or (1, self.group)
        if columns is None:
            # f32 holds whichever type the checkpoint has, and so few scales cost nothing.
            if "tensor" in weights:
                return self._stored("scales", (len(parts),), torch.float32, "tensor")
            shape = (n,) if self.family in ("modelopt", "quark") else (n, 1)
            return self._stored("scales", shape, torch.float32, "channel")
        dtype = next((_SCALE_TYPES[word] for word in weights[1:] if word in _SCALE_TYPES), self.dtype)
        if self.has_act_order:
            # A rank's columns may lie in any group.
            return self._stored("scales", (n, -(-share.whole_k // columns)), dtype, "channel")
        followed = parts if n != share.whole_n else [] if parts_start_blocks else parts[:-1]
        if share.k != share.whole_k and share.k % columns or any(count % rows for count in followed):
            raise Declined("a rank's share, or a fused part, ends inside a group of weights")
        shape = (sum(-(-count // rows) for count in parts), -(-share.k // columns))
        if self.block:
            return self._stored("scales", shape, torch.float32, "block")
        return self._stored("scales", shape, dtype, "group")

    def _zeros(self, share: Share, scales: Stored) -> Stored:
        if scales.extent not in ("group", "channel"):
            raise Declined("its zero points are not per group or per channel")
        if not self.is_transposed and not self.in_words:
            return self._stored("zeros", scales.shape, torch.int8, scales.extent)
        shape = (self._elements(share.parts, share.whole_n), scales.shape[1])
        return self._stored("zeros", shape, torch.int32, scales.extent, Fraction(32, self.bits))

    def _inputs(self, count: int) -> list[Stored]:
        inputs = self._words("a")
        fields = {
            "input_scale": "static" in inputs,
            "input_zero_point": "static" in inputs and "zp" in inputs,
            "input_global_scale": "nvfp4" in inputs or "modelopt" in inputs,
        }
        return [self._stored(field, (count,), torch.float32, "tensor") for field, has in fields.items() if has]
