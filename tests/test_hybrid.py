"""Experts shared between the CPU and the GPU. Without a GPU, the interpreter takes its place."""

import ctypes
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ktserve.devices.memory import huge_pages
from ktserve.errors import EngineError
from ktserve.experts import handoff, hybrid
from ktserve.experts.disk import ExpertFiles
from ktserve.experts.homes import Homes
from ktserve.experts.rates import Rates
from ktserve.kernels import sizes
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.matrices import ExpertShape
from ktserve.kernels.references import relative_error, routed_experts
from ktserve.logs import Progress
from tests.devices import (
    HAS_GPU,
    cpu_kernels,
    gpu_kernels,
    in_a_file,
    on_a_gpu,
    random_experts,
    random_floats,
    tolerance,
)

EXPERTS, TOP_K, HIDDEN = 9, 3, 32
EVEN = Rates(cpu_alone=1e6, cpu=1e6, pcie=1e6, cpu_arithmetic=1e8)
FORMATS = [("Q8_0", "Q8_0", "Q8_0"), ("Q8_0", "Q8_0", "BF16"), ("Q8_0", "Q8_0", "Q8_0")]


class Rig:
    def __init__(self, monkeypatch, cached, rates=EVEN, level=None, ram=None, file=None, spare=0):
        """`ram` gives the RAM for experts from their Homes. With a `file`, it may be too little."""
        monkeypatch.setattr(hybrid, "measure_rates", lambda *_: rates)
        made = [random_experts(n, f, EXPERTS, HIDDEN, 32) for n, f in enumerate(FORMATS)]
        layers, self.values = zip(*made, strict=True)
        shapes = [(ExpertShape.of(stored[0]), EXPERTS) for stored in layers]
        # A ring of single experts, so that it wraps within a layer.
        monkeypatch.setattr(sizes, "_SEGMENT_BYTES", 1)
        monkeypatch.setattr(sizes, "_STAGING_BYTES", 3 * shapes[1][0].bytes)
        homes = Homes(shapes, sizes.least_expert_memory(shapes, cached), 0, cached)
        homes = dataclasses.replace(homes, cached_per_layer=None) if spare else homes
        homes = dataclasses.replace(homes, ram=ram(homes) if ram else homes.most_ram)
        self.cpu = cpu_kernels(level)
        self.bytes = [self.cpu.load_experts(stored).data for stored in layers]
        layers = in_a_file(file, layers) if file else layers
        self.gpu = gpu_kernels(self.cpu, TOP_K)
        self.hybrid = hybrid.HybridExperts(
            self.gpu, self.cpu, homes, file and ExpertFiles([file], 0), sizes.Workspace(0, spare)
        )
        for stored in layers:
            self.hybrid.store.add_layer(stored)
        self.hybrid.finish_loading(Progress())

    def step(self, seed, tokens, replayed=False, favourites=()):
        """Runs every layer on random picks, and checks each against the reference."""
        x, weights = (
            random_floats(seed, tokens, HIDDEN),
            random_floats(seed, tokens, TOP_K).sigmoid(),
        )
        logits = random_floats(seed + 1, len(FORMATS), tokens, EXPERTS)
        logits[:, :, list(favourites)] += 100
        ids = logits.topk(TOP_K).indices
        inputs = [t.to(self.gpu.device) for t in (x, ids, weights)]

        def run():
            x, ids, weights = inputs
            outs = [self.hybrid.run(n, x, ids[n].clone(), weights) for n in range(len(ids))]
            return torch.stack(outs)

        self.hybrid.begin_step(replayed)
        run = self.gpu.capture(run) if replayed else run
        outs = run().cpu()
        self.hybrid.rest()
        self.hybrid.check()
        for got, values, picks in zip(outs, self.values, ids, strict=True):
            expected = routed_experts(values.__getitem__, x, picks, weights)
            assert relative_error(got, expected) < tolerance(self.cpu, ["Q8_0"], products=3)

    def tally(self):
        kinds = ("hit", "fetched", "cpu", "traded")
        return dict(zip(kinds, self.hybrid.cache.tally.tolist(), strict=True))

    def check_cache(self):
        """The table and the slots' owners agree, and each slot holds its owner's bytes."""
        cache, owned = self.hybrid.cache, {}
        for pool in cache.pools.values():
            pairs = zip(pool.owners.tolist(), pool.addresses.tolist(), strict=True)
            owned |= {
                owner: address for owner, address in pairs if 0 <= owner < cache.table.numel()
            }
        assert owned == {n: at for n, at in enumerate(cache.table.flatten().tolist()) if at}
        for owner, address in owned.items():
            layer, expert = divmod(owner, cache.table.shape[1])
            data = self.bytes[layer][expert]
            is_spare = not 0 <= address - cache.memory.data_ptr() < len(cache.memory)
            memory = self.hybrid.spare.memory if is_spare else cache.memory
            assert torch.equal(memory[address - memory.data_ptr() :][: len(data)].cpu(), data)
        store = self.hybrid.store
        for layer, in_vram in enumerate(cache.table[:, :EXPERTS].cpu().numpy()):
            slots = store.slots(layer)
            assert store.homes.uses_disk or ((slots >= 0) | (in_vram != 0)).all()
            for expert, data in enumerate(self.bytes[layer]):
                if slots[expert] >= 0:
                    [run] = store.runs(slots[[expert]], len(data))
                    assert ctypes.string_at(*run) == data.numpy().tobytes()


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("level", native.usable_levels()[1 if HAS_GPU else -1 :])
def test_hits_fetches_and_the_cpu_add_up(monkeypatch, level, replayed):
    rig = Rig(monkeypatch, cached=3, level=level)
    rig.step(0, 3, replayed)
    assert [kind for kind, count in rig.tally().items() if not count] == ["traded"]
    rig.check_cache()


def test_the_cache_stays_whole_while_prompts_borrow_from_it(monkeypatch):
    rig = Rig(monkeypatch, cached=3)
    for seed, tokens in enumerate([1, 20, 2, 1, 60, 17, 1]):
        rig.step(seed, tokens, replayed=tokens == 1)
        rig.check_cache()


@pytest.mark.parametrize("pcie", [1e3, 1e6, 1e12])
@pytest.mark.parametrize("cached", [0, EXPERTS])
def test_any_split_gives_the_same_result(monkeypatch, cached, pcie):
    rig = Rig(monkeypatch, cached, Rates(1e6, 1e6, pcie, 1e8))
    assert rig.hybrid.store.homes.all_in_vram == bool(cached)
    rig.step(0, 1, replayed=True)
    rig.step(1, 24)


# The interpreter is slow, and only a real GPU has races.
TRAFFIC = [1, 17, 1] + [1, 3, 1, 60, 2, 1, 16, 1, 1] * 20 * HAS_GPU


def churn(monkeypatch, **options):
    # So that homes are taken even before empty slots.
    monkeypatch.setattr(handoff, "HOME_MARGIN", -1.5)
    rig = Rig(monkeypatch, cached=4, **options)
    for seed, tokens in enumerate(TRAFFIC):
        rig.step(seed, tokens, replayed=tokens <= 16 and seed % 2 == 0)
        rig.check_cache()
    return rig


def test_experts_trade_places_when_ram_has_no_copies(monkeypatch):
    rig = churn(monkeypatch, ram=lambda homes: homes.enough_ram)
    homes = rig.hybrid.store.homes
    assert homes.ram_used + homes.bytes_only_in_vram == homes.total > homes.ram_used
    assert rig.tally()["traded"]


@pytest.mark.parametrize("share", [0.6, *on_a_gpu(0.0)])
def test_all_three_tiers_at_once(monkeypatch, tmp_path, share):
    def ram(homes):
        return homes.least_ram + int(share * (homes.enough_ram - homes.least_ram))

    rig = churn(monkeypatch, ram=ram, file=tmp_path / "weights")
    assert rig.hybrid.store.native.bytes_read() and rig.tally()["hit"]
    assert rig.tally()["traded"] or not share


def test_a_changed_file_fails_a_replayed_step_by_name(monkeypatch, tmp_path):
    rig = Rig(monkeypatch, 0, ram=lambda homes: homes.least_ram, file=tmp_path / "weights")
    os.truncate(tmp_path / "weights", 0)
    with pytest.raises(EngineError, match=f"{tmp_path}/weights has changed"):
        rig.step(0, 1, replayed=True)


def test_memory_that_cannot_be_pinned_still_serves(monkeypatch, caplog):
    pin, pieces = hybrid.pin, []

    def pin_the_first(piece, *arguments):
        pieces.append(len(piece))
        if len(pieces) > 1:
            raise MemoryError("out of memory")
        return pin(piece, *arguments)

    monkeypatch.setattr(hybrid, "pin", pin_the_first)
    churn(monkeypatch, ram=lambda homes: homes.enough_ram)
    assert len(pieces) == len(FORMATS)
    assert "CUDA refused to pin" in caplog.text


def test_kernels_read_pinned_memory_at_the_address_that_cuda_gives(monkeypatch):
    pin, doubles = hybrid.pin, []

    def pin_elsewhere(piece, *arguments):
        doubles.append(huge_pages(piece.nbytes).view(piece.shape).copy_(piece))
        piece.zero_()
        return pin(doubles[-1], *arguments)

    monkeypatch.setattr(hybrid, "pin", pin_elsewhere)
    rig = Rig(monkeypatch, cached=0, rates=Rates(1e3, 1e3, 1e12, 1e8))
    rig.step(0, 1)
    assert rig.tally()["fetched"] == TOP_K * len(FORMATS)


def test_the_cache_keeps_favourites_through_passing_visitors(monkeypatch):
    rig = Rig(monkeypatch, cached=2, rates=Rates(1e6, 1e6, 1e12, 1e8))
    assert not rig.hybrid.cache.table[:, [7, 8]].any()
    for seed in range(5):
        rig.step(seed, 1, favourites=[7, 8])
    rig.step(9, 1, favourites=[3, 4, 5])
    assert rig.hybrid.cache.table[:, [7, 8]].all()


def test_a_cpu_that_never_answers_ends_the_step_with_an_error(monkeypatch):
    monkeypatch.setattr(handoff, "PATIENCE_POLLS", 50)
    monkeypatch.setattr(handoff.Handoff, "set_open", lambda *_: None)
    with pytest.raises(EngineError, match="stopped answering"):
        Rig(monkeypatch, cached=0).step(0, 1, replayed=True)


def test_pcie_gets_a_share_only_where_the_total_rises():
    server = Rates(cpu_alone=80e9, cpu=66e9, pcie=42e9, cpu_arithmetic=1e12)
    one_lane = Rates(cpu_alone=80e9, cpu=78e9, pcie=2e9, cpu_arithmetic=1e12)
    assert server.fetch_count(3_000_000, 8, most=32) == 3
    assert server.fetch_count(3_000_000, 80, most=5) == 5
    assert one_lane.fetch_count(3_000_000, 8, most=32) == 0


SLOW_READS = """
#include <sys/syscall.h>
#include <unistd.h>
#include <atomic>
std::atomic<bool> has_waited;
extern "C" ssize_t pread(int file, void* to, size_t size, off_t at) {
  if (access("slow", F_OK) == 0 && !has_waited.exchange(true)) sleep(5);
  return syscall(SYS_pread64, file, to, size, at);
}
"""


def step_on_a_slow_disk():
    handoff.PATIENCE_POLLS = 500_000 if HAS_GPU else 1000
    rig = Rig(pytest.MonkeyPatch(), 0, ram=lambda homes: homes.least_ram, file=Path("weights"))
    Path("slow").touch()
    rig.step(0, 1, replayed=True)
    assert rig.hybrid.store.native.seconds_waited() > 2


def test_a_slow_disk_outlasts_the_gpus_patience(tmp_path):
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "slow.so"]
    subprocess.run(build, input=SLOW_READS, text=True, check=True)
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    changes = {"LD_PRELOAD": f"{tmp_path}/slow.so", "PYTHONPATH": os.pathsep.join(folders)}
    step = [sys.executable, "-c", f"import {__name__} as test; test.step_on_a_slow_disk()"]
    subprocess.run(step, cwd=tmp_path, env=os.environ | changes, check=True)
