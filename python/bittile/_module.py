"""What all of bittile's modules share: packed weights that are parameters, and a packing that says how to read them."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from bittile import _native, _ops, _sources
from bittile._device import DeviceLike, current_queue, resolve
from bittile._native import FusedLayer, Layer, MoeBlock
from bittile._sites import Site, key_of, site
from bittile._sources import CheckpointTensors
from bittile._state import PACKED, RECORD, Record, packed_tensors, spelled

_M = TypeVar("_M", bound="PackedModule")
Host = Layer | FusedLayer | MoeBlock | list[Layer]

# One GPU of each way to pack, so that weights which move to the CPU stay as they are.
_SIMULATORS = ("sim:a100", "sim:h100", "sim:b200", "sim:rtx5090", "sim:t4")
_CPU = torch.device("cpu")


class Source(NamedTuple):
    """The tensors of one matrix: a projection or an expert by its index, or with `is_id` by the router's."""

    tensors: CheckpointTensors
    at: int | None = 0
    projection: str | None = None
    is_id: bool = False


class PackedModule(torch.nn.Module):
    """Its parameters are bytes, named `packed_*`, with experts on the first axis. It holds nothing native."""

    _KIND: ClassVar[str]

    name: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    scheme: str
    _record: Record
    _key: str
    _arrays: tuple[str, ...]

    def __init__(self, device: DeviceLike, batch_invariant: bool) -> None:
        torch.nn.Module.__init__(self)
        native = resolve(device)[0]
        self._simulator = native.name if native.is_simulated else _SIMULATORS[0]
        self._batch_invariant, self._arrays = batch_invariant, ()
        # The type that the model was cast to, if that is not the layer's.
        self._cast: torch.dtype | None = None

    @classmethod
    def from_state_dict(
        cls: type[_M],
        state: Mapping[str, torch.Tensor],
        prefix: str = "",
        *,
        device: DeviceLike = None,
        batch_invariant: bool = False,
    ) -> _M:
        """A copy of the module whose entries start with `prefix`. It is packed anew if `device` needs that."""
        module, place = cls._empty(device, batch_invariant), resolve(device)[1]
        record, saved, tensors = module._saved(state, prefix, place)
        with torch.inference_mode(False):
            tensors = [own.to(place, copy=True, memory_format=torch.contiguous_format) for own in tensors]
        module._settle(record, saved, tensors)
        return module

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        return self._weights()[0].device

    @classmethod
    def _empty(cls: type[_M], device: DeviceLike, batch_invariant: bool) -> _M:
        module = cls.__new__(cls)
        PackedModule.__init__(module, device, batch_invariant)
        return module

    @staticmethod
    def _describe(outline: Any) -> dict[str, object]:  # noqa: ANN401
        """The attributes of a module of these host weights."""
        raise NotImplementedError

    def _weights(self) -> list[torch.Tensor]:
        return [self._parameters[name] for name in self._arrays]  # type: ignore[misc]

    def _site(self) -> Site:
        if self.device.type == "meta":
            raise _native.Error("the layer is on the meta device, so it has no weights")
        return site(self._key, self.device)

    def _site_of(self, packing: str, place: torch.device) -> Site:
        return site(key_of(self._simulator, self._batch_invariant, packing), _CPU if place.type == "meta" else place)

    # Getting weights.

    def _pack(self, host: Host, name: str, place: torch.device, blank: bool = False, unfolded: bool = False) -> None:
        self._adopt(*self._packed(host, name, place, blank, unfolded))

    def _packed(
        self, host: Host, name: str, place: torch.device, blank: bool = False, unfolded: bool = False
    ) -> tuple[Record, list[torch.Tensor]]:
        def allocate(size: int) -> torch.Tensor:
            return torch.empty(size, dtype=torch.uint8, device=place)

        queue = current_queue(*resolve(self._simulator if place.type == "cpu" else place))
        with torch.inference_mode(False):
            packing, names, tensors = _native.pack(queue, host, self._batch_invariant, allocate, blank, unfolded)
        return Record(spelled(json.loads(packing)), name, names), tensors

    def _adopt(self, record: Record, tensors: Sequence[torch.Tensor]) -> None:
        shapes = self._site_of(record.packing, tensors[0].device).shapes
        vars(self).update(self._describe(_native.outline(record.packing)))
        for name in self._arrays:
            del self._parameters[name]
        with torch.inference_mode(False):
            for (name, shape), tensor in zip(shapes.items(), tensors, strict=True):
                self.register_parameter(name, torch.nn.Parameter(tensor.view(shape), requires_grad=False))
        self._record, self._arrays, self.name = record, tuple(shapes), record.name
        self._key = key_of(self._simulator, self._batch_invariant, record.packing)
        self._notice()

    def _notice(self) -> None:
        """Lets a capture that follows start its kernels early."""
        if self.device.type == "cuda":
            self._site().kernels.notice(self._site().queue(), self._weights())

    def _settle(self, record: Record, saved: Site, tensors: Sequence[torch.Tensor]) -> None:
        """Takes these tensors, or if their device cannot run them, the same weights packed for it."""
        if not saved.kernels.runs and not tensors[0].is_meta:
            host = saved.kernels.view(saved.queue(), tensors, record.names).read()
            repacked, tensors = self._packed(host, record.name, saved.place)
            record = repacked._replace(names=record.names) if len(repacked.names) == len(record.names) else repacked
        self._adopt(record, tensors)

    def _fit_simulator(self, packing: str, place: torch.device) -> None:
        """On the CPU, looks for a simulated GPU that takes the packing as it is."""
        for simulator in (self._simulator, *_SIMULATORS) if place.type == "cpu" else ():
            with contextlib.suppress(_native.Error):
                if site(key_of(simulator, self._batch_invariant, packing), place).kernels.runs:
                    self._simulator = simulator
                    return

    @classmethod
    def _from_sources(
        cls: type[_M],
        outline: Host,
        name: str,
        sources: Sequence[Source],
        homes: Sequence[tuple[CheckpointTensors, Sequence[str]]],
        device: DeviceLike,
        batch_invariant: bool,
    ) -> _M:
        """`homes` has the tensors whose storage it may take, each with the prefixes of the arrays that go there."""
        device = sources[0].tensors.codes.device if device is None else device
        module, place = cls._empty(device, batch_invariant), resolve(device)[1]
        module._pack(outline, name, place, blank=True)
        try:
            module._write(sources, module._weights())
        except _native.Error:
            # Only the repack shows whether the scales of each row lie close enough to be folded.
            if '"folded"' not in module._record.packing:
                raise
            module._pack(outline, name, place, blank=True, unfolded=True)
            module._write(sources, module._weights())
        arrays, taken = dict(zip(module._arrays, module._weights(), strict=True)), set[tuple[int, int]]()
        for tensors, prefixes in homes:
            for part in ("codes", "scales", "zeros", "offsets"):
                _move_into(getattr(tensors, part), arrays, [f"{PACKED}{own}{part}" for own in prefixes], taken)
        module._adopt(module._record, list(arrays.values()))
        return module

    # Replacing weights at their addresses.

    def _view(self, weights: Sequence[torch.Tensor] | None = None) -> _native.View:
        own = self._site()
        return own.kernels.view(own.queue(), weights or self._weights(), self._record.names)

    @contextlib.contextmanager
    def _changing(self, weights: Sequence[torch.Tensor] | None = None) -> Iterator[_native.View]:
        view = self._view(weights)
        yield view
        view.deliver()
        if weights is None:
            # So that autograd refuses a backward pass whose forward pass had other weights.
            torch.autograd.graph.increment_version(self._weights())
            self._notice()

    def _write(self, sources: Sequence[Source], weights: Sequence[torch.Tensor] | None = None) -> None:
        for source in sources:
            if source.tensors.parts is not None:
                _sources.expect_whole_blocks(source.tensors.parts, self.scheme)
        listed = [(tuple(source[1:]), _sources.arguments(source.tensors, self.device)) for source in sources]
        with self._changing(weights) as view:
            view.repack(self._site().queue(), listed)

    def _repack(self, sources: Sequence[Source]) -> None:
        if any(source.tensors.group_index is not None for source in sources):
            raise _native.Error("a repack leaves each column in its group; for a new `group_index`, build a new layer")
        own = {tensor.untyped_storage().data_ptr() for tensor in self._weights()}
        given = [tensor for tensor in vars(sources[0].tensors).values() if isinstance(tensor, torch.Tensor)]
        if len(sources) == 1 and not any(tensor.untyped_storage().data_ptr() in own for tensor in given):
            return self._write(sources)
        # Through a copy, so that a later matrix can still be refused, and no source is written while it is read.
        scratch = [tensor.clone() for tensor in self._weights()]
        self._write(sources, scratch)
        self._copy(scratch)

    def _copy(self, tensors: Sequence[torch.Tensor]) -> None:
        with torch.no_grad():
            for own, new in zip(self._weights(), tensors, strict=True):
                own.copy_(new)
        self._notice()

    # What torch asks of a module.

    def _saved(
        self, state: Mapping[str, torch.Tensor], prefix: str, place: torch.device
    ) -> tuple[Record, Site, list[torch.Tensor]]:
        record = Record.read(state, prefix)
        saved = self._site_of(record.packing, place)
        if self._KIND not in json.loads(record.packing)["outline"]:
            raise _native.Error(f"`{prefix}{RECORD}` is not that of a bittile.{type(self).__name__}")
        return record, saved, packed_tensors(state, prefix, saved.shapes)

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + RECORD] = self._record.to_tensor()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, torch.Tensor],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = {key: own for key, own in state_dict.items() if not key.startswith((prefix + PACKED, prefix + RECORD))}
        if len(rest) == len(state_dict):
            missing_keys.append(prefix + RECORD)
        else:
            try:
                self._load(state_dict, prefix, bool(local_metadata.get("assign_to_params_buffers")))
            except _native.Error as error:
                error_msgs.append(f"{prefix}{RECORD}: {error}")
            # torch then copies each onto itself.
            rest |= {prefix + name: own for name, own in zip(self._arrays, self._weights(), strict=True)}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load(self, state: Mapping[str, torch.Tensor], prefix: str, assign: bool) -> None:
        record, saved, tensors = self._saved(state, prefix, self.device)
        if assign:
            for name, value in self._describe(_native.outline(record.packing)).items():
                if name != "scheme" and value != getattr(self, name):
                    raise _native.Error(f"its {name} is {value}, but the module's is {getattr(self, name)}")
            place = tensors[0].device
            self._fit_simulator(record.packing, place)
            self._settle(record, self._site_of(record.packing, place), [own.contiguous() for own in tensors])
        elif tuple(saved.shapes) == self._arrays and _native.are_alike(record.packing, self._record.packing):
            self._copy(tensors)
        else:
            with self._changing() as view:
                here = [tensor.to(self.device).contiguous() for tensor in tensors]
                view.reload(saved.kernels.view(saved.queue(), here, record.names).read())

    def _apply(self: _M, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> _M:
        """Behind `to`, `half` and the like. A cast leaves the weights alone, and a move packs them anew if it must."""
        probe = fn(torch.empty(0, dtype=self._cast or self.dtype, device=self.device))
        place, packing = probe.device, self._record.packing
        if place != self.device and place.type != "meta":
            self._fit_simulator(packing, place)
            target = self._site_of(packing, place)
            if not target.kernels.runs:
                if self.device.type == "meta":
                    raise _native.Error(f"the layer is packed for another GPU than {place}; use `from_state_dict`")
                self._settle(self._record, target, [tensor.to(place) for tensor in self._weights()])
            self._key = key_of(self._simulator, self._batch_invariant, self._record.packing)
        # Unlike the other casts, `type` takes integers too.
        casts_bytes = fn(self._weights()[0].new_empty(0)).dtype != torch.uint8
        super()._apply((lambda tensor: tensor.to(place)) if casts_bytes else fn, recurse)  # type: ignore[no-untyped-call]
        self._cast = None if probe.dtype == self.dtype else probe.dtype
        self._notice()
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._fit_simulator(self._record.packing, self.device)
        target = self._site_of(self._record.packing, self.device)
        self._key = key_of(self._simulator, self._batch_invariant, self._record.packing)
        if not target.kernels.runs:
            self._settle(self._record, target, self._weights())

    # Calls.

    def _casts(self, x: torch.Tensor) -> bool:
        """Whether an input of another type is cast, and not refused."""
        return x.dtype == self._cast or _is_autocast(x)

    def _types(self, x: torch.Tensor) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        """What the kernels take and give for this input, and what the model expects."""
        if x.dtype == self.dtype or not self._casts(x):
            return x.dtype, self.out_dtype, self.out_dtype
        expected = torch.get_autocast_dtype(x.device.type) if _is_autocast(x) else x.dtype
        return self.dtype, self.out_dtype, expected if self.out_dtype == self.dtype else self.out_dtype

    def _taken(self, x: torch.Tensor) -> torch.Tensor:
        """The input in the layer's type, and outside autograd."""
        if x.dtype != self.dtype and self._casts(x):
            x = x.to(self.dtype)
        return x.detach() if x.requires_grad else x

    def _given(self, y: torch.Tensor, x: torch.Tensor, other: torch.Tensor | None = None) -> torch.Tensor:
        """The output for the input `x`, in the type that the model expects."""
        if x.dtype != self.dtype:
            y = y.to(self._types(x)[2])
        return _ops.refusing(y, x, other)

    def _prepare(self, max_rows: int, min_rows: int) -> None:
        self._site().kernels.prepare(min_rows, max_rows)
        self._notice()

    def _where(self) -> str:
        return self._simulator if self.device.type == "cpu" else str(self.device)


def _is_autocast(x: torch.Tensor) -> bool:
    return x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _move_into(
    home: torch.Tensor | None, arrays: dict[str, torch.Tensor], names: list[str], taken: set[tuple[int, int]]
) -> None:
    """Puts the arrays of these names into the memory of `home`, if they all fit and nothing else was put there."""
    if home is None or any(name not in arrays for name in names) or not home.is_contiguous():
        return
    start, end = home.data_ptr(), home.data_ptr() + home.nbytes
    is_free = all(end <= first or last <= start for first, last in taken)
    if not is_free or start % 16 or sum(arrays[name].nbytes for name in names) > home.nbytes:
        return
    taken.add((start, end))
    offset = int(home.storage_offset()) * home.element_size()
    with torch.inference_mode(False), torch.no_grad():
        for name in names:
            packed = arrays[name]
            there = packed.new_empty(0).set_(home.untyped_storage(), offset, packed.shape, packed.stride())
            arrays[name] = there.copy_(packed)
            offset += packed.nbytes
