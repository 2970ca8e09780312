"""How a prompt's experts reach the GPU. test_hybrid.py checks their sums."""

import threading
import time

import pytest
import torch

from ktserve.errors import EngineError
from ktserve.experts import handoff, streaming
from ktserve.experts.rates import Rates
from tests.devices import HAS_GPU, random_floats
from tests.test_hybrid import HIDDEN, Rig

SLOW_PCIE, SLOW_CPU = Rates(1e9, 1e9, 1e6, 1e12), Rates(1e3, 1e3, 1e6, 1e8)


def run_layer(rig, layer, experts):
    ids, x = torch.tensor([[*experts, -1, -1][:3]] * 17), random_floats(0, 17, HIDDEN)
    return rig.hybrid.run(layer, *(t.to(rig.gpu.device) for t in (x, ids, torch.ones(17, 3))))


@pytest.fixture
def without_tiles(monkeypatch):
    for name in ("_list_tiles", "_run_tiles"):
        monkeypatch.setattr(streaming.SortedAssignments, name, lambda *_: None)


def test_the_experts_copied_ahead_are_those_that_prompts_use(monkeypatch, without_tiles):
    rig = Rig(monkeypatch, 0, SLOW_CPU)
    run_layer(rig, 1, [7])
    rig.hybrid.begin_step(False)
    run_layer(rig, 0, [2])
    assert [group.experts.tolist() for group in rig.hybrid.streamer._ahead] == [[7]]


def test_a_long_step_starts_copying_before_its_first_layer(monkeypatch):
    rig = Rig(monkeypatch, 0, SLOW_CPU)
    expected = run_layer(rig, 0, [7]).cpu()
    for resumed, ahead in ((True, []), (False, [[7]])):
        rig.hybrid.begin_step(False, 2000, resumed)
        assert [group.experts.tolist() for group in rig.hybrid.streamer._ahead] == ahead
    assert expected.any() and torch.equal(run_layer(rig, 0, [7]).cpu(), expected)


def test_the_cpu_gets_only_the_rows_of_a_long_step_that_it_works_on(monkeypatch):
    monkeypatch.setattr(streaming, "MOST_SHORT_TOKENS", 16)
    rig = Rig(monkeypatch, 0, Rates(1e6, 1e6, 1e6, 1e6))
    rig.step(0, 17, favourites=[0, 1])
    assert 0 < len(rig.hybrid.streamer._cpu_share._rows) < 17


def test_a_busy_cpu_gets_no_share(monkeypatch, without_tiles):
    rig = Rig(monkeypatch, 0, SLOW_PCIE)
    with rig.cpu.long_job:
        assert not run_layer(rig, 0, [0, 1, 2]).any()
    assert run_layer(rig, 2, [0, 1, 2]).any()


def test_a_short_prompt_takes_less_from_the_cache(monkeypatch, without_tiles):
    rig = Rig(monkeypatch, 3, SLOW_CPU)
    run_layer(rig, 0, [2])
    kept = int(rig.hybrid.cache.table.count_nonzero())
    monkeypatch.setattr(streaming, "MOST_SHORT_TOKENS", 16)
    rig.hybrid.begin_step(False)
    run_layer(rig, 0, [2])
    assert kept == 9 > int(rig.hybrid.cache.table.count_nonzero())


def test_a_failure_of_the_cpu_frees_the_gpu_and_fails_the_step(monkeypatch, without_tiles):
    rig = Rig(monkeypatch, 0, SLOW_PCIE)
    monkeypatch.setattr(rig.cpu, "capture", lambda _: lambda: 1 / 0)
    run_layer(rig, 0, [0, 1, 2]).cpu()
    with pytest.raises(ZeroDivisionError):
        rig.hybrid.check()


def test_a_cpu_that_never_answers_ends_the_step_with_an_error(monkeypatch, without_tiles):
    rig = Rig(monkeypatch, 0, SLOW_PCIE)
    monkeypatch.setattr(handoff, "PATIENCE_POLLS", 50)
    monkeypatch.setattr(rig.cpu, "capture", lambda _: lambda: None)
    run_layer(rig, 0, [0, 1, 2]).cpu()
    with pytest.raises(EngineError, match="stopped answering"):
        rig.hybrid.check()


def test_the_gpu_waits_only_for_a_share_that_needs_the_host_no_more(monkeypatch, without_tiles):
    rig, order = Rig(monkeypatch, 0, SLOW_PCIE), []
    share = rig.hybrid.streamer._cpu_share
    share._thread.submit(time.sleep, 0.2)
    monkeypatch.setattr(rig.cpu, "capture", lambda _: lambda: order.append("share"))
    monkeypatch.setattr(share, "_await", lambda: order.append("wait"))
    run_layer(rig, 0, [0, 1, 2])
    assert order == ["share", "wait"]


@pytest.mark.skipif(not HAS_GPU, reason="the interpreter's kernels wait on the host")
def test_the_host_goes_on_while_the_cpu_computes(monkeypatch, without_tiles):
    rig, released = Rig(monkeypatch, 0, SLOW_PCIE), threading.Event()
    expected, capture = run_layer(rig, 0, [0, 1, 2]).cpu(), rig.cpu.capture
    rig.hybrid.begin_step(False)
    rig.hybrid.streamer.balance = streaming.Balance(SLOW_PCIE)

    def capture_a_late_share(step):
        compute = capture(step)
        return lambda: (released.wait(10), compute())

    monkeypatch.setattr(rig.cpu, "capture", capture_a_late_share)
    rig.hybrid.streamer._cpu_share._out.zero_()
    got = run_layer(rig, 0, [0, 1, 2])
    assert not torch.cuda.current_stream().query()
    released.set()
    assert expected.any() and torch.equal(got.cpu(), expected)
