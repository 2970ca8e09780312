"""On the CPU, long contexts are right, and their bits depend on neither threads nor steps."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from ktserve.kernels import references
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.kv_pages import KvPages
from tests import test_delta_net
from tests.devices import cpu_kernels, random_floats
from tests.test_attention import BOUNDS, attention_layer, make_batch

pytestmark = pytest.mark.parametrize("level", native.usable_levels())

# Attention's blocks have 256 tokens, and a delta net's chunks 16.
TOKENS, PAGES = 1100, 69
CUTS = [0, 1, 4, 250, 255, 256, 257, 259, 520, 1023, 1024, 1025, 1030, 1099, TOKENS]


def attend(level, threads, cuts, sizes, bits, options):
    """Two texts in the same steps, and the reference for each."""
    kernels, (heads, kv_heads, dim) = cpu_kernels(level, threads), sizes
    shape, turns = KvPages.shape(2 * PAGES, kv_heads, dim, bits), random_floats(0, TOKENS, 8)
    keys, values = (KvPages(torch.full(shape, 255, dtype=torch.uint8), dim, bits) for _ in "kv")
    layer = attention_layer(kernels, *sizes, bits, **options)
    layer = replace(
        layer, keys=keys, values=values, angles=torch.cat([turns.cos(), turns.sin()], 1)
    )
    texts = random_floats(1, 2, TOKENS, (heads * (1 + layer.gated) + 2 * kv_heads) * dim)
    pages, outs = random_floats(2, 2 * PAGES).argsort().view(2, -1).tolist(), []
    for start, end in pairwise(cuts):
        batch = make_batch([range(start, end)] * 2, pages, "cpu")
        rows = texts[:, start:end].flatten(0, 1).clone()
        outs.append(kernels.attention(layer, batch, rows).unflatten(0, (2, -1)))
    return torch.cat(outs, dim=1), lambda: [references.attention(layer, text) for text in texts]


@pytest.mark.parametrize(
    ("sizes", "bits", "options"),
    [
        ((7, 1, 48), 16, {"gated": True}),
        ((2, 2, 16), 16, {"window": 300, "has_sinks": True}),
        ((3, 1, 64), 8, {"window": 5}),
        ((2, 1, 32), 4, {}),
    ],
)
def test_attention_over_several_blocks(level, sizes, bits, options):
    whole, reference = attend(level, 1, [0, TOKENS], sizes, bits, options)
    for got, expected in zip(whole, reference(), strict=True):
        for rows in torch.arange(TOKENS).split(50):
            assert references.relative_error(got[rows], expected[rows]) < BOUNDS[bits]
    for threads in (3, 12):
        assert torch.equal(attend(level, threads, CUTS, sizes, bits, options)[0], whole)


def test_threads_share_the_blocks_of_a_context_in_several_waves(level):
    length, outs = 30 * 256, []
    for threads in (1, 2):
        kernels = cpu_kernels(level, threads)
        halves = [random_floats(n, length // 16, 1, 16, 16).half() for n in range(2)]
        shape = KvPages.shape(length // 16, 1, 16, 16)
        keys, values = (KvPages(x.view(torch.uint8).view(shape), 16, 16) for x in halves)
        layer = attention_layer(kernels, 3, 1, 16)
        layer = replace(layer, keys=keys, values=values, angles=torch.ones(length, 0))
        spans = [range(length - 1, length), range(3000, 3001), range(5000, 5001)]
        rows = random_floats(3, 3, 5 * 16)
        batch = make_batch(spans, [range(length // 16)] * 3, "cpu")
        outs.append(kernels.attention(layer, batch, rows))
    # A page's keys are transposed. Both now hold the step's own tokens too.
    all_keys, all_values = halves[0].mT.reshape(-1, 16).float(), halves[1].view(-1, 16).float()
    for got, row, span in zip(outs[1], rows, spans, strict=True):
        weights = (row[:48].view(3, 16) @ all_keys[: span.stop].T * layer.scale).softmax(1)
        assert references.relative_error(got.view(3, 16), weights @ all_values[: span.stop]) < 1e-5
    assert torch.equal(*outs)


@pytest.mark.parametrize("by_channel", [False, True])
def test_a_delta_net_in_chunks_is_one_token_after_another(monkeypatch, level, by_channel):
    monkeypatch.setattr(test_delta_net, "DIM", 112)  # Each width of pass gets some of these.
    kernels = cpu_kernels(level)
    layer = test_delta_net.delta_layer(kernels, by_channel=by_channel)
    inputs = test_delta_net.random_inputs(layer, 0, 50)

    def run(span, *slots):
        batch = make_batch([span], [range(4)], "cpu", [slots])
        return kernels.delta_net(layer, batch, *(x[span] for x in inputs))

    whole = run(range(50), -1, 0, 1, 21)
    expected = references.delta_net(layer, *inputs)
    assert references.relative_error(whole, expected) < test_delta_net.EXACT
    singly = [run(range(at, at + 1), 2 if at else -1, 2, -1, 0) for at in range(50)]
    assert torch.equal(torch.cat(singly), whole)
    assert torch.equal(run(range(21, 50), 1, 3, -1, 0), whole[21:])
    assert all(torch.equal(layer.states[0], layer.states[slot]) for slot in (2, 3))
