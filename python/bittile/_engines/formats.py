"""The tensors that a checkpoint holds for one layer, which an engine has to allocate before it reads any."""

import dataclasses
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import torch

Family = Literal["compressed-tensors", "gptq", "awq", "fp8", "modelopt", "mxfp4"]

_BYTE_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e8m0": torch.uint8}
_SCALE_TYPES = _BYTE_TYPES | {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Declined(Exception):
    """Why a layer is left to the engine."""


class Stored(NamedTuple):
    """One tensor, with the field of `CheckpointTensors` that it fills."""

    name: str
    field: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Ranks cut `group` and `block` along both axes, and `channel` along N. `tensor` has a value for each fused part.
    extent: Literal["group", "block", "channel", "tensor"]
    # How many outputs an element holds.
    outputs_per_element: Fraction = Fraction(1)

    @property
    def dummy_value(self) -> float | None:
        """What a model without a checkpoint gets. It leads to a packing that the real weights can take later."""
        if self.field in ("codes", "zeros", "bias"):
            return None
        return 127 if self.dtype == torch.uint8 else 0 if self.field == "input_zero_point" else 3 / 256


@dataclasses.dataclass(frozen=True)
class Format:
    """How one layer is quantized and stored. `in_words` says that compressed-tensors packs its integers."""

    family: Family
    scheme: str
    layout: str
    dtype: torch.dtype
    in_words: bool = False

    @property
    def is_transposed(self) -> bool:
        """Whether K is the first axis."""
        return self.family in ("gptq", "awq")

    @property
    def quantizes_input(self) -> bool:
        return self._words("a")[0] not in ("f16", "bf16")

    @property
    def block(self) -> list[int] | None:
        """The outputs and inputs that share a scale, if it has blocks."""
        found = re.search(r"w=[^,]*:b(\d+)x(\d+)", self.scheme)
        return [int(side) for side in found.groups()] if found else None

    @property
    def unused(self) -> list[str]:
        """The tensors that a checkpoint may hold too, and that say nothing new."""
        if self.family == "gptq":
            return ["g_idx"] if "zp" in self._words("w") else ["g_idx", "qzeros"]
        if self.family == "modelopt" and not self._inputs(1):
            return ["input_scale"]
        return ["weight_shape"] if self.in_words else []

    def tensors(self, parts: Sequence[int], k: int, is_cut_along_k: bool) -> list[Stored]:
        """Those of a rank's `k` inputs, and of its outputs of each layer that is fused into this one."""
        weights = self._words("w")
        if self.layout in ("compressed-tensors-padded", "gptq_p") or self.block and self.family == "modelopt":
            raise Declined("its tensors cannot be cut as the engine cuts them")
        if self.family == "fp8" and "e8m0" in weights:
            raise Declined("each model has its own names for such scales")
        scales = self._scales(parts, k, is_cut_along_k)
        listed = [self._codes(parts, k), scales]
        if "zp" in weights:
            listed.append(self._zeros(parts, scales))
        if "global" in weights:
            name = "weight_scale_2" if self.family == "modelopt" else "weight_global_scale"
            listed.append(Stored(name, "global_scale", (len(parts),), torch.float32, "tensor"))
        listed += self._inputs(len(parts))
        return [own._replace(shape=own.shape[::-1]) for own in listed] if self.is_transposed else listed

    def _words(self, key: str) -> list[str]:
        return dict(part.split("=") for part in self.scheme.split(","))[key].split(":")

    @property
    def _bits(self) -> int:
        code = self._words("w")[0]
        return int(code[3:]) if code.startswith("int") else 1 + int(code[1]) + int(code[3])

    def _word_count(self, counts: Sequence[int]) -> int:
        if any(count * self._bits % 32 for count in counts):
            raise Declined("a rank's share ends inside a word of codes")
        return sum(counts) * self._bits // 32

    def _codes(self, parts: Sequence[int], k: int) -> Stored:
        code, n = self._words("w")[0], sum(parts)
        if self.family == "awq":
            return Stored("qweight", "codes", (self._word_count(parts), k), torch.int32, "group", Fraction(8))
        if self.family == "gptq" or self.in_words:
            name = "weight_packed" if self.in_words else "qweight"
            return Stored(name, "codes", (n, self._word_count([k])), torch.int32, "group")
        if code == "e2m1":
            name = "weight_packed" if self.family == "compressed-tensors" else "weight"
            return Stored(name, "codes", (n, k // 2), torch.uint8, "group")
        if code.startswith("int") or code in _BYTE_TYPES:
            return Stored("weight", "codes", (n, k), _BYTE_TYPES.get(code, torch.int8), "group")
        raise Declined(f"the plugin does not know how {code} codes are stored")

    def _scales(self, parts: Sequence[int], k: int, is_cut_along_k: bool) -> Stored:
        weights, n = self._words("w"), sum(parts)
        name = "scales" if self.is_transposed else "weight_scale"
        group = next((int(word[1:]) for word in weights if re.fullmatch(r"g\d+", word)), None)
        rows, columns = self.block or (1, group)
        if columns is None:
            # f32 holds whichever type the checkpoint has, and so few scales cost nothing.
            if "tensor" in weights:
                return Stored(name, "scales", (len(parts),), torch.float32, "tensor")
            return Stored(name, "scales", (n,) if self.family == "modelopt" else (n, 1), torch.float32, "channel")
        if is_cut_along_k and k % columns or any(count % rows for count in parts[:-1]):
            raise Declined("a rank's share, or a fused part, ends inside a group of weights")
        shape = (-(-n // rows), -(-k // columns))
        if self.block:
            return Stored("weight_scale_inv" if self.family == "fp8" else name, "scales", shape, torch.float32, "block")
        dtype = next((_SCALE_TYPES[word] for word in weights[1:] if word in _SCALE_TYPES), self.dtype)
        return Stored(name, "scales", shape, dtype, "group")

    def _zeros(self, parts: Sequence[int], scales: Stored) -> Stored:
        if scales.extent not in ("group", "channel"):
            raise Declined("its zero points are not per group or per channel")
        name = "qzeros" if self.is_transposed else "weight_zero_point"
        if not self.is_transposed and not self.in_words:
            return Stored(name, "zeros", scales.shape, torch.int8, scales.extent)
        shape = (self._word_count(parts), scales.shape[1])
        return Stored(name, "zeros", shape, torch.int32, scales.extent, Fraction(32, self._bits))

    def _inputs(self, count: int) -> list[Stored]:
        inputs = self._words("a")
        fields = {
            "input_scale": ("input_scale", "static" in inputs),
            "input_zero_point": ("input_zero_point", "static" in inputs and "zp" in inputs),
            "input_global_scale": (
                "input_scale" if self.family == "modelopt" else "input_global_scale",
                "nvfp4" in inputs or "modelopt" in inputs,
            ),
        }
        return [Stored(name, own, (count,), torch.float32, "tensor") for own, (name, has) in fields.items() if has]
