"""Loading many experts in one job, and what the page cache is told meanwhile."""

import itertools
import os

import numpy as np
import pytest
import torch

from ktserve.devices import cpu
from ktserve.kernels.matrices import ExpertShape
from ktserve.weights import file_pages
from ktserve.weights.tensors import StoredTensor
from tests.devices import cpu_kernels, random_experts


def strips_of(tensor):
    """For blocks that are whole words."""
    words = np.asarray(tensor.mapped).view(np.uint32)
    return words.reshape(-1, 16, words.shape[1]).swapaxes(1, 2).ravel()


@pytest.mark.parametrize("nodes", [1, 2])
def test_experts_pass_through_staging_in_turns(monkeypatch, nodes):
    experts = random_experts(0, ["Q4_K", "Q5_K", "F16"], 10, 256, 48)[0]
    shape = ExpertShape.of(experts[0])
    monkeypatch.setattr(cpu, "_INTERLEAVED_AT_ONCE", 4 * shape.bytes)
    staging = torch.zeros(cpu.experts_at_once(shape), shape.bytes, dtype=torch.uint8)
    filled = cpu_kernels(nodes=nodes).interleave_experts(experts, itertools.cycle(staging))
    for expert, row in zip(experts, filled, strict=True):
        expected = np.concatenate([strips_of(tensor) for tensor in expert])
        assert np.array_equal(row.numpy().view(np.uint32), expected)


def test_advice_covers_the_tensors_and_nothing_between(tmp_path, monkeypatch):
    np.zeros(8000, np.uint8).tofile(file := tmp_path / "weights")
    whole = StoredTensor("", file, "F32", (80, 25), np.memmap(file, mode="r").reshape(80, 100))
    parts, advised = [whole.row_slice(first, 10) for first in (50, 20, 10)], []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *advice: advised.append(advice[:2]))
    monkeypatch.setattr(file_pages, "_READ_AHEAD_BYTES", 1500)
    file_pages.read_ahead(parts)
    assert advised == [(1000, 1500), (2500, 500), (5000, 1000)]
    advised.clear()
    file_pages.release(parts, from_page_cache=True)
    assert advised == [(1000, 2000), (5000, 1000)]
