"""The parameters of an engine's layer: the checkpoint's tensors while it loads, and the packed ones while it runs.

A packed tensor keeps its address for good, since graphs are captured with it. A source that has been packed stays
registered with no elements, so code that reads it fails and cannot take packed bytes for codes.
"""

import hashlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch

from bittile import _native
from bittile._engines import conversions, loaders, transformed
from bittile._engines.config import expect_to_run
from bittile._engines.files import Transforms
from bittile._engines.formats import Declined, Format, Share, Stored
from bittile._engines.loaders import Loader
from bittile._engines.transformed import SideBySide
from bittile._linear import Linear
from bittile._module import PackedModule
from bittile._moe import Moe
from bittile._sources import CheckpointTensors

_M = TypeVar("_M", Linear | SideBySide, Moe)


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
        return hashlib.sha256("".join(own._record.packing for own in self.packed).encode()).hexdigest()[:8]

    @property
    def packed(self) -> list[PackedModule]:
        return [own for own in self.module.modules() if isinstance(own, PackedModule)]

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
        for path, tensor in self.module.named_parameters():
            name = "_".join(reversed(path.split(".")))
            if self._is_parameter(name):
                layer.register_parameter(f"{name}_{self.digest}", tensor)
            else:
                layer.register_buffer(f"{name}_{self.digest}", tensor, persistent=False)

    def _is_parameter(self, name: str) -> bool:
        return True

    def _build(self, layer: torch.nn.Module, in_place: bool) -> _M:
        raise NotImplementedError

    def _loaded(self, layer: torch.nn.Module, prefix: str) -> tuple[str, dict[str, torch.Tensor]]:
        """The layout, and the tensors by their fields. It may rewrite them, so it is called once after a load."""
        own = {name: stored for name, stored in self.sources.items() if name.startswith(prefix)}
        given = {stored.field: layer.get_parameter(name).data for name, stored in own.items()}
        # Some models pass over a tensor whose name they do not find.
        if not given["scales"].view(torch.uint8).any() and given["codes"].view(torch.uint8).any():
            raise _native.Error("the checkpoint has brought its codes, but no scales")
        if "input_zero_point" in given:
            given["input_zero_point"] = given["input_zero_point"].int()
        return conversions.rewrite(self.format, given), given

    def _fused(self, layout: str, given: dict[str, Any], parts: Sequence[int] | None = None) -> CheckpointTensors:
        """Fused parts share their input. As in the engines' own methods, the scale that clips least serves them all."""
        if "input_zero_point" in given:
            given |= conversions.widest_range(self.format, given["input_scale"], given["input_zero_point"])
        for field in ("input_scale", "input_global_scale"):
            if field in given and "input_zero_point" not in given:
                divides = field == "input_global_scale" and self.format.family == "compressed-tensors"
                given[field] = given[field].amin(-1) if divides else given[field].amax(-1)
        return CheckpointTensors(layout, parts=parts, **given)


class LinearWeights(Weights[Linear | SideBySide]):
    def __init__(
        self, name: str, format: Format, batch_invariant: bool, share: Share, transforms: Transforms | None = None
    ) -> None:
        """Raises `Declined` if it cannot run."""
        sources = {stored.name: stored for stored in format.tensors(share)}
        expect_to_run(format, share.k, sum(share.parts), batch_invariant)
        if transforms is not None:
            transforms = transformed.for_each_part(transforms, share)
            transformed.expect_whole_blocks(transforms, share)
        super().__init__(name, format, batch_invariant, sources)
        self.share, self.transforms = share, transforms
        self._takes_bias = transforms is None or not transformed.rotates_output(transforms)

    def of_share(self, share: Share) -> "LinearWeights":
        """The same layer, with the sizes that the engine has settled on."""
        return LinearWeights(self.name, self.format, self.batch_invariant, share, self.transforms)

    def create(self, layer: torch.nn.Module, kinds: ModuleType, loader: Loader) -> None:
        """`kinds` has the engine's classes of parameters, which tell its `loader` how to cut and fuse them."""
        outputs = int(self.format.is_transposed)
        for name, stored in self.sources.items():
            options: dict[str, object] = {} if stored.extent == "tensor" else {"output_dim": outputs}
            if stored.extent in ("group", "block"):
                options["input_dim"] = 1 - outputs
            if stored.extent == "column":
                options, kind = {"input_dim": 0}, kinds.RowvLLMParameter
            elif stored.outputs_per_element != 1:
                options |= {"packed_dim": outputs, "packed_factor": stored.outputs_per_element}
                kind = kinds.PackedvLLMParameter if stored.extent == "group" else kinds.PackedColumnParameter
            else:
                kind = {
                    "group": kinds.ModelWeightParameter,
                    "block": kinds.BlockQuantScaleParameter,
                    "channel": kinds.ChannelQuantScaleParameter,
                    "tensor": kinds.PerTensorScaleParameter,
                }[stored.extent]
            own = loaders.converting(loader, self.name, self.format, self.share, stored)
            _register(layer, name, stored, kind(data=_blank(stored), weight_loader=own, **options))
        loaders.add_unused(layer, self.name, self.format, "")
        if self.transforms is not None:
            loaders.add_transforms(layer, self.name, self.transforms)
        # What the engines' loaders and models expect their own methods to leave on a layer.
        vars(layer).update(
            logical_widths=list(self.share.parts),
            input_size_per_partition=self.share.k,
            output_size_per_partition=sum(self.share.parts),
            weight_block_size=self.format.block,
        )

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if bias is not None and not self._takes_bias:
            raise _native.Error(f"{self.name}: a bias before the rotation of an output is not supported in an engine")
        y = self.module.forward(x)
        return y if bias is None else y + bias

    def _build(self, layer: torch.nn.Module, in_place: bool) -> Linear | SideBySide:
        (layout, given), format, share = self._loaded(layer, ""), self.format, self.share
        options = {"in_place": in_place, "batch_invariant": self.batch_invariant}
        if self.transforms is None:
            tensors = self._fused(layout, given, share.parts)
            return Linear.from_tensors(
                format.scheme,
                tensors,
                in_features=share.k,
                dtype=format.dtype,
                in_place=in_place,
                batch_invariant=self.batch_invariant,
            )
        layers = self.transforms.layers
        if transformed.are_alike(self.transforms):
            return transformed.linear(format, share, self._fused(layout, given, share.parts), layers[0], **options)
        return SideBySide(
            transformed.linear(format, share, self._fused(layout, part), whole, **options)
            for part, whole in zip(transformed.parts_of(format, share, given), layers, strict=True)
        )


class ExpertWeights(Weights[Moe]):
    """`w13_*` holds gate and up, and `w2_*` down. The `options` are those of `Moe.from_tensors`."""

    def __init__(
        self,
        name: str,
        format: Format,
        batch_invariant: bool,
        shape: tuple[int, int, int],
        ranks: int,
        bias_name: str | None,
        **options: Any,  # noqa: ANN401
    ) -> None:
        """`shape` is this rank's experts, hidden and inner size, which `ranks` share. Raises `Declined`."""
        experts, hidden, inner = shape
        if format.has_act_order and ranks > 1:
            raise Declined("the engine's loader cuts the scales of experts, whose columns lie in any group")
        parts, whole = [inner] * (1 + options["gated"]), ranks * inner
        self.shares = {
            "w13_": Share(parts, hidden, len(parts) * whole, hidden),
            "w2_": Share([hidden], inner, hidden, whole),
        }
        sources = {}
        for prefix, share in self.shares.items():
            listed = format.tensors(share, parts_start_blocks=True)
            listed += [Stored(bias_name, "bias", (sum(share.parts),), format.dtype, "channel")] if bias_name else []
            expect_to_run(format, share.k, share.parts[0], batch_invariant)
            for stored in listed:
                if options.get("interleaved") and (stored.extent == "block" or stored.outputs_per_element != 1):
                    raise Declined("its gate and up are interleaved within a block of scales or a word of codes")
                own = () if stored.extent == "tensor" and prefix == "w2_" else stored.shape
                sources[prefix + stored.name] = stored._replace(shape=(experts, *own))
        super().__init__(name, format, batch_invariant, sources)
        self.shape, self.options = shape, options

    def create(self, layer: torch.nn.Module, loader: Loader) -> None:
        """Both engines' loaders cut a tensor by its name and its `quant_method`."""
        for name, stored in self.sources.items():
            share, matrix = self.shares[name.removesuffix(stored.name)], stored._replace(shape=stored.shape[1:])
            own = loaders.converting(loader, self.name, self.format, share, matrix)
            if name.startswith("w13_") and stored.field == "scales" and self.format.family == "modelopt":
                own = loaders.of_gate_and_up(own, share.whole_n) if self.options["gated"] else own
            parameter = torch.nn.Parameter(_blank(stored), requires_grad=False)
            vars(parameter).update(
                weight_loader=loaders.of_one_value(own) if stored.extent == "tensor" else own,
                quant_method=stored.extent,
                is_transposed=self.format.is_transposed and stored.field != "bias",
            )
            _register(layer, name, stored, parameter)
        for prefix in self.shares:
            loaders.add_unused(layer, self.name, self.format, prefix)

    def _is_parameter(self, name: str) -> bool:
        # Rebalancing moves a row of each parameter with its expert.
        return name.startswith(("packed_gate_", "packed_up_", "packed_down_"))

    def _build(self, layer: torch.nn.Module, in_place: bool) -> Moe:
        layout, down = self._loaded(layer, "w2_")
        return Moe.from_tensors(
            self.format.scheme,
            self._fused(*self._loaded(layer, "w13_")),
            CheckpointTensors(layout, **down),  # type: ignore[arg-type]
            dtype=self.format.dtype,
            in_place=in_place,
            batch_invariant=self.batch_invariant,
            **self.options,
        )


def _blank(stored: Stored) -> torch.Tensor:
    return torch.full(stored.shape, stored.blank_value, dtype=stored.dtype)


def _register(layer: torch.nn.Module, name: str, stored: Stored, parameter: torch.nn.Parameter) -> None:
    vars(parameter)["dummy_weight_value"] = stored.dummy_value
    layer.register_parameter(name, parameter)
