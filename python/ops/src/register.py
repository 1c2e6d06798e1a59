"""Registers a module's kernels as torch ops. Each module runs a copy of its own."""

import ctypes
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch

_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e8m0fnu: "e8m0",
}

_Packer = Callable[..., tuple[bytes, str]]
_packers: list[_Packer] = []
_simulator = "sim:a100"


class Op(Protocol):
    name: str
    parameters: list[tuple[str, str, bool, bool]]

    def launch(self, place: tuple[str, int], capturing: bool, passed: list[object]) -> None: ...


class Parameter(NamedTuple):
    name: str
    type: str
    is_written: bool
    holds_i64: bool


def simulate(gpu: str) -> None:
    """Chooses the simulated GPU that runs CPU tensors, such as `"sim:h100"`."""
    global _simulator
    if not gpu.startswith("sim:"):
        raise ValueError(f"a simulated GPU has a name such as sim:h100, not {gpu!r}")
    _simulator = gpu


def _type_of(what: str, dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise RuntimeError(f"{what} is {dtype}, which kernels do not take there")
    return _TYPES[dtype]


class Weights(torch.nn.Module):
    """What a kernel takes as `Weights`, packed for products in one type. It moves and is saved like any module."""

    data: torch.Tensor

    def __init__(self, data: bytes, packing: str) -> None:
        super().__init__()
        self.register_buffer("data", torch.frombuffer(bytearray(data), dtype=torch.uint8).clone())
        self.packing = packing

    @classmethod
    def quantize(cls, scheme: str, weight: torch.Tensor, dtype: torch.dtype) -> "Weights":
        """`[N, K]`, or `[experts, N, K]`, rounded to the nearest codes. The result is on the same device."""
        if weight.dim() not in (2, 3):
            raise ValueError(f"weights have two or three dimensions, not the shape {list(weight.shape)}")
        host = weight.detach().to("cpu", torch.float32).resolve_neg().contiguous()
        values = bytes((ctypes.c_char * host.nbytes).from_address(host.data_ptr())) if host.nbytes else b""
        return cls(*_packers[0](scheme, values, *host.shape[-2:], _type_of("`dtype`", dtype))).to(weight.device)

    @classmethod
    def from_checkpoint(cls, folder: str | os.PathLike[str], name: str, dtype: torch.dtype) -> "Weights":
        """The weights of a published layer, on the CPU. Its bias and its input's scales are not among them."""
        return cls(*_packers[1](folder, name, _type_of("`dtype`", dtype)))

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "data"] = self.data
        destination[prefix + "packing"] = torch.tensor(list(self.packing.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: dict[str, torch.Tensor], prefix: str, *rest: Any) -> None:  # noqa: ANN401
        saved = state.pop(prefix + "packing", None)
        if prefix + "data" in state and (saved is None or bytes(saved.tolist()) != self.packing.encode()):
            raise RuntimeError(f"`{prefix}data` is not packed as these weights are: {self.packing}")
        super()._load_from_state_dict(state, prefix, *rest)


def _matrix(own: Parameter, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As rows without gaps inside, and what that stands for. The two differ where a copy had to be made."""
    if own.holds_i64 and tensor.dtype != torch.int64:
        raise RuntimeError(f"`{own.name}` must be torch.int64, not {tensor.dtype}")
    has_rows = tensor.is_cuda and tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.size(1)
    plain = tensor if has_rows else tensor.contiguous()
    rows = plain.flatten(0, -2) if plain.dim() > 1 else plain.view(1, plain.numel())
    return rows.view(torch.int32) if own.holds_i64 else rows, plain


def _run(op: Op, parameters: list[Parameter], arguments: tuple[Any, ...]) -> None:
    given, passed, held, copies = iter(arguments), list[object](), list[torch.Tensor](), []
    for own in parameters:
        value, packing = next(given), next(given) if own.type.startswith("Weights") else None
        if isinstance(value, torch.Tensor):
            rows, plain = _matrix(own, value)
            held.append(rows)
            copies += [(value, plain)] if own.is_written and plain is not value else []
            if own.type.startswith("Weights"):
                value = plain.data_ptr(), plain.nbytes, packing or ""
            else:
                # torch leaves the stride of a single row arbitrary, and kernels are specialised on its alignment.
                stride = rows.stride(0) if rows.size(0) > 1 and rows.size(1) > 0 else rows.size(1)
                value = rows.data_ptr(), _type_of(f"`{own.name}`", rows.dtype), rows.shape, stride
        passed.append(value)
    device = _device_of(op, held)
    if device.type == "cpu":
        op.launch((_simulator, 0), False, passed)
    else:
        stream = torch.cuda.current_stream(device).cuda_stream
        op.launch((f"cuda:{device.index}", stream), torch.cuda.is_current_stream_capturing(), passed)
    for tensor, plain in copies:
        tensor.copy_(plain)


def _device_of(op: Op, arguments: Any) -> torch.device:  # noqa: ANN401
    devices = {own.device for own in arguments if isinstance(own, torch.Tensor)}
    if len(devices) != 1:
        raise RuntimeError(f"`{op.name}` needs its tensors on one device, not on {sorted(map(str, devices))}")
    return devices.pop()


def _schema(parameters: list[Parameter]) -> str:
    def declare(index: int, own: Parameter) -> str:
        if own.type.startswith("Weights"):
            return f"{own.type.replace('Weights', 'Tensor')} {own.name}, str? {own.name}_packing"
        written = f"Tensor(a{index}!)" if own.is_written else "Tensor"
        return f"{own.type.replace('Tensor', written).replace('int', 'SymInt')} {own.name}"

    return f"({', '.join(declare(*each) for each in enumerate(parameters))}) -> ()"


def _define(namespace: str, op: Op) -> Callable[..., None]:
    name, parameters = op.name, [Parameter(*own) for own in op.parameters]
    names, schema = [own.name for own in parameters], _schema(parameters)
    weights = [own.name for own in parameters if own.type.startswith("Weights")]

    def run(*arguments: object) -> None:
        _run(op, parameters, arguments)

    def check(*arguments: object) -> None:
        # One tensor on the meta device is enough to get here, and the outputs would pass for written.
        _device_of(op, arguments)

    written = [own.name for own in parameters if own.is_written]
    defined = torch.library.custom_op(
        f"{namespace}::{name}", run, mutates_args=written, device_types=("cpu", "cuda"), schema=schema
    )
    defined.register_fake(check)

    def call(*arguments: object, **named: object) -> None:
        given = dict(zip(names, arguments, strict=False), **named)
        if len(given) != len(arguments) + len(named) or sorted(given) != sorted(names):
            raise TypeError(f"`{name}` takes each of {names} once")
        flat: list[object] = []
        for own in names:
            value = given[own]
            if own in weights:
                if value is not None and not isinstance(value, Weights):
                    raise TypeError(f"`{own}` must be a {namespace}.Weights")
                flat += [None, None] if value is None else [value.data, value.packing]
            elif isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(f"`{name}` has no gradient for `{own}`; use torch.no_grad or an autograd.Function")
            else:
                flat.append(value)
        defined(*flat)

    call.__name__, call.__doc__ = name, f"Launches the kernel `{name}({', '.join(names)})` on torch's current stream."
    return call


def fill(module: ModuleType, namespace: str, ops: list[Op], packers: tuple[_Packer, _Packer]) -> None:
    _packers.extend(packers)
    # So that loading a pickle imports the module.
    Weights.__module__ = namespace
    public = {"Weights": Weights, "simulate": simulate} | {op.name: _define(namespace, op) for op in ops}
    vars(module).update(public, __all__=list(public))
