"""Turns a step's logits into its tokens and their log-probabilities."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ktserve.devices.interface import Device
from ktserve.kernels.sizes import HEAD_ROWS
from ktserve.runner.logits_processors import process_logits
from ktserve.runner.logprobs import from_row, log_distribution, tabulate
from ktserve.runner.sampler import sample
from ktserve.scheduler.sequence import Chunk, Sample, Step

# Waits for a step's samples. It may be called again.
Result = Callable[[], list[Sample]]


def score_prompt(
    head: Callable[[torch.Tensor], torch.Tensor], chunk: Chunk, hidden: torch.Tensor
) -> None:
    sequence = chunk.sequence
    top = sequence.request.sampling.prompt_logprobs or 0
    for rows in hidden.split(HEAD_ROWS):
        first = len(sequence.prompt_logprobs) + 1
        following = torch.tensor(sequence.tokens[first : first + len(rows)])
        table = tabulate(log_distribution(head(rows)), following, top)
        sequence.prompt_logprobs += map(from_row, table.tolist())


def draw_step(step: Step, logits: torch.Tensor, device: Device) -> tuple[torch.Tensor, Result]:
    """Waits for nothing. A draft's row is drawn from as if that draft had been drawn."""
    chunks = [chunk for chunk in step.chunks if chunk.samples]
    settings = [chunk.sequence.request.sampling for chunk in chunks]
    rows_by_top = defaultdict(list)
    for row, each in enumerate(settings):
        if each.logprobs is not None:
            rows_by_top[each.logprobs].append(row)
    # First, as processors change the logits in place.
    values = {top: log_distribution(_take(logits, rows)) for top, rows in rows_by_top.items()}
    if chunks:
        process_logits(logits, chunks)
        tokens = sample(logits, settings, [chunk.end for chunk in chunks])
    else:
        tokens = logits.new_empty(0, dtype=torch.int32)

    def read_later(x: torch.Tensor) -> Callable[[], list[Any]]:
        return device.read_later(x.to(device.device))

    tables = [
        (rows, read_later(tabulate(values[top], _take(tokens, rows), top)))
        for top, rows in rows_by_top.items()
    ]
    read_tokens = read_later(tokens)

    def read() -> list[Sample]:
        drawn = read_tokens()
        found = {n: from_row(row) for rows, t in tables for n, row in zip(rows, t(), strict=True)}
        return [Sample(token, found.get(n)) for n, token in enumerate(drawn)]

    return tokens, read


def _take(x: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Indexing by a list would wait for the device."""
    return x if len(rows) == len(x) else torch.stack([x[row] for row in rows])
