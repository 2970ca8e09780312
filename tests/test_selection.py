"""The kernels of sparse attention against their formulas."""

import pytest
import torch

from ktserve.kernels import references, selection
from ktserve.kernels.gpu.attention import mla, selected_gqa
from ktserve.kernels.layers import LatentLayer
from ktserve.kernels.selection import IndexLayer, Selector, Sparsity
from ktserve.kernels.selection_references import choose, index_scores, seen_tokens
from tests.devices import cpu_kernels, random_floats, random_matrix
from tests.test_attention import (
    BOUNDS,
    PAGES,
    angles,
    attention_layer,
    dirty_pages,
    make_batch,
    norm,
)

DIM = 32
PAGE_LISTS = random_floats(3, PAGES).argsort().view(2, -1).tolist()


def index_layer(
    kernels, heads, sparsity, pooled=1, rotated=16, has_bias=False, by_head=False, sizes=(DIM, 256)
):
    """With a bias and pooled keys, it has gates."""

    def pages(rows, width):
        return kernels.zeros((PAGES, rows, width), torch.float16).fill_(torch.nan)

    device, is_gated = kernels.device, has_bias and pooled > 1
    (top_k, span, recent), (dim, context) = sparsity, sizes
    return IndexLayer(
        Selector(pages(16 // pooled, dim), heads, top_k, span, context, recent, by_head),
        angles(rotated, device),
        None if has_bias else norm(1, dim, device),
        norm(2, dim, device),
        key_bias=random_floats(3, dim).to(device) if has_bias else None,
        unpooled=pages(16, dim * (1 + is_gated)) if pooled > 1 else None,
        gate_biases=random_floats(4, pooled, dim).to(device) if is_gated else None,
    )


def index_inputs(layer, rows):
    """Queries, keys, weights and gates, as columns of one tensor."""
    heads = layer.selector.heads
    queries, keys, weights, gates = rows.split([heads * DIM, DIM, heads, DIM], dim=1)
    weights = None if layer.query_norm else weights
    return queries, keys, weights, None if layer.gate_biases is None else gates


def run_indexer(kernels, layer, parts):
    """`parts` are (sequence, its span, the rows of that span)."""
    sequences, spans, rows = zip(*parts, strict=True)
    batch = make_batch(spans, [PAGE_LISTS[s] for s in sequences], kernels.device)
    queries, keys, weights, gates = index_inputs(layer, torch.cat(rows).to(kernels.device))
    kernels.store_index_keys(layer, batch, queries, keys, gates)
    return (
        kernels.select(layer.selector, batch, queries, weights).cpu().split(list(map(len, spans)))
    )


@pytest.mark.parametrize(
    ("heads", "sparsity", "options", "length"),
    [
        (11, Sparsity(9), {"has_bias": True}, 40),
        (4, Sparsity(2, 4), {"pooled": 4}, 42),
        (3, Sparsity(2, 4), {"pooled": 4, "rotated": 0, "has_bias": True}, 42),
        (2, Sparsity(2, 16, 1), {"by_head": True}, 78),
    ],
)
def test_indexers_choose_the_best_whatever_drafts_were_rejected(
    kernels, heads, sparsity, options, length
):
    layer = index_layer(kernels, heads, sparsity, **options)
    texts = [random_floats(s, length + 4, (heads + 2) * DIM + heads) for s in range(3)]
    scores = [index_scores(layer, *index_inputs(layer, text)) for text in texts]
    expected = [choose(each, sparsity).chosen for each in scores]

    def part(sequence, start, end, text=None):
        return sequence, range(start, end), texts[sequence if text is None else text][start:end]

    # The interpreter is slow, and keys are stored alike on every device.
    prefix = index_layer(cpu := cpu_kernels(), heads, sparsity, **options)
    run_indexer(cpu, prefix, [part(0, 0, length - 3)])
    layer.selector.keys.copy_(prefix.selector.keys)
    if layer.unpooled is not None:
        layer.unpooled.copy_(prefix.unpooled)
    wrong_drafts = [part(0, at, at + 1, text=2) for at in range(length + 1, length + 4)]
    for right, wrong in (
        ([part(1, 0, 1), part(0, length - 3, length)], []),
        ([part(0, length, length + 1)], wrong_drafts),
        ([part(0, length + 1, length + 2), part(0, length + 2, length + 4), part(1, 1, 3)], []),
    ):
        chosen = run_indexer(kernels, layer, right + wrong)
        for (sequence, span, _), got in zip(right, chosen, strict=False):
            assert got.tolist() == expected[sequence][span].tolist()


def scored_by_column(kernels, values, top_k):
    """A selector whose candidates score `values` exactly, with its query and weights."""
    keys = torch.zeros(len(values), 16)
    keys[:, 0], keys[:, 1] = values, -values
    selector = Selector(keys.half().view(-1, 16, 16).to(kernels.device), 2, top_k, 1, len(values))
    return selector, torch.eye(2, 16).view(1, -1), torch.tensor([[1.0, -1.0]])


def test_ties_go_to_the_earliest_of_many_candidates(kernels, monkeypatch):
    monkeypatch.setattr(selection, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr("ktserve.kernels.gpu.attention.selection._MOST_RANKED", 256)
    values = (random_floats(0, 608) * 4).round()
    selector, *inputs = scored_by_column(kernels, values, 400)
    batch = make_batch([range(607, 608), range(399, 401)], [range(38)] * 2, kernels.device)
    got = kernels.select(selector, batch, *(x.repeat(3, 1).to(kernels.device) for x in inputs))
    for row, length in zip(got, (608, 400, 401), strict=True):
        best = values[:length].argsort(descending=True, stable=True)[:400]
        assert row[0].tolist() == sorted(best.tolist())


def test_scores_that_are_not_numbers_still_give_real_candidates(kernels):
    selector, queries, weights = scored_by_column(kernels, random_floats(0, 32), 5)
    batch = make_batch([range(20, 21)], [[0, 1]], kernels.device)
    for bad in (torch.nan, -torch.inf):
        inputs = (x.to(kernels.device) for x in (queries, weights.abs() * bad))
        chosen = kernels.select(selector, batch, *inputs).flatten().tolist()
        assert chosen == sorted(set(chosen) & set(range(21)))


def test_the_cpu_scores_a_long_prompt_in_turns():
    """Its scores are more than SCORES_AT_ONCE."""
    kernels, length, tokens = cpu_kernels(), 1 << 18, 66
    values = torch.arange(length) // 128.0
    selector, *inputs = scored_by_column(kernels, values, 3)
    span = range(length - 128 - tokens // 2, length - 128 + tokens // 2)
    batch = make_batch([span], [range(length // 16)], "cpu")
    got = kernels.select(selector, batch, *(x.repeat(tokens, 1) for x in inputs))
    for at, row in zip(span, got[:, 0].tolist(), strict=True):
        highest = list(range(at // 128 * 128, at + 1))[:3]
        assert row == [highest[0] - 128 + n for n in range(3 - len(highest))] + highest


def selected_error(kernels, name, make_layer, reference, widths, heads, sparsity, lists=1):
    """Of a short run and then one token, over random selections, after a prefix from the CPU."""
    length, layer = 44, make_layer(kernels)
    inputs = [random_floats(width, length, width) for width in widths]
    counts = torch.tensor([sparsity.candidates(n + 1) for n in range(length)])[:, None, None]
    scores = random_floats(9, length, lists, length)
    chosen = choose(scores.masked_fill(torch.arange(length) >= counts, -torch.inf), sparsity)

    def run(kernels, layer, rows):
        batch = make_batch([range(length)[rows]], PAGE_LISTS[:1], kernels.device)
        copies = (x[rows].to(kernels.device, copy=True) for x in inputs)
        return getattr(kernels, name)(layer, batch, *copies, chosen.of(rows).to(kernels.device))

    cpu = cpu_kernels()
    run(cpu, prefix := make_layer(cpu), slice(41))
    layer.keys.data.copy_(prefix.keys.data)
    layer.values.data.copy_(prefix.values.data)
    got = torch.cat([run(kernels, layer, rows) for rows in (slice(41, 43), slice(43, 44))])
    expected = reference(layer, *inputs, seen_tokens(chosen, heads))[41:]
    assert references.relative_error(reference(layer, *inputs, None)[41:], expected) > 0.1
    return references.relative_error(got, expected)


@pytest.mark.parametrize(
    ("sizes", "options", "sparsity"),
    [
        ((11, 1, 96, 8), {"normed": True, "rotated": 16, "gated": True}, Sparsity(8, 4)),
        ((4, 2, 16, 16), {}, Sparsity(1, 16, 1)),
    ],
)
def test_grouped_query_attention_over_a_selection(kernels, sizes, options, sparsity):
    heads, kv_heads, dim, bits = sizes
    widths = [(heads * (1 + options.get("gated", 0)) + 2 * kv_heads) * dim]
    error = selected_error(
        *(kernels, "selected_attention", lambda each: attention_layer(each, *sizes, **options)),
        *(references.attention, widths, heads, sparsity, kv_heads),
    )
    assert error < BOUNDS[bits]


@pytest.mark.parametrize(
    ("rotated", "bits", "sparsity"), [(32, 8, Sparsity(35)), (0, 16, Sparsity(2, 4))]
)
def test_latent_attention_over_a_selection(kernels, rotated, bits, sparsity):
    heads, rank, plain = 2, 32, 16
    ups = [random_matrix(0, "F32", heads * rank, plain), random_matrix(1, "F32", heads * 16, rank)]

    def make_layer(kernels):
        keys = dirty_pages(kernels, 1, rank + rotated, bits)
        return LatentLayer(
            *(heads, 0.1, angles(rotated, kernels.device), norm(1, rank, kernels.device)),
            *(*(kernels.load_matrix(stored) for stored, _ in ups), keys, keys),
            fewest_expanded=2,
        )

    def reference(layer, *inputs):
        return references.latent_attention(layer, [values for _, values in ups], *inputs)

    widths = [heads * (plain + rotated), rank + rotated]
    error = selected_error(
        kernels, "latent_attention", make_layer, reference, widths, heads, sparsity
    )
    assert error < BOUNDS[bits]


@pytest.fixture(autouse=True)
def _few_splits(monkeypatch):
    """The interpreter takes as long for an empty split as for a full one."""
    for module in (mla, selected_gqa):
        monkeypatch.setattr(module, "_MOST_SPLITS", 4)
