"""A tensor-parallel MLP and an expert-parallel MoE block, each checked against one rank that holds all of it.

    torchrun --standalone --nproc-per-node 2 parallel.py

With a GPU for each rank it uses NCCL. Otherwise it uses gloo, and the kernels run on the simulator.
"""

import os
import sys

import torch
import torch.distributed as dist

import bittile
from bittile import Layer, MoeBlock

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 256, 384, 8, 2, 5
# Only the order of float32 sums differs between the two results, which moves a few values by one rounding.
TOLERANCE = 1e-3

Mlp = tuple[Layer, Layer, Layer]


class TensorParallelMlp(torch.nn.Module):
    """Each rank holds a part of the inner width. On two ranks, the cut falls inside a scale group."""

    def __init__(self, mlp: Mlp, rank: int, ranks: int, device: torch.device) -> None:
        super().__init__()
        gate, up, down = mlp
        start, end = down.shard_range("k", rank, ranks)
        gate_up = Layer.fuse([gate.slice("n", start, end), up.slice("n", start, end)])
        self.gate_up = bittile.Linear(gate_up, device=device)
        self.down = bittile.Linear(down.shard("k", rank, ranks).with_types(out_dtype=torch.float32), device=device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's part of the sum."""
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        part: torch.Tensor = self.down(torch.nn.functional.silu(gate) * up)
        return part


def expert_parallel(block: MoeBlock, rank: int, ranks: int, device: torch.device) -> bittile.Moe:
    """Every rank routes every token, and adds up the experts that it holds."""
    return bittile.Moe(block.shard("expert", rank, ranks).with_types(out_dtype=torch.float32), device=device)


def random_mlp(inner: int) -> Mlp:
    """A real program takes these from `bittile.Checkpoint`, which reads only the shard's bytes."""
    gate, up, down = (torch.randn(n, k) / k**0.5 for n, k in [(inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)])
    return Layer.quantize("W4A16", gate), Layer.quantize("W4A16", up), Layer.quantize("W4A16", down)


def main() -> int:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    x = torch.randn(TOKENS, HIDDEN).to(device, torch.float16)
    mlp = random_mlp(INNER)
    block = MoeBlock([random_mlp(128) for _ in range(EXPERTS)], TOP_K, router=torch.randn(EXPERTS, HIDDEN) / 16)
    models = {
        "tensor-parallel MLP": (TensorParallelMlp(mlp, rank, ranks, device), TensorParallelMlp(mlp, 0, 1, device)),
        "expert-parallel MoE": (expert_parallel(block, rank, ranks, device), expert_parallel(block, 0, 1, device)),
    }

    passed = True
    for name, (shard, whole) in models.items():
        y, expected = shard(x), whole(x)
        dist.all_reduce(y)
        error = float((y - expected).norm() / expected.norm())
        passed &= error <= TOLERANCE
        if rank == 0:
            print(f"{name} on {ranks} ranks ({dist.get_backend()}): relative error {error:.1e} against one rank")
    dist.destroy_process_group()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
