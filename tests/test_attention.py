import itertools

import pytest
import torch
from torch.nn import functional

from benchmarks.reference import relative_error
from ktserve.kernels.batch import Batch
from ktserve.kernels.interface import AttentionLayer, Norm
from tests.devices import random_floats

PAGES = 40


def make_batch(spans, page_lists, device):
    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    lengths = [len(span) for span in spans]
    pairs = list(zip(spans, page_lists, strict=True))
    return Batch(
        tokens=sum(lengths),
        sequences=len(spans),
        single_token_sequences=lengths.count(1),
        longest_run=max(lengths),
        token_ids=ints([0] * sum(lengths)),
        positions=ints(itertools.chain(*spans)),
        slots=ints(pages[at // 16] * 16 + at % 16 for span, pages in pairs for at in span),
        token_starts=ints(itertools.accumulate([0, *lengths])),
        page_starts=ints(itertools.accumulate([0, *map(len, page_lists)])),
        pages=ints(itertools.chain(*page_lists)),
        logit_rows=None,
    )


def reference(qkv, heads, kv_heads, dim, angles, norms, scale):
    parts = qkv.view(len(qkv), -1, dim).transpose(0, 1).split([heads, kv_heads, kv_heads])
    turns = torch.polar(torch.ones(1), angles[: len(qkv)])

    def prepare(x, weight):
        x = x if weight is None else functional.rms_norm(x, [dim], weight, 1e-3)
        turned = torch.complex(*x.chunk(2, dim=-1)) * turns
        return torch.cat([turned.real, turned.imag], dim=-1)

    mixed = functional.scaled_dot_product_attention(
        *map(prepare, parts, norms), parts[2], is_causal=True, scale=scale, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(2, 2, 16, False), (6, 2, 48, True), (8, 1, 128, True)]
)
def test_mixed_steps_over_scattered_dirty_pages(kernels, heads, kv_heads, dim, normed):
    device, angles = kernels.device, random_floats(0, 256, dim // 2)
    weights = [1 + random_floats(n, dim) / 8 if normed else None for n in (1, 2)]
    layer = AttentionLayer(
        heads,
        kv_heads,
        dim,
        dim**-0.5,
        torch.cat([angles.cos(), angles.sin()], dim=1).to(device),
        *(Norm(weight.to(device), 1e-3) if normed else None for weight in weights),
        *(kernels.zeros((PAGES, kv_heads, 16 * dim), torch.float16).fill_(torch.nan) for _ in "kv"),
    )
    steps = [
        {0: range(1), 1: range(17), 2: range(70)},
        {1: range(17, 18), 0: range(1, 3), 2: range(70, 205)},
        {0: range(3, 4), 2: range(205, 206)},
    ]
    pages = random_floats(3, PAGES).argsort()[:39].view(3, 13).tolist()
    inputs = [random_floats(4 + s, 206, (heads + 2 * kv_heads) * dim) for s in range(3)]
    expected = [reference(x, heads, kv_heads, dim, angles, weights, layer.scale) for x in inputs]
    for step in steps:
        batch = make_batch(list(step.values()), [pages[s] for s in step], device)
        qkv = torch.cat([inputs[s][span] for s, span in step.items()]).to(device)
        got = kernels.attention(layer, batch, qkv).split([len(span) for span in step.values()])
        for rows, (s, span) in zip(got, step.items(), strict=True):
            # The cache holds halves, good to 2^-11.
            assert relative_error(rows, expected[s][span]) < 4e-3
