"""Gives n-gram layers the tokens of a step, which the host therefore has to know beforehand."""

from collections.abc import Sequence

import numpy as np

from ktserve.operators import NgramMixer
from ktserve.scheduler.sequence import Chunk


def fetch_ngrams(layer: NgramMixer, chunks: Sequence[Chunk], padding: int = 0) -> None:
    """The text is read again for each step, so prefix hits and preemption need no care."""
    length, boundary = len(layer.hash.multipliers), layer.hash.boundary
    texts = [boundary] * length
    places: list[int] = []
    for chunk in chunks:
        tokens, count = chunk.sequence.tokens, chunk.end - chunk.start
        if chunk.sequence.ended:  # Its last token may be missing, and any will do.
            places += [length - 1] * count
            continue
        assert len(tokens) + len(chunk.drafts) >= chunk.end
        texts += [boundary] * length
        texts += [*tokens[max(0, chunk.start - length) : chunk.end], *chunk.drafts]
        places += range(len(texts) - count, len(texts))
    places += [length - 1] * padding
    layer.fetch(np.array(texts)[np.array(places)[:, None] - np.arange(length)])
