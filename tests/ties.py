"""Rounding may swap two experts, or two attended tokens, that score almost alike.

That changes a token's logits far more than the rounding does. Such a token is not excused: the
reference has to come within the tolerance of it by taking the other side of near ties alone.
"""

import contextlib
import itertools
from unittest import mock

import torch

# As a share of the range of a token's scores. Keys are halves, and tensor cores keep 10 bits.
NEAR_TIE, NEAR_TIE_ON_A_GPU = 1e-3, 5e-3
# As a share of the deviation of a router's logits, when its inputs are rounded to bytes.
_NUDGE, _MOST_NUDGES = 0.03, 40


@contextlib.contextmanager
def _swapping(swapped, near):
    """Meanwhile `topk` takes the runner-up in place of its last choice at each (call, row) given.

    Yields the margin of every near tie. Exact ones go to the earliest, as in ktserve.
    """
    ties, calls = {}, itertools.count()

    def topk(scores, k, dim=-1, largest=True, sorted=True):
        ranked, order = scores.movedim(dim, -1).sort(dim=-1, descending=largest, stable=True)
        call, shape = next(calls), order.shape
        ranked, order = ranked.reshape(-1, shape[-1]), order.reshape(-1, shape[-1])
        if 0 < k < shape[-1]:
            unmasked = ranked.where(ranked.abs() < 1e30, torch.nan)
            ranges = (unmasked - unmasked[:, k, None]).nan_to_num().aminmax(dim=1)
            margins = (unmasked[:, k - 1] - unmasked[:, k]).abs() / (ranges.max - ranges.min)
            for row in (margins < near).nonzero().flatten().tolist():
                ties[call, row] = float(margins[row])
                order[row, k - 1] = order[row, k if (call, row) in swapped else k - 1]
        chosen = order.view(shape)[..., :k].movedim(-1, dim).contiguous()
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        yield ties


def errors_at_best_ties(find_errors, tolerance, near):
    """`find_errors()` runs transformers, and gives each token's error. Nearest ties go first."""

    def attempt(swapped):
        with _swapping(swapped, near) as ties:
            return torch.as_tensor(find_errors()), ties

    kept, tried = set(), set()
    errors, ties = attempt(kept)
    while errors.max() >= tolerance and (untried := ties.keys() - tried):
        tried.add(tie := min(untried, key=ties.get))
        if (other := attempt(kept ^ {tie}))[0].square().sum() < errors.square().sum():
            # That may have tipped a nearer tie, so all are tried again.
            (errors, ties), kept, tried = other, kept ^ {tie}, {tie}
    return errors


def error_at_best_routing(engine, find_error, tolerance):
    """`find_error()` runs `engine` on the CPU, and gives the error of its prompt's last token."""
    cpu, rng = engine.llm._engine.model.runtime.cpu, torch.Generator().manual_seed(0)
    route, errors = cpu.route, [find_error()]

    def nudged(logits, *arguments):
        logits = logits.clone()
        logits[-1] += _NUDGE * logits[-1].std() * torch.randn(logits.shape[1], generator=rng)
        return route(logits, *arguments)

    with mock.patch.object(cpu, "route", nudged):
        while errors[-1] >= tolerance and len(errors) <= _MOST_NUDGES:
            errors.append(find_error())
    return min(errors)
