"""The parameters of an engine's layer: the checkpoint's tensors while it loads, and the packed ones while it runs.

A packed tensor keeps its address for good, since graphs are captured with it. A source that has been packed stays
registered with no elements, so code that reads it fails and cannot take packed bytes for codes.
"""

import hashlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch

from bittile import _native
from bittile._engines.config import expect_to_run
from bittile._engines.formats import Declined, Format, Stored
from bittile._linear import Linear
from bittile._moe import Moe
from bittile._sources import CheckpointTensors

_M = TypeVar("_M", Linear, Moe)
Loader = Callable[..., object]


class Weights(Generic[_M]):
    """`module` is no child of the layer: they share its parameters, so the engine sees each once."""

    module: _M

    def __init__(self, name: str, format: Format, batch_invariant: bool, sources: dict[str, Stored]) -> None:
        self.name, self.format, self.batch_invariant, self.sources = name, format, batch_invariant, sources

    @property
    def is_packed(self) -> bool:
        return hasattr(self, "module")

    @property
    def digest(self) -> str:
        """Of the packing, without which the packed bytes mean nothing."""
        return hashlib.sha256(self.module._record.packing.encode()).hexdigest()[:8]

    def pack(self, layer: torch.nn.Module, keep_storage: bool) -> None:
        """Packs what was loaded, if anything. With `keep_storage`, the next load may go to the same memory."""
        sources: list[torch.Tensor] = [layer.get_parameter(name) for name in self.sources]
        if sources[0].numel() == 0:
            return
        try:
            if self.is_packed:
                # Not `repack`: the old bytes may be gone altogether, after a sleep or under the new sources.
                self.module.load_state_dict(self._build(layer, False).state_dict())
            else:
                # An engine's graphs share one pool of memory, so they never replay at the same time.
                _native.graphs_take_turns()
                is_dense = sources[0].dtype != torch.int8 or self.format.scheme.startswith("w=int8")
                self.module = self._build(layer, keep_storage or is_dense)
        except RuntimeError as error:
            raise _native.Error(f"{self.name}: {error}") from error
        for source in sources:
            emptied = source.detach()[..., :0]
            source.data = emptied if keep_storage else emptied.clone()
        # With the digest in their names, an update by name cannot bring bytes of another packing.
        for name, tensor in self.module.named_parameters():
            if self._is_parameter(name):
                layer.register_parameter(f"{name}_{self.digest}", tensor)
            else:
                layer.register_buffer(f"{name}_{self.digest}", tensor, persistent=False)

    def _is_parameter(self, name: str) -> bool:
        return True

    def _build(self, layer: torch.nn.Module, in_place: bool) -> _M:
        raise NotImplementedError

    def _tensors(self, layer: torch.nn.Module, prefix: str, parts: Sequence[int] | None = None) -> CheckpointTensors:
        own = {name: stored for name, stored in self.sources.items() if name.startswith(prefix)}
        given: dict[str, Any] = {stored.field: layer.get_parameter(name).data for name, stored in own.items()}
        # Fused parts share their input. As in the engines' own methods, the scale that clips least serves them all.
        for field in ("input_scale", "input_global_scale"):
            if field in given and "input_zero_point" not in given and prefix != "w2_":
                divides = field == "input_global_scale" and self.format.family == "compressed-tensors"
                given[field] = given[field].amin(-1) if divides else given[field].amax(-1)
        if "input_zero_point" in given:
            given["input_zero_point"] = given["input_zero_point"].int()
        return CheckpointTensors(self.format.layout, parts=parts, **given)


class LinearWeights(Weights[Linear]):
    def __init__(
        self, name: str, format: Format, batch_invariant: bool, parts: Sequence[int], k: int, whole_k: int
    ) -> None:
        """For one rank's share. Raises `Declined` if it cannot run."""
        sources = {stored.name: stored for stored in format.tensors(parts, k, k != whole_k)}
        expect_to_run(format, k, sum(parts), batch_invariant)
        super().__init__(name, format, batch_invariant, sources)
        self.parts, self.k = list(parts), k

    def of_share(self, parts: Sequence[int], k: int, whole_k: int) -> "LinearWeights":
        """The same layer, with the sizes that the engine has settled on."""
        return LinearWeights(self.name, self.format, self.batch_invariant, parts, k, whole_k)

    def create(self, layer: torch.nn.Module, kinds: ModuleType, loader: Loader) -> None:
        """`kinds` has the engine's classes of parameters, which tell its `loader` how to cut and fuse them."""
        outputs = int(self.format.is_transposed)
        for name, stored in self.sources.items():
            options: dict[str, object] = {} if stored.extent == "tensor" else {"output_dim": outputs}
            if stored.extent in ("group", "block"):
                options["input_dim"] = 1 - outputs
            if stored.outputs_per_element != 1:
                options |= {"packed_dim": outputs, "packed_factor": stored.outputs_per_element}
                kind = kinds.PackedvLLMParameter if stored.extent == "group" else kinds.PackedColumnParameter
            else:
                kind = {
                    "group": kinds.ModelWeightParameter,
                    "block": kinds.BlockQuantScaleParameter,
                    "channel": kinds.ChannelQuantScaleParameter,
                    "tensor": kinds.PerTensorScaleParameter,
                }[stored.extent]
            _register(layer, name, stored, kind(data=_blank(stored), weight_loader=loader, **options))
        _ignore(layer, self.format.unused)
        # What the engines' loaders and models expect their own methods to leave on a layer.
        vars(layer).update(
            logical_widths=self.parts,
            input_size_per_partition=self.k,
            output_size_per_partition=sum(self.parts),
            weight_block_size=self.format.block,
        )

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = self.module.forward(x)
        return y if bias is None else y + bias

    def _build(self, layer: torch.nn.Module, in_place: bool) -> Linear:
        return Linear.from_tensors(
            self.format.scheme,
            self._tensors(layer, "", self.parts),
            in_features=self.k,
            dtype=self.format.dtype,
            in_place=in_place,
            batch_invariant=self.batch_invariant,
        )


class ExpertWeights(Weights[Moe]):
    """`w13_*` holds gate and up, and `w2_*` down. The `options` are those of `Moe.from_tensors`."""

    def __init__(
        self,
        name: str,
        format: Format,
        batch_invariant: bool,
        shape: tuple[int, int, int],
        is_cut: bool,
        has_bias: bool,
        **options: Any,  # noqa: ANN401
    ) -> None:
        """`shape` is this rank's experts, hidden and inner size. Raises `Declined` if it cannot run."""
        experts, hidden, inner = shape
        sources = {}
        for prefix, parts, k in (("w13_", [inner] * (1 + options["gated"]), hidden), ("w2_", [hidden], inner)):
            listed = format.tensors(parts, k, is_cut and prefix == "w2_")
            listed += [Stored("bias", "bias", (sum(parts),), format.dtype, "channel")] if has_bias else []
            expect_to_run(format, k, parts[0], batch_invariant)
            for stored in listed:
                if stored.field == "input_zero_point":
                    raise Declined("the engine's loader takes no zero points for the inputs of experts")
                own = () if stored.extent == "tensor" and prefix == "w2_" else stored.shape
                sources[prefix + stored.name] = stored._replace(shape=(experts, *own))
        super().__init__(name, format, batch_invariant, sources)
        self.shape, self.options = shape, options

    def create(self, layer: torch.nn.Module, loader: Loader) -> None:
        """Both engines' loaders cut a tensor by its name and its `quant_method`."""

        def load_value(
            param: torch.Tensor, loaded_weight: torch.Tensor, weight_name: str, *args: object, **kwargs: object
        ) -> object:
            # Under its own name, up's input scale would overwrite the gate's.
            return loader(param, loaded_weight.reshape(()), "weight_scale", *args, **kwargs)

        load_value.supports_moe_loading = True  # type: ignore[attr-defined]
        for name, stored in self.sources.items():
            parameter = torch.nn.Parameter(_blank(stored), requires_grad=False)
            vars(parameter).update(
                weight_loader=load_value if stored.extent == "tensor" else loader,
                quant_method=stored.extent,
                is_transposed=self.format.is_transposed and stored.field != "bias",
            )
            _register(layer, name, stored, parameter)
        _ignore(layer, [prefix + name for prefix in ("w13_", "w2_") for name in self.format.unused])

    def _is_parameter(self, name: str) -> bool:
        # Rebalancing moves a row of each parameter with its expert.
        return name.startswith(("packed_gate_", "packed_up_", "packed_down_"))

    def _build(self, layer: torch.nn.Module, in_place: bool) -> Moe:
        return Moe.from_tensors(
            self.format.scheme,
            self._tensors(layer, "w13_"),
            self._tensors(layer, "w2_"),
            dtype=self.format.dtype,
            in_place=in_place,
            batch_invariant=self.batch_invariant,
            **self.options,
        )


def _blank(stored: Stored) -> torch.Tensor:
    """Padding is zero. A single value that the checkpoint lacks is refused."""
    return torch.full(stored.shape, torch.nan if stored.extent == "tensor" else 0, dtype=stored.dtype)


def _register(layer: torch.nn.Module, name: str, stored: Stored, parameter: torch.nn.Parameter) -> None:
    vars(parameter)["dummy_weight_value"] = stored.dummy_value
    layer.register_parameter(name, parameter)


def _ignore(layer: torch.nn.Module, names: Sequence[str]) -> None:
    for name in names:
        parameter = torch.nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
        vars(parameter)["weight_loader"] = _drop
        layer.register_parameter(name, parameter)


def _drop(param: torch.Tensor, loaded_weight: torch.Tensor, *args: object, **kwargs: object) -> bool:
    return True


_drop.supports_moe_loading = True  # type: ignore[attr-defined]
