"""Draws tokens from logits, on the device that holds them.

A draw depends only on the logits, the seed and the position, never on what else is in the batch.
"""

import hashlib
import math
from collections.abc import Sequence

import torch

from ktserve.kernels.cpu.sampling import draw_tokens
from ktserve.scheduler.requests import Sampling

# No two tokens can both have this share.
_NO_XTC = 1.0


def sample(
    logits: torch.Tensor, settings: Sequence[Sampling], positions: Sequence[int]
) -> torch.Tensor:
    """One int32 token for each row, or -1 where the logits are not finite."""
    table = list(map(_parameters, settings, positions))
    if not logits.is_cpu:
        if any(row[-1] < _NO_XTC for row in table):
            return sample_together(logits, settings, positions)
        with torch.cuda.device(logits.device):
            return _draw_on_gpu(logits, table)
    tokens = draw_tokens(logits, [row[:-1] for row in table])
    for row, parameters in enumerate(table):
        if parameters[-1] < _NO_XTC and tokens[row] >= 0:
            tokens[row] = _draw_from_likeliest(logits[row], parameters)
    return tokens


def _draw_on_gpu(logits: torch.Tensor, table: list[list[float]]) -> torch.Tensor:
    from ktserve.kernels.gpu import sampling  # Triton is not needed without a GPU.

    rows = [row[:-1] for row in table]
    pinned = torch.tensor(rows, dtype=torch.float32, pin_memory=logits.is_cuda)
    parameters = pinned.to(logits.device, non_blocking=True)
    return sampling.draw_tokens(logits.float().contiguous(), parameters)


def sample_together(
    logits: torch.Tensor, settings: Sequence[Sampling], positions: Sequence[int]
) -> torch.Tensor:
    """The same by sorting whole rows, which XTC needs on a GPU. It does not wait for the device."""
    peaks, tokens = logits.max(dim=1)
    if any(each.temperature for each in settings):
        table = [_parameters(*row) for row in zip(settings, positions, strict=True)]
        parameters = torch.tensor(table).to(logits.device, non_blocking=True)
        weights = ((logits - peaks[:, None]) / parameters[:, :1]).exp_()
        uses_xtc = any(row[-1] < _NO_XTC for row in table)
        tokens = _draw(weights, weights.sum(dim=1, keepdim=True), parameters, uses_xtc)
    return torch.where(peaks.isfinite(), tokens, -1).int()


def draw_parameters(settings: Sampling, position: int) -> list[float]:
    """A row for the GPU's kernels, which leave XTC out."""
    return _parameters(settings, position)[:-1]


def _uniform(name: str) -> float:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=3).digest()) / 2**24


def _parameters(settings: Sampling, position: int) -> list[float]:
    """Temperature, top_k, top_p, min_p, a uniform number, and XTC's threshold for this draw."""
    draw, xtc = f"{settings.seed} {position}", settings.xtc_probability
    top_k = (settings.top_k or math.inf) if settings.temperature else 1
    threshold = settings.xtc_threshold if xtc and _uniform(f"{draw} xtc") < xtc else _NO_XTC
    filters = [top_k, settings.top_p, settings.min_p]
    return [max(settings.temperature, 1e-6), *filters, _uniform(draw), threshold]


def _draw_from_likeliest(logits: torch.Tensor, parameters: list[float]) -> torch.Tensor:
    """One row with XTC, sorting only the tokens that its filters may keep."""
    temperature, top_k, top_p, min_p, *_ = parameters
    weights = ((logits - logits.max()) / temperature).exp_()
    total = weights.sum()
    if top_k < len(weights):
        floor = float(weights.topk(int(top_k)).values[-1])
    else:
        # The tokens under the first of these have, together, less than what top_p leaves out.
        floor = min(1.0, max((1 - top_p) * float(total) / len(weights), min_p))
    [ids] = (weights >= floor).nonzero(as_tuple=True)
    return ids[_draw(weights[ids][None], total.view(1, 1), torch.tensor([parameters]), True)[0]]


def _draw(
    weights: torch.Tensor, total: torch.Tensor, parameters: torch.Tensor, uses_xtc: bool
) -> torch.Tensor:
    """Applies top_k, top_p to what remains, min_p and XTC. The largest weight of a row is 1."""
    temperature, top_k, top_p, min_p, uniform, threshold = parameters.split(1, dim=1)
    ordered, order = weights.sort(dim=1, descending=True, stable=True)
    sums = ordered.cumsum(dim=1)
    most = top_k.clamp(max=weights.shape[1]).long()
    mass = torch.where(top_k <= weights.shape[1], sums.gather(1, most - 1), total)
    kept = torch.minimum(most, torch.searchsorted(sums, top_p * mass) + 1)
    kept = torch.minimum(kept, (ordered >= min_p).sum(dim=1, keepdim=True)).clamp_(min=1)
    first = torch.zeros_like(kept)
    if uses_xtc:
        # Of the kept tokens whose share, before temperature, reaches the threshold, the last stays.
        ranks = torch.arange(weights.shape[1], device=weights.device)
        plain = ordered.pow(temperature) * (ranks < kept)
        likely = (plain >= threshold * plain.sum(dim=1, keepdim=True)) & (plain > 0)
        first = (likely.sum(dim=1, keepdim=True) - 1).clamp_(min=0)
        sums = (ordered * (ranks >= first)).cumsum(dim=1)
    place = torch.searchsorted(sums, uniform * sums.gather(1, kept - 1))
    return order.gather(1, place.clamp(first, kept - 1))[:, 0]
