"""Between long prompts, their workspace caches experts."""

import pytest
import torch

from ktserve.experts import spare
from ktserve.kernels.sizes import MOST_SHORT_TOKENS
from tests.real_data import needs_real_data
from tests.test_hybrid import EXPERTS, Rig
from tests.test_ladder import plan_for


def spare_experts(rig):
    cache = rig.hybrid.cache
    offsets = cache.table[cache.table != 0] - cache.memory.data_ptr()
    return int(((offsets < 0) | (offsets >= len(cache.memory))).sum())


def test_slots_come_and_go_beside_homes(monkeypatch):
    monkeypatch.setattr(spare, "_STEPS_BEFORE_TAKING", 2)
    rig = Rig(monkeypatch, cached=3, ram=lambda homes: homes.enough_ram, spare=20_000)
    rig.hybrid.spare.is_usable = True
    rig.step(0, 1, favourites=[6, 7, 8])
    assert not spare_experts(rig)
    rig.step(1, 1, replayed=True, favourites=[3, 4, 5])
    assert spare_experts(rig)
    rig.hybrid.cache.vacate(rig.hybrid.store.homes.lendable_bytes)
    assert spare_experts(rig)
    rig.check_cache()
    memory = rig.hybrid.spare.memory
    rig.hybrid.begin_step(False, MOST_SHORT_TOKENS + 1)
    memory.fill_(255)
    rig.step(2, 1, favourites=[3, 4, 5])
    assert (spare_experts(rig), rig.hybrid.spare.memory, memory.min()) == (0, None, 255)
    rig.check_cache()


@pytest.mark.parametrize("has_homes", [False, True])
def test_emptied_slots_get_the_most_used_experts_back(monkeypatch, has_homes):
    monkeypatch.setattr(spare, "_STEPS_BEFORE_TAKING", 6)
    ram = (lambda homes: homes.enough_ram) if has_homes else None
    rig = Rig(monkeypatch, cached=3, ram=ram, spare=20_000)
    cache, rig.hybrid.spare.is_usable = rig.hybrid.cache, True
    cache.scores[:, 4:EXPERTS] = torch.arange(4, EXPERTS, device=cache.table.device) * 10.0
    rig.hybrid.lend(rig.hybrid.store.homes.lendable_bytes).fill_(255)
    held, unused = [], cache.table[:, :4].clone()
    for _ in range(6):
        rig.hybrid.begin_step(False)
        held.append(int(cache.table.count_nonzero()))
    assert held[0] == held[2] < held[3] == held[4] < held[5]
    assert spare_experts(rig) and cache.table[:, EXPERTS - 1].all()
    assert torch.equal(cache.table[:, :4], unused)
    rig.check_cache()
    rig.step(0, 1, favourites=[6, 7, 8])


@needs_real_data
def test_a_plan_lends_what_only_a_long_chunk_needs():
    def workspace(vram, **flags):
        plan = plan_for("Qwen3.5-35B-A3B", [vram], 64, cache_lens=32768, **flags)
        return plan.workspace("cuda:0"), plan.sizes("cuda:0")["workspace"]

    parts, whole = workspace(12)
    assert whole / 2 < parts.spare <= whole - parts.short
    assert parts.short == workspace(12, chunk_size=MOST_SHORT_TOKENS)[1]
    assert workspace(80)[0].spare == workspace(12, gpu_experts=8)[0].spare == 0
