"""Runs this crate's kernels under torch.compile: in a CUDA graph on a GPU, and else on the simulator."""

import torch
import torch_ops


class Model(torch.nn.Module):
    def __init__(self, table: torch.Tensor, weight: torch.Tensor) -> None:
        super().__init__()
        self.table, self.width = torch.nn.Buffer(table), weight.size(0)
        self.weights = torch_ops.Weights.quantize("w=int4:g128:zp,a=f16", weight, table.dtype)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.table.new_empty(*tokens.shape, self.table.size(1))
        torch_ops.embed(tokens, self.table, hidden, normalise=True, eps=1e-6)
        out = hidden.new_empty(*tokens.shape, self.width)
        torch_ops.relu_gemm(hidden, self.weights, None, out)
        return out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Each group of weights has all of 16 levels, so that quantizing loses nothing.
    table, weight = torch.randn(100, 256).half(), (torch.rand(64, 2, 128).argsort().view(64, 256) % 16 - 8) / 64
    model = torch.compile(Model(table, weight).to(device), fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        tokens = torch.randint(100, (2, 5))
        expected = (torch.rms_norm(table[tokens].float(), [256], eps=1e-6) @ weight.T).relu()
        error = (model(tokens.to(device)).cpu() - expected).norm() / expected.norm()
        print(f"on {device}: relative error {error:.1e}")
        assert error < 2e-3


if __name__ == "__main__":
    main()
