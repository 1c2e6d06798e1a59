"""Follows SGLang's loads into one layer. An update may leave a layer alone, but may not bring only a part of it."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from sglang.srt.runtime_context import get_model

from bittile import Error
from bittile._engines.loaders import Loader
from bittile._engines.weights import ExpertWeights, LinearWeights


class Updates:
    def __init__(self, weights: LinearWeights | ExpertWeights, is_padded: bool = False) -> None:
        self._weights, self._is_padded, self._is_open = weights, is_padded, False
        # For each source, the shards and experts that this update has brought. Some models load from several threads.
        self._brought: dict[int, set[Hashable]] = {}
        self._lock = threading.Lock()

    def watching(self, layer: torch.nn.Module, loader: Loader) -> Loader:
        signature = inspect.signature(loader)

        @functools.wraps(loader)
        def load(*args: object, **kwargs: object) -> object:
            if self._weights.is_packed:
                given = signature.bind(*args, **kwargs).arguments
                self._note(layer, given["param"], tuple(own for name, own in given.items() if name.endswith("_id")))
            return loader(*args, **kwargs)

        return load

    def begin(self, layer: torch.nn.Module) -> None:
        self._is_open = True
        # What a failed update has left counts for nothing.
        if self._brought:
            self._unpack(layer)

    def end(self, layer: torch.nn.Module) -> None:
        """Also ends the first load."""
        weights, self._is_open = self._weights, False
        sources = {name: layer.get_parameter(name) for name in weights.sources}
        if not weights.is_packed and get_model().load_format == "dummy":
            for name, stored in weights.sources.items():
                if stored.dummy_value is not None:
                    sources[name].data.fill_(stored.dummy_value)
                elif stored.field == "group_index":
                    sources[name].data.copy_(torch.arange(stored.shape[-1]) // (weights.format.group or 1))
        # The scales show whether they are whole, so it is enough that the other tensors have the same parts.
        parts = {name: self._brought.get(id(own), set()) for name, own in sources.items()}
        lacking = [
            name
            for name in parts
            if any(parts[other] - parts[name] for other in parts if other.startswith("w2_") == name.startswith("w2_"))
        ]
        if lacking:
            raise Error(f"{weights.name}: the update lacks all or some of {', '.join(lacking)}; send the whole layer")
        weights.pack(layer, keep_storage=True)
        self._brought = {}
        # They are empty. SGLang's checker sees the packed tensors, which are what the kernels read.
        for source in sources.values():
            vars(source)["_skip_weight_check"] = True

    def _note(self, layer: torch.nn.Module, source: torch.Tensor, part: Hashable) -> None:
        if not self._is_open:
            raise Error(f"{self._weights.name} is packed, and takes weights only after `begin_weight_update`")
        with self._lock:
            if not self._brought:
                self._unpack(layer)
            self._brought[id(source)].add(part)

    def _unpack(self, layer: torch.nn.Module) -> None:
        """Gives the sources their shapes again, over the packed bytes. A scale that no load replaces is refused."""
        for name, stored in self._weights.sources.items():
            source = layer.get_parameter(name)
            source.data = source.data.as_strided(stored.shape, torch.empty(stored.shape, device="meta").stride())
            # No load replaces padding. Such experts come as whole stacks, so none can be left out.
            if self._is_padded or stored.field == "group_index":
                source.data.fill_(stored.blank_value)
            elif stored.field == "scales":
                source.data.fill_(255 if stored.dtype == torch.uint8 else torch.nan)
            self._brought[id(source)] = set()


def through_ipc(own: Callable[..., tuple[bool, str]], updater: Any, request: object) -> tuple[bool, str]:  # noqa: ANN401
    """SGLang opens no update for the checkpoint engine, and only logs an error from its end."""
    methods = ((layer, getattr(layer, "quant_method", None)) for layer in updater.get_model().modules())
    layers = [(layer, one) for layer, method in methods if isinstance(one := getattr(method, "updates", None), Updates)]
    for layer, updates in layers:
        updates.begin(layer)
    outcome = own(updater, request)
    for layer, updates in layers:
        try:
            updates.end(layer)
        except Error as error:
            outcome = False, str(error)
    return outcome
