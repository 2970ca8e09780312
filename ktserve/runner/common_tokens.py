"""Lets an MTP head guess among common tokens alone, as the output matrix is most of its cost.

A tokenizer numbers its tokens roughly by frequency, so those are the matrix's first rows.
A guess need not be right, and the step that verifies it reads the whole matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ktserve.kernels.matrices import Matrix
from ktserve.operators.base import behaves_as
from ktserve.operators.dense import Linear

# With Qwen's tokenizer, these are 99.9% of English prose and of code. Whole strips.
COMMON_TOKENS = 98304
# Each rare token costs a guess, so text with more than this many among its last gets every row.
_MOST_RARE, _LAST_TOKENS = 2, 64


def common_logits(head: nn.Module) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """The model's head for those tokens; None if it cannot be cut, or that would save little."""
    if not behaves_as(head, Linear) or len(head.parts) > 1:
        return None
    [whole] = head.parts
    if 2 * whole.shape.rows < 3 * COMMON_TOKENS:
        return None
    shape = replace(whole.shape, rows=COMMON_TOKENS)
    bias = None if head.bias is None else head.bias[:COMMON_TOKENS]
    return partial(head.kernels.linear, [Matrix(shape, whole.data[: shape.bytes])], bias)


def ends_in_common_tokens(tokens: Sequence[int]) -> bool:
    return sum(token >= COMMON_TOKENS for token in tokens[-_LAST_TOKENS:]) <= _MOST_RARE
