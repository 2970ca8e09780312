"""The inputs that the self-test gives to a kernel and to its reference."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.sizes import MOST_CAPTURED_TOKENS
from ktserve.kvcache.sizes import pages_for
from ktserve.weights.tensors import StoredTensor

# One token takes the kernels for decode, these take those for small batches and for prompts.
FEW_TOKENS, PROMPT_TOKENS = 12, MOST_CAPTURED_TOKENS + 1

Comparisons = Iterator[tuple[torch.Tensor, torch.Tensor]]


def random_pair(module: Any, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same values on the host and on the module's device."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values, values.to(module.kernels.device, copy=True)


def floats_of(tensor: StoredTensor, rows: int | None = None) -> torch.Tensor:
    stored = tensor.original or tensor
    values = stored.row_slice(0, min(stored.rows, rows or stored.rows)).to_floats()
    return torch.from_numpy(values)


def batch_of(span: range, device: torch.device) -> Batch:
    """Of one sequence, in the first pages and the scratch slot."""
    ints, pages = partial(torch.tensor, dtype=torch.int32, device=device), pages_for(span.stop)
    return Batch(
        *([span], ints(span), ints(span), ints(span), ints([0, len(span)])),
        *(ints([0, pages]), ints(range(pages)), ints([[0 if span.start else -1, 0, -1, 0]])),
        logit_rows=None,
    )


def prompt_and_token(
    module: Any, layer: Any, kernel: Any, reference: Any, *widths: int
) -> Comparisons:
    """A prompt and then one more token, in the scratch page and slot."""
    host, device = zip(*(random_pair(module, 8, width) for width in widths), strict=True)
    expected = reference(layer, *host)
    for start, end in ((0, 7), (7, 8)):
        batch = batch_of(range(start, end), module.kernels.device)
        yield (
            kernel(layer, batch, *(x[start:end].clone() for x in device)),
            expected[start:end],
        )
