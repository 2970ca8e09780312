"""The incremental penalties, against references that look at the whole text at each step."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from ktserve.kernels.gpu.logits import edit_logits
from ktserve.kernels.logit_edits import RowEdits, edit_on_cpu
from ktserve.runner.penalties import Penalties
from ktserve.scheduler.requests import BANNED, Dry, Generate, Sampling
from tests.devices import HAS_GPU, random_floats

WORDS = 6


def changed_by(changes, logits):
    edit_on_cpu(changed := logits[None].clone(), [RowEdits(0, changes, None)])
    return changed[0]


def steps(seed, sampling):
    """Each row's text, and its logits before and after. Some rows end in drafts, which go again."""
    rng = random.Random(seed)
    tokens = rng.choices(range(WORDS), k=20)
    penalties = Penalties(Generate(id=0, prompt=tokens[:], max_tokens=99, sampling=sampling))

    def some_more():
        start = rng.randrange(len(tokens))
        return tokens[start : start + rng.randrange(8)] or [rng.randrange(WORDS)]

    for step in range(20):
        logits = random_floats(step, WORDS + 2)
        for drafts in ([], some_more()):
            yield tokens + drafts, logits, changed_by(penalties.changes(tokens, drafts), logits)
        tokens += some_more()


@pytest.mark.parametrize("repetition", [1.0, 1.3])
@pytest.mark.parametrize("window", [-1, 1, 4, 30])
def test_repetition_presence_and_frequency(window, repetition):
    costs = {"presence_penalty": 0.5, "frequency_penalty": -0.25}
    sampling = Sampling(repetition_penalty=repetition, penalty_window=window, **costs)
    for tokens, logits, changed in steps(window, sampling):
        first = max(0, len(tokens) - window) if window > 0 else 0
        processor = transformers.RepetitionPenaltyLogitsProcessor(repetition)
        [expected] = processor(torch.tensor([tokens[first:]]), logits[None])
        for token, count in Counter(tokens[max(first, 20) :]).items():
            expected[token] -= 0.5 - 0.25 * count
        torch.testing.assert_close(changed, expected)


def dry_cost(text, token, dry):
    """By the longest end of the text that has no breaker's end, and that `token` once followed."""
    breakers = [*([each] for each in dry.breakers), *dry.breaker_runs]
    ends = [n for n in range(len(text) + 1) if any(text[:n][-len(b) :] == b for b in breakers)]
    lengths = [
        length
        for length in range(max(1, dry.allowed), len(text) - max([0, *ends]) + 1)
        if any(text[n : n + length + 1] == [*text[-length:], token] for n in range(len(text)))
    ]
    if not lengths or token in dry.breakers:
        return 0
    return dry.multiplier * dry.base ** (max(lengths) - dry.allowed)


@pytest.mark.parametrize(
    "fields",
    [
        {"window": 24},
        {"window": 7, "allowed": 1},
        {"breakers": frozenset([0]), "base": 1.1},
        {"breaker_runs": [[1, 2], [3, 3]], "allowed": 3},
    ],
    ids=str,
)
def test_dry(fields):
    dry, penalised = Dry(multiplier=0.8, **fields), 0
    for tokens, logits, changed in steps(1, Sampling(dry=dry)):
        text = tokens[-dry.window :] if dry.window > 0 else tokens
        costs = torch.tensor([dry_cost(text, token, dry) for token in range(len(logits))])
        torch.testing.assert_close(changed, logits - costs)
        penalised += bool(costs.any())
    assert penalised > 3


class Watched(list):
    reads = 0

    def __getitem__(self, at):
        found = super().__getitem__(at)
        self.reads += len(found) if isinstance(at, slice) else 1
        return found

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


def test_a_step_reads_only_the_new_token_and_a_long_repeat_stays_finite():
    sampling = Sampling(repetition_penalty=1.1, dry=Dry(multiplier=100, base=100))
    tokens = Watched([1, 2] * 2000)
    penalties = Penalties(Generate(id=0, prompt=tokens[:], max_tokens=9, sampling=sampling))
    penalties.changes(tokens)
    tokens.append(1)
    tokens.reads = 0
    logits = changed_by(penalties.changes(tokens), torch.zeros(4))
    assert tokens.reads < 10
    assert -1e30 < logits[2] < -1e20


def test_biases_and_bans_add_to_penalties():
    sampling = Sampling(presence_penalty=0.5, logit_bias={0: 2, 1: 3, 2: 4})
    penalties = Penalties(Generate(id=0, prompt=[0], max_tokens=9, sampling=sampling))
    banning = changed_by(penalties.changes([0, 1], banned=[2, 3]), torch.zeros(5))
    torch.testing.assert_close(banning, torch.tensor([2, 2.5, BANNED, BANNED, 0]))
    assert changed_by(penalties.changes([0, 1, 4]), torch.zeros(5)).tolist() == [2, 2.5, 4, 0, -0.5]


@pytest.mark.parametrize(
    ("edit", "device"), [(edit_on_cpu, "cpu"), (edit_logits, "cuda" if HAS_GPU else "cpu")]
)
def test_changes_and_masks_of_several_rows(edit, device):
    rng, logits = np.random.default_rng(0), random_floats(0, 5, 2100)
    edits, expected = [], logits.clone()
    for row, count, has_mask in [(0, 1500, True), (1, 0, True), (3, 2100, False), (4, 1, False)]:
        changes = rng.uniform(0.5, 2, (count, 3)).astype(np.float32)
        changes[:, 0] = rng.permutation(2100)[:count]
        for token, factor, cost in changes.tolist():
            value = float(logits[row, int(token)])
            expected[row, int(token)] = (value / factor if value > 0 else value * factor) - cost
        allowed = set(rng.permutation(2100)[: 900 if has_mask else None].tolist())
        expected[row, list(set(range(2100)) - allowed)] = -torch.inf
        mask = sum(1 << token for token in allowed).to_bytes(264, "little")
        edits.append(RowEdits(row, changes, mask if has_mask else None))
    edit(edited := logits.to(device), edits)
    torch.testing.assert_close(edited.cpu(), expected)
