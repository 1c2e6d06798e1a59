"""Seeded weights and inputs, the same for every contender, and the answers, computed by torch in float32."""

from dataclasses import dataclass

import torch
from cases import Case, Scheme
from torch import Tensor

_E2M1 = [sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@dataclass(frozen=True)
class Weights:
    """An N x K matrix, or a stack of them."""

    scheme: Scheme
    # One per weight: unsigned in uint8, or float8.
    codes: Tensor
    # [N, groups], or one for each block of 128 x 128.
    scales: Tensor

    @staticmethod
    def random(scheme: Scheme, shape: tuple[int, ...], generator: torch.Generator) -> "Weights":
        """Every 4-bit code is as likely as any other. The scales keep outputs about as large as inputs."""
        (*stack, n, k), device = shape, generator.device

        def scales(rows: int, group: int, code_size: float) -> Tensor:
            spread = 0.5 + torch.rand((*stack, rows, k // group), generator=generator, device=device)
            return torch.div(spread, code_size * k**0.5)

        if scheme.weights == "e4m3":
            values = 64 * torch.randn(shape, generator=generator, device=device)
            return Weights(scheme, values.clamp(-448, 448).to(torch.float8_e4m3fn), scales(n // 128, 128, 64))
        codes = torch.randint(16, shape, generator=generator, device=device, dtype=torch.uint8)
        if scheme.weights == "int4":
            return Weights(scheme, codes, scales(n, 128, 4.6).to(scheme.dtype))
        exponents = scales(n, 32, 2.9).log2().round() + 127
        return Weights(scheme, codes, exponents.to(torch.uint8).view(torch.float8_e8m0fnu))

    def __getitem__(self, index: int | slice) -> "Weights":
        return Weights(self.scheme, self.codes[index], self.scales[index])

    def dequantize(self) -> Tensor:
        if self.scheme.weights == "e4m3":
            values, scales = self.codes.float(), self.scales.repeat_interleave(128, -2)
        elif self.scheme.weights == "int4":
            values, scales = self.codes.float().sub_(8), self.scales.float()
        else:
            values = torch.tensor(_E2M1, device=self.codes.device)[self.codes.int()]
            scales = torch.exp2(self.scales.view(torch.uint8).float() - 127)
        return values.view(*scales.shape, -1).mul_(scales.unsqueeze(-1)).flatten(-2)


class Dense:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.weights = Weights.random(case.scheme, (case.n, case.k), torch.Generator(device).manual_seed(0))

    def input(self, m: int) -> Tensor:
        return _tokens(self.case, m, self.device)

    def expected(self, x: Tensor) -> Tensor:
        return x.float() @ self.weights.dequantize().T


class Block:
    """An MoE block with SiLU, whose router takes the softmax of the top k logits."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        generator = torch.Generator(device).manual_seed(0)
        # An expert's first N rows are its gate.
        self.gate_up = Weights.random(case.scheme, (case.experts, 2 * case.n, case.k), generator)
        self.down = Weights.random(case.scheme, (case.experts, case.k, case.n), generator)
        router = torch.randn((case.experts, case.k), generator=generator, device=device) / case.k**0.5
        self.router: Tensor = router.to(case.scheme.dtype)

    def input(self, m: int) -> Tensor:
        """Tokens whose last chosen expert is well ahead of the next, so that rounding cannot change the choice."""
        x = _tokens(self.case, 3 * m + 16, self.device)
        best = self._logits(x).topk(self.case.top_k + 1).values
        return x[(best[:, -2] - best[:, -1]).topk(m).indices]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts of each token, and their weights."""
        logits, ids = self._logits(x).topk(self.case.top_k)
        return ids, logits.softmax(-1)

    def expected(self, x: Tensor) -> Tensor:
        (ids, weights), y = self.route(x), torch.zeros(x.shape, device=self.device)
        for expert in sorted(set(ids.flatten().tolist())):
            tokens, slots = torch.where(ids == expert)
            gate, up = (x[tokens].float() @ self.gate_up[expert].dequantize().T).chunk(2, -1)
            out = (torch.nn.functional.silu(gate) * up) @ self.down[expert].dequantize().T
            y.index_add_(0, tokens, weights[tokens, slots, None] * out)
        return y

    def _logits(self, x: Tensor) -> Tensor:
        return x.float() @ self.router.float().T


def _tokens(case: Case, m: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(m)
    return torch.randn((m, case.k), generator=generator, device=device).to(case.scheme.dtype)


def to_fp8_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of `x`, and a scale for each 128 columns of a row."""
    groups = x.float().view(len(x), -1, 128)
    scales = groups.abs().amax(-1).clamp(min=1e-6) / 448
    return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of any row. NaN if a value is."""
    if actual.shape != expected.shape:
        raise ValueError(f"the output's shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    return float(((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
