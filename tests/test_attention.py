import itertools
import re
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from ktserve.kernels import references, sizes
from ktserve.kernels.batch import Batch
from ktserve.kernels.kv_pages import KvPages
from ktserve.kernels.layers import AttentionLayer, LatentLayer, Norm
from tests.devices import HAS_GPU, gpu_kernels, random_floats, random_matrix, tolerance
from tests.models import random_tokens
from tests.watching import Watched, errors_against_transformers

PAGES = 40


def make_batch(spans, page_lists, device, states=None):
    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    lengths = [len(span) for span in spans]
    page_lists = [p[: (span.stop + 15) // 16] for span, p in zip(spans, page_lists, strict=True)]
    pairs = list(zip(spans, page_lists, strict=True))
    return Batch(
        spans=list(spans),
        token_ids=ints([0] * sum(lengths)),
        positions=ints(itertools.chain(*spans)),
        slots=ints(pages[at // 16] * 16 + at % 16 for span, pages in pairs for at in span),
        token_starts=ints(itertools.accumulate([0, *lengths])),
        page_starts=ints(itertools.accumulate([0, *map(len, page_lists)])),
        pages=ints(itertools.chain(*page_lists)),
        states=ints(states or [(-1, s, -1, 0) for s in range(len(spans))]),
        logit_rows=None,
    )


# Halves are good to 2^-11. Codes are off by a step / sqrt(12), in groups that peak near 2.3 sigma:
# 0.5% of a vector with 8 bits and 9% with 4. Keys and values each add that.
BOUNDS = {16: 4e-3, 8: 2e-2, 4: 0.3}
STEPS = [
    {0: range(1), 1: range(17), 2: range(70)},
    {1: range(17, 18), 0: range(1, 3), 2: range(70, 205)},
    {0: range(3, 4), 2: range(205, 206)},
]
SHORT_STEPS = [{0: range(1), 1: range(37)}, {1: range(37, 38), 0: range(1, 3)}]


def dirty_pages(kernels, heads, width, bits):
    data = kernels.zeros(KvPages.shape(PAGES, heads, width, bits), torch.uint8)
    return KvPages(data.fill_(255), width, bits)


def angles(width, device):
    values = random_floats(0, 256, width // 2)
    return torch.cat([values.cos(), values.sin()], dim=1).to(device)


def norm(seed, width, device):
    return Norm((1 + random_floats(seed, width) / 8).to(device), 1e-3)


def worst_error(kernel, layer, reference, widths, device, steps=STEPS):
    """Three sequences in mixed steps over scattered pages, against each one whole."""
    pages = random_floats(3, PAGES).argsort()[:39].view(3, 13).tolist()
    inputs = [[random_floats(4 + s + width, 206, width) for width in widths] for s in range(3)]
    expected, errors = [reference(*each) for each in inputs], []
    for step in steps:
        states = [(s if span.start else -1, s, -1, 0) for s, span in step.items()]
        batch = make_batch(list(step.values()), [pages[s] for s in step], device, states)
        packed = zip(*([x[span] for x in inputs[s]] for s, span in step.items()), strict=True)
        got = kernel(layer, batch, *(torch.cat(parts).to(device) for parts in packed))
        for rows, (s, span) in zip(
            got.split(list(map(len, step.values()))), step.items(), strict=True
        ):
            errors.append(references.relative_error(rows, expected[s][span]))
    return max(errors)


def attention_layer(kernels, heads, kv_heads, dim, bits=16, normed=False, rotated=None, **options):
    device = kernels.device
    if options.pop("has_sinks", False):
        options["sinks"] = (2 + random_floats(5, heads)).to(device)
    return AttentionLayer(
        *(heads, kv_heads, dim, dim**-0.5, angles(rotated or dim, device)),
        *(norm(n, dim, device) if normed else None for n in (1, 2)),
        *(dirty_pages(kernels, kv_heads, dim, bits) for _ in "kv"),
        **options,
    )


def attention_error(kernels, layer, steps=STEPS):
    width = (layer.query_heads * (1 + layer.gated) + 2 * layer.kv_heads) * layer.head_dim
    reference = partial(references.attention, layer)
    return worst_error(kernels.attention, layer, reference, [width], kernels.device, steps)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 2, 16), {"window": 40, "has_sinks": True}),
        ((6, 2, 48), {"normed": True, "rotated": 12, "gated": True}),
        ((4, 1, 128), {"normed": True}),
    ],
)
def test_grouped_query_attention(kernels, sizes, options):
    assert attention_error(kernels, attention_layer(kernels, *sizes, **options)) < BOUNDS[16]


@pytest.mark.parametrize("window", [0, 3])
def test_single_tokens_that_follow_each_other_share_their_reads(window):
    """Across a split's edge and a tile's. The last is the next token of another text."""
    kernels = gpu_kernels()
    layer = attention_layer(kernels, 6, 1, 16, window=window)
    texts, pages = [random_floats(s, 70, 128) for s in range(2)], [range(5), range(5, 10)]

    def step(*parts):
        batch = make_batch(
            [span for _, span in parts], [pages[s] for s, _ in parts], kernels.device
        )
        rows = torch.cat([texts[s][span] for s, span in parts]).to(kernels.device)
        return kernels.attention(layer, batch, rows)

    step((0, range(62)), (1, range(68)))
    rows = [*((0, at) for at in range(62, 68)), (1, 68)]
    got = step(*((s, range(at, at + 1)) for s, at in rows))
    expected = torch.stack([references.attention(layer, texts[s])[at] for s, at in rows])
    assert references.relative_error(got, expected) < BOUNDS[16]


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_caches(kernels, bits):
    layer = attention_layer(kernels, 2, 1, 96, bits)
    assert BOUNDS[bits] / 20 < attention_error(kernels, layer, SHORT_STEPS) < BOUNDS[bits]


@pytest.mark.skipif(not (HAS_GPU and find_spec("flashinfer")), reason="needs FlashInfer and a GPU")
def test_flashinfer(monkeypatch, tiny_gguf, caplog):
    kernels = gpu_kernels()
    kernels.use_flashinfer()
    assert attention_error(kernels, attention_layer(kernels, 4, 2, 64)) < BOUNDS[16]
    prompt = random_tokens(0, 70)
    engine = Watched(monkeypatch, tiny_gguf, "gpu", attention_backend="flashinfer")
    assert (
        sorted(errors_against_transformers(tiny_gguf, prompt, *engine.run(prompt, 20)))[-4] < 0.05
    )
    assert not re.search("using Triton|eagerly", caplog.text)


def test_without_flashinfer_triton_is_used(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    kernels = gpu_kernels()
    kernels.use_flashinfer()
    assert "using Triton" in caplog.text
    assert attention_error(kernels, attention_layer(kernels, 2, 2, 16), SHORT_STEPS) < BOUNDS[16]


def latent_error(kernels, format_name, bits, plain=32, kernel=None, steps=SHORT_STEPS, **options):
    """As a share of what rounding allows."""
    heads, rank, rotated, device = 3, 64, 32, kernels.device
    ups = [
        random_matrix(0, format_name, heads * rank, plain),
        random_matrix(1, format_name, heads * 48, rank),
    ]
    keys = dirty_pages(kernels, 1, rank + rotated, bits)
    layer = LatentLayer(
        *(heads, 0.1, angles(rotated, device), norm(1, rank, device)),
        *(kernels.load_matrix(stored) for stored, _ in ups),
        *(keys, dirty_pages(kernels, 1, rank, bits)),
        **options,
    )
    reference = partial(references.latent_attention, layer, [values for _, values in ups])
    widths = [heads * (plain + rotated), rank + rotated]
    error = worst_error(kernel or kernels.latent_attention, layer, reference, widths, device, steps)
    return error / (BOUNDS[bits] + tolerance(kernels, [format_name], 2))


@pytest.mark.parametrize(("format_name", "bits"), [("F32", 16), ("Q8_0", 8)])
def test_latent_attention(kernels, format_name, bits):
    assert latent_error(kernels, format_name, bits) < 1


@pytest.mark.parametrize(("format_name", "bits", "plain"), [("BF16", 16, 48), ("Q8_0", 8, 96)])
def test_long_runs_attend_to_expanded_latents(monkeypatch, format_name, bits, plain):
    # Two heads at a time, for the longest sequence.
    monkeypatch.setattr(sizes, "_EXPANDED_BYTES", 2 * 2 * (plain + 80) * 206)
    assert latent_error(gpu_kernels(), format_name, bits, plain, steps=STEPS, fewest_expanded=9) < 1


def test_a_step_in_pieces_does_the_same(kernels):
    def in_pieces(layer, batch, queries, latents):
        parts = [(piece, queries[rows], latents[rows]) for rows, piece in batch.pieces(19)]
        return torch.cat([kernels.latent_attention(layer, *part) for part in parts])

    steps = [{0: range(1), 1: range(19), 2: range(19)}, {1: range(19, 21), 2: range(19, 43)}]
    assert latent_error(kernels, "F32", 16, kernel=in_pieces, steps=steps, fewest_expanded=2) < 1
