"""Plain formulas on weights that the gguf package dequantised. Tests use them too."""

from collections.abc import Callable, Sequence

import torch


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error of any row, as a share of its length, or of a typical row's if longer."""
    got, expected = got.cpu().double(), expected.cpu().double()
    assert got.shape == expected.shape
    errors = (got - expected).norm(dim=-1).nan_to_num(float("inf"))
    lengths = expected.norm(dim=-1)
    return float((errors / lengths.clamp(min=float(lengths.square().mean().sqrt()))).max())


def routed_experts(
    matrices_of: Callable[[int], Sequence[torch.Tensor]],
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`matrices_of` gives an expert's gate, up and down."""
    x, ids, weights = x.cpu(), ids.cpu(), weights.cpu()
    out = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique().tolist():
        gate, up, down = matrices_of(expert)
        share = (weights * (ids == expert)).sum(dim=1, keepdim=True)
        out += share * ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    return out
