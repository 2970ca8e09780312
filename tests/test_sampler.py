import numpy as np
import pytest
import torch
import transformers

from ktserve.kernels.cpu.extension import native
from ktserve.kernels.gpu.sampling import draw_tokens
from ktserve.runner import sampler
from ktserve.runner.sampler import sample, sample_together
from ktserve.scheduler.requests import Sampling
from tests.devices import HAS_GPU, on_a_gpu, random_floats

DRAWS = 2000


def together(logits, *rest):
    return sample_together(logits.to("cuda" if HAS_GPU else "cpu"), *rest).cpu()


def by_triton(logits, settings, positions):
    if HAS_GPU:
        return sample(logits.cuda(), settings, positions).cpu()
    return sampler._draw_on_gpu(logits, list(map(sampler._parameters, settings, positions)))


@pytest.mark.parametrize("draw", [sample, together])
@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.1}, {"top_k": 8, "top_p": 0.8, "min_p": 0.05}],
)
def test_draws_follow_transformers_filters(draw, filters):
    logits = random_floats(0, 1, 60) * 1.5
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    filtered = logits / 0.9
    for name, value in filters.items():
        filtered = warpers[name](value)(None, filtered)
    expected = filtered.softmax(dim=1)[0]
    settings = [Sampling(temperature=0.9, seed=3, **filters)] * DRAWS
    shares = draw(logits.expand(DRAWS, -1), settings, range(DRAWS)).bincount(minlength=60) / DRAWS
    assert not shares[expected == 0].any()
    assert ((shares - expected).abs() <= 4.5 * (expected / DRAWS).sqrt() + 1 / DRAWS).all()


@pytest.mark.parametrize("draw", [sample, together, by_triton])
def test_extremes(draw):
    logits = random_floats(0, 8, 50)
    logits[5, 9], logits[6, 9], logits[7] = torch.nan, torch.inf, -torch.inf
    settings = [
        Sampling(temperature=0),
        Sampling(temperature=1e-30),
        Sampling(top_p=0),
        Sampling(top_k=1),
        Sampling(min_p=1),
        Sampling(),
        Sampling(temperature=0),
        Sampling(top_k=5),
    ]
    assert draw(logits, settings, range(8)).tolist() == logits[:5].argmax(dim=1).tolist() + [-1] * 3


@pytest.mark.parametrize("top_k", [0, 3, 20, 512, 600])
@pytest.mark.parametrize("top_p", [0.5, 0.8, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.05, 0.3])
def test_the_short_cut_draws_what_a_whole_sort_draws(top_k, top_p, min_p):
    logits = random_floats(1, 64, 512) * 2
    logits[:, 100:120] = -torch.inf
    settings = [Sampling(seed=5, top_k=top_k, top_p=top_p, min_p=min_p)] * len(logits)
    rows = range(len(logits))
    assert sample(logits, settings, rows).equal(sample_together(logits, settings, rows))


@pytest.mark.parametrize("draw", [sample, together])
@pytest.mark.parametrize(
    ("filters", "kept", "first"),
    [({}, 6, 1), ({"top_k": 3}, 3, 2), ({"top_p": 0.95}, 3, 2), ({"min_p": 0.01}, 5, 1)],
)
def test_xtc_leaves_only_the_last_of_the_likely_tokens(draw, filters, kept, first):
    """The threshold is a share of what the filters keep, before temperature."""
    shares = torch.tensor([0.4, 0.3, 0.15, 0.08, 0.05, 0.02])
    tempered = shares**2 * (torch.arange(6) < kept)
    excluding = tempered * (torch.arange(6) >= first)
    expected = 0.25 * tempered / tempered.sum() + 0.75 * excluding / excluding.sum()
    settings = Sampling(temperature=0.5, xtc_probability=0.75, xtc_threshold=0.17, **filters)
    tokens = draw(shares.log().flip(0).expand(DRAWS, -1), [settings] * DRAWS, range(DRAWS))
    drawn = tokens.bincount(minlength=6).flip(0) / DRAWS
    assert not drawn[expected == 0].any()
    assert ((drawn - expected).abs() <= 4.5 * (expected / DRAWS).sqrt()).all()


def random_draw(rng, count):
    """Logits, parameters, and the tokens that a sort in doubles may draw from them."""
    # Rounding makes ties, which the lower token wins.
    logits = (rng.normal(size=count) * rng.choice([0, 1, 6])).round(1).astype(np.float32)
    logits[1:][rng.random(count - 1) < 0.3] = -np.inf
    temperature, uniform = rng.choice([0.25, 1.0, 2.0]), rng.random()
    top_k = int(rng.choice([2, 40, count // 2 + 1, 10**9, 10**9]))
    top_p, min_p = rng.choice([0.3137, 0.9319, 1.0]), rng.choice([0.0, 0.0, 0.021])
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    sums = weights.cumsum()
    kept = min(sums.searchsorted(top_p * sums[-1]) + 1, (weights >= min_p).sum())
    # Single precision may move a draw by a millionth of the mass.
    first, last = sums.searchsorted((uniform + np.array([-1e-6, 1e-6])) * sums[kept - 1])
    return logits, (temperature, top_k, top_p, min_p, uniform), order[first : last + 1]


@pytest.mark.parametrize("level", native.usable_levels())
@pytest.mark.parametrize("count", [1, 2, 17, 1000, 151_669])
def test_every_level_draws_what_a_sort_in_doubles_draws(level, count):
    rng, native_sampler = np.random.default_rng(count), native.Sampler(level)
    for _ in range(25):
        logits, parameters, allowed = random_draw(rng, count)
        assert native_sampler.draw(logits.ctypes.data, count, *parameters) in allowed


@pytest.mark.parametrize("count", [17, 6001, *on_a_gpu(248_320)])
def test_a_gpu_draws_what_a_sort_in_doubles_draws(count):
    rng, device = np.random.default_rng(count), "cuda" if HAS_GPU else "cpu"
    draws = [random_draw(rng, count) for _ in range(100 if HAS_GPU else 7)]
    *inputs, allowed = zip(*draws, strict=True)
    tokens = draw_tokens(*(torch.tensor(np.float32(each), device=device) for each in inputs))
    assert [row for row, token in enumerate(tokens.tolist()) if token not in allowed[row]] == []
