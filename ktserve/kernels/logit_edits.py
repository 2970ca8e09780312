"""What penalties, biases and grammars do to a row of logits."""

from typing import NamedTuple

import numpy as np
import torch


class RowEdits(NamedTuple):
    """A changed logit x becomes (x / factor if x > 0 else x * factor) - cost."""

    row: int
    changes: np.ndarray  # float32 [n, 3]: a token, its factor and its cost. No token comes twice.
    mask: bytes | None  # int32 words with a bit for each token. Those without theirs become -inf.


def edit_on_cpu(logits: torch.Tensor, edits: list[RowEdits]) -> None:
    for row, changes, mask in edits:
        own, (tokens, factors, costs) = logits.numpy()[row], changes.T
        values = own[ids := tokens.astype(np.int64)]
        own[ids] = np.where(values > 0, values / factors, values * factors) - costs
        if mask is not None:
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(own), bitorder="little")
            own[bits == 0] = -np.inf


def pack_edits(edits: list[RowEdits], pinned: bool) -> torch.Tensor:
    """Four words for each: its row, its changes' start and count, and its mask's start or -1."""
    headers: list[int] = []
    parts, end = [], 4 * len(edits)
    for row, changes, mask in edits:
        headers += [row, end, len(changes), -1 if mask is None else end + changes.size]
        parts += [changes.view(np.int32).ravel(), np.frombuffer(mask or b"", np.int32)]
        end += changes.size + len(parts[-1])
    packed = torch.empty(end, dtype=torch.int32, pin_memory=pinned)
    np.concatenate([np.array(headers, np.int32), *parts], out=packed.numpy())
    return packed
