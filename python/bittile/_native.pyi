import os
from collections.abc import Callable, Sequence
from typing import final

import torch

__version__: str

_Expert = tuple[Layer | None, Layer, Layer]

class Error(RuntimeError):
    """A refusal or a failure that names its cause."""

@final
class Checkpoint:
    """A published checkpoint, read in place: its folder, a file in it, or a Hugging Face cache entry."""

    def __new__(cls, path: str | os.PathLike[str]) -> Checkpoint: ...
    @property
    def dtype(self) -> torch.dtype:
        """The model's type."""
    def layer_names(self) -> list[str]:
        """The quantized linear layers, each expert's too."""
    def layer(self, name: str) -> Layer: ...
    def moe_names(self) -> list[str]:
        """The blocks that have quantized experts."""
    def moe(self, name: str, *, shared: bool = True, description: dict[str, object] | None = None) -> MoeBlock:
        """One block. Without `shared`, its shared expert is left to the caller.

        A `description` says what it computes, for a model that bittile has no row for. docs/moe.md lists its keys.
        """
    def tensor_names(self) -> list[str]: ...
    def tensor(self, name: str) -> torch.Tensor:
        """A stored tensor as it is, such as an embedding."""
    def gguf_value(self, key: str) -> object:
        """A value from the header of a GGUF file, such as `general.architecture`, or `None` if there is none."""

@final
class Layer:
    """A quantized N x K weight on the host, with its bias and its arithmetic. Methods return a new one.

    A scheme is a preset such as `W4A16`, or is spelled out, as in `w=int3:g64:zp,a=bf16`. A preset takes float16 or
    bfloat16 from the weight or the scales that it is given.
    """

    @staticmethod
    def quantize(scheme: str, weight: torch.Tensor, *, bias: torch.Tensor | None = None, name: str = ...) -> Layer:
        """Rounds each value to the nearest that its group's scale allows. Nothing is calibrated."""
    @staticmethod
    def from_tensors(
        scheme: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        *,
        zeros: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        in_features: int | None = None,
        group_index: torch.Tensor | None = None,
        global_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        name: str = ...,
    ) -> Layer:
        """A weight that is already quantized.

        `codes` has N rows. It holds one code per element: unsigned in uint8, signed in int8, or in a float8 type. Or,
        with `in_features`, each row is a dense little-endian bit stream of unsigned codes, in int32 or uint8.
        `scales` and `zeros` (uint8 or int8, like codes) are `[N, groups]`, or one per block. `group_index` is the group
        of each column, for act-order. `global_scale` multiplies, and has 1 or N values. `offsets` are like `scales`.
        """
    @staticmethod
    def from_gguf(scheme: str, blocks: torch.Tensor, *, bias: torch.Tensor | None = None, name: str = ...) -> Layer:
        """A GGUF tensor: N rows of whole blocks, in uint8. `scheme` is its type, such as `Q4_K`, or `MXFP4A16`."""
    @staticmethod
    def unquantized(
        weight: torch.Tensor, *, dtype: torch.dtype | None = None, bias: torch.Tensor | None = None, name: str = ...
    ) -> Layer:
        """A projection of an `MoeBlock` that runs in the model's `dtype`, by default that of `weight`."""
    @staticmethod
    def fuse(layers: Sequence[Layer]) -> Layer:
        """Stacks layers that take the same input along N. Each keeps its own scales."""
    @property
    def name(self) -> str: ...
    @property
    def scheme(self) -> str: ...
    @property
    def in_features(self) -> int: ...
    @property
    def out_features(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype:
        """The type of the input."""
    @property
    def out_dtype(self) -> torch.dtype: ...
    @property
    def bias(self) -> torch.Tensor | None:
        """In float32."""
    @property
    def input_factors(self) -> torch.Tensor | None:
        """What multiplies each column of the input first."""
    @property
    def input_rotation(self) -> torch.Tensor | None:
        """R, by which each block of that many columns of the input is multiplied: `x @ R`."""
    @property
    def output_rotation(self) -> torch.Tensor | None: ...
    def with_types(self, dtype: torch.dtype | None = None, out_dtype: torch.dtype | None = None) -> Layer:
        """With a float16 or bfloat16 input, and an output of either type or float32. The weights keep their values."""
    def with_input(self, *, scale: float = 1.0, zero_point: int = 0, global_scale: float = 1.0) -> Layer:
        """With the stored scales of a statically quantized or NVFP4 input."""
    def shard(self, split: str, rank: int, world_size: int) -> Layer:
        """One rank's outputs (`"n"`) or inputs (`"k"`). Along K, only rank 0 keeps the bias."""
    def shard_range(self, split: str, rank: int, world_size: int) -> tuple[int, int]:
        """The start and the end of what `shard` gives that rank."""
    def slice(self, split: str, start: int, end: int) -> Layer:
        """As `shard`, for a range of your choice."""
    def dequantize(self) -> torch.Tensor:
        """The weight in float32, exactly. It warns if the layer also has factors or rotations."""

@final
class FusedLayer:
    """A dense layer with the steps around it, on the host."""

    def __new__(
        cls,
        layer: Layer,
        up: Layer | None = None,
        down: Layer | None = None,
        *,
        activation: str = "silu",
        limit: float | None = None,
        alpha: float | None = None,
        norm: torch.Tensor | None = None,
        epsilon: float = 1e-6,
        norm_name: str = "",
        residual: str | None = None,
    ) -> FusedLayer:
        """`layer(x)`; with `up`, `activation(layer(x), up(x))`; and with `down`, that layer of the result.

        `activation`, `limit` and `alpha` are as for `MoeBlock`. `norm` is the weight of an RMSNorm that comes first,
        and `norm_name` its module's name for the checker. `residual` is `before` (the input is added to it in place,
        and the norm reads the sum), `after` (it is added to the output) or `around` (both).
        """
    @property
    def layers(self) -> list[Layer]:
        """The projections, in the order of the arguments."""
    @property
    def residual(self) -> str | None: ...
    def shard(self, split: str, rank: int, world_size: int) -> FusedLayer:
        """As `Layer.shard`, of the last projection. Along K, only rank 0 adds the residual to its output."""

@final
class MoeBlock:
    """A router and its experts on the host. Methods return a new one."""

    def __new__(
        cls,
        experts: Sequence[_Expert],
        top_k: int,
        *,
        router: torch.Tensor | None = None,
        rule: str = "softmax_topk",
        renormalize: bool = True,
        router_bias: torch.Tensor | None = None,
        choice_bias: torch.Tensor | None = None,
        groups: int = 1,
        kept_groups: int = 1,
        routing_scale: float = 1.0,
        activation: str = "silu",
        limit: float | None = None,
        alpha: float | None = None,
        shared: _Expert | None = None,
        expert_map: Sequence[int] | None = None,
        name: str = ...,
        group_top: int = 2,
        jitter: float = 0.01,
        logit_scale: float = 1.0,
        expert_scales: torch.Tensor | None = None,
        router_norm: torch.Tensor | None = None,
        input_norm: torch.Tensor | None = None,
        epsilon: float = 1e-6,
        shared_gate: torch.Tensor | None = None,
        weights_input: bool = False,
        latent: tuple[Layer, Layer] | None = None,
    ) -> MoeBlock:
        """Each expert is its gate, up and down projection. An ungated one has `None` as its gate.

        `router` is `[experts, hidden]`; without one, every call brings its own routing. `rule` is `softmax_topk`
        (Qwen3, Mixtral), `topk_softmax` (gpt-oss), `sigmoid` (DeepSeek), `sqrt_softplus` or `sparse_mixer` (Phi).
        `activation` is `silu`, `gelu`, `gelu_tanh`, `relu2`, `clamped_silu` (with a `limit`, by default 10) or
        `clamped_swiglu` (with `limit` and `alpha`, by default 7 and 1.702, as in gpt-oss). The other options are the
        keys of a description in docs/moe.md, with tensors and layers in place of their names.
        `expert_map` gives each of the router's experts its index in `experts`, or -1 if another rank holds it.
        """
    @property
    def name(self) -> str: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def num_experts(self) -> int:
        """How many the router chooses among, on all ranks."""
    @property
    def top_k(self) -> int: ...
    @property
    def expert_map(self) -> list[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def out_dtype(self) -> torch.dtype: ...
    def with_types(self, dtype: torch.dtype | None = None, out_dtype: torch.dtype | None = None) -> MoeBlock: ...
    def shard(self, split: str, rank: int, world_size: int) -> MoeBlock:
        """One rank's experts (`"expert"`), or its part of each (`"inner"`). The ranks' outputs sum to the block's."""

@final
class Snapshot:
    """The weight checker's entries, held on the host."""

    def __new__(cls, source: _Source) -> Snapshot: ...

# What follows is private to the package.

@final
class Device:
    def __new__(cls, name: str) -> Device: ...
    @property
    def name(self) -> str: ...
    @property
    def is_simulated(self) -> bool: ...
    def queue(self, handle: int, capturing: bool) -> Queue: ...

@final
class Queue: ...

_Host = Layer | FusedLayer | MoeBlock | list[Layer]
_Tensors = Sequence[torch.Tensor]

@final
class Kernels:
    def __new__(cls, device: Device, ordinal: int, packing: str, batch_invariant: bool) -> Kernels: ...
    @property
    def runs(self) -> bool: ...
    @property
    def arrays(self) -> list[tuple[str, int, int]]: ...
    def prepare(self, first: int, last: int) -> None: ...
    def notice(self, queue: Queue, weights: _Tensors) -> None: ...
    def workspace_bytes(self, rows: int) -> int: ...
    def view(self, queue: Queue, weights: _Tensors, names: Sequence[str]) -> View: ...
    def linear(self, queue: Queue, weights: _Tensors, x: torch.Tensor, out: torch.Tensor) -> None: ...
    def linear_of(
        self, queue: Queue, weights: _Tensors, x: torch.Tensor, n: int, out_dtype: torch.dtype
    ) -> torch.Tensor | None: ...
    def linear_backward(self, queue: Queue, weights: _Tensors, dy: torch.Tensor, dx: torch.Tensor) -> None: ...
    def fused(
        self,
        queue: Queue,
        weights: _Tensors,
        x: torch.Tensor,
        residual: torch.Tensor | None,
        changes_residual: bool,
        out: torch.Tensor,
    ) -> None: ...
    def moe(
        self,
        queue: Queue,
        weights: _Tensors,
        x: torch.Tensor,
        routing: _Tensors | None,
        out: torch.Tensor,
        workspace: torch.Tensor | None,
    ) -> None: ...
    def route(
        self, queue: Queue, weights: _Tensors, x: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor
    ) -> None: ...
    def grouped(
        self,
        queue: Queue,
        weights: _Tensors,
        x: tuple[torch.Tensor, torch.Tensor | None],
        groups: tuple[str, torch.Tensor, torch.Tensor | None, int],
        out: torch.Tensor,
        workspace: torch.Tensor | None,
    ) -> None: ...

@final
class View:
    def deliver(self) -> None: ...
    def reload(self, weights: _Host) -> None: ...
    def reload_expert(self, id: int | None, layers: _Expert) -> None: ...
    def repack(self, queue: Queue, sources: Sequence[tuple[tuple[object, ...], dict[str, object]]]) -> None: ...
    def write_map(self, map: Sequence[int]) -> None: ...
    def read(self) -> _Host: ...
    def read_expert(self, id: int | None) -> _Expert: ...

@final
class Model:
    def __new__(cls, parts: Sequence[tuple[str, View]], tensors: Sequence[tuple[str, torch.Tensor]]) -> Model: ...
    def scramble(self, skip: Sequence[str], seed: int) -> tuple[list[torch.Tensor], list[str]]: ...

_Source = Model | Checkpoint | Snapshot

def pack(
    queue: Queue,
    weights: _Host,
    batch_invariant: bool,
    allocate: Callable[[int], torch.Tensor],
    blank: bool,
    unfolded: bool,
) -> tuple[str, list[str], list[torch.Tensor]]: ...
def graphs_take_turns() -> None: ...
def plain_tensor_names(checkpoint: Checkpoint) -> list[str]: ...
def rotated_plain_names(checkpoint: Checkpoint) -> list[str]: ...
def routed_experts(checkpoint: Checkpoint, name: str, description: str) -> MoeBlock: ...
def are_alike(first: str, second: str) -> bool: ...
def outline(packing: str) -> _Host: ...
def projection(packing: str, name: str) -> str: ...
def placeholder(
    scheme: str, sample: dict[str, object], in_features: int | None, dtype: torch.dtype | None
) -> Layer: ...
def with_transforms_of(layer: Layer, whole: Layer, first: int) -> Layer: ...
def transform_alike(first: Layer, second: Layer) -> bool: ...
def transforms_of(layer: Layer) -> tuple[int | None, int | None, bool]: ...
def scheme_from_config(config: str, name: str, dtype: torch.dtype | None) -> tuple[str, str] | None: ...
def why_unsupported(
    device: Device, scheme: str, shape: tuple[int, int], dtype: torch.dtype | None, batch_invariant: bool
) -> str | None: ...
def compare(first: _Source, second: _Source, skip: Sequence[str], allow_quant_error: bool) -> tuple[str, str]: ...
def checksum(source: _Source, skip: Sequence[str], rank: int, world_size: int) -> str: ...
def runnable_blocks(checkpoint: Checkpoint) -> tuple[list[MoeBlock], list[str]]: ...
def tune(
    device: Device,
    weights: Sequence[Layer | FusedLayer | MoeBlock],
    m: Sequence[int] | None,
    batch_invariant: bool,
    budget: float | None,
    candidates: int | None,
) -> tuple[str, str]: ...
def main(args: Sequence[str]) -> int: ...
