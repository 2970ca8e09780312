"""Log-probabilities under the model's own distribution, before any processor or filter."""

import torch

from ktserve.scheduler.requests import Logprobs


def log_distribution(logits: torch.Tensor) -> torch.Tensor:
    # JSON has no infinity.
    return logits.log_softmax(dim=1).nan_to_num_(-9999.0, neginf=-9999.0)


def tabulate(values: torch.Tensor, tokens: torch.Tensor, top: int) -> torch.Tensor:
    """A row has its token's value, then the ids of the `top` likeliest, then their values."""
    chosen = values.gather(1, tokens.to(values.device).long().clamp(min=0)[:, None])
    best = values.topk(min(top, values.shape[1]), dim=1)
    return torch.cat([chosen, best.indices.float(), best.values], dim=1)


def from_row(row: list[float]) -> Logprobs:
    middle = 1 + len(row) // 2
    return Logprobs(row[0], list(zip(map(int, row[1:middle]), row[middle:], strict=True)))
