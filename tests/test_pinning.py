"""Memory that an earlier engine pinned is released, whenever that engine is collected."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from ktserve.devices import pinning
from ktserve.devices.memory import huge_pages
from tests.devices import gpu_kernels, needs_gpu


class Engine:
    """Only a collection frees it."""

    def __init__(self, memory, device):
        self.itself = self
        pinning.pin(memory, self, device)


@needs_gpu
@pytest.mark.parametrize("piecewise", [False, True])
def test_an_engine_that_becomes_garbage_during_a_capture(piecewise):
    gpu, memory = gpu_kernels(), huge_pages(1 << 20)
    count, engines = gpu.zeros([1], torch.int32), []

    def step(*_):
        if torch.cuda.is_current_stream_capturing():
            engines.clear()
            assert len([[] for _ in range(10_000)])  # Enough to start a collection.
        else:
            gc.collect()
            engines.append(Engine(memory, gpu.device))
        return count.add_(1)

    if piecewise:
        gpu.capture_piecewise(step, 1, None)(None)
    else:
        gpu.capture(step)()
    assert count.item() == 2
    gc.collect()
    assert not memory.is_pinned()


@pytest.mark.parametrize("error", [0, 900])
def test_memory_that_stays_pinned_is_never_freed(monkeypatch, error):
    runtime = SimpleNamespace(cudaHostUnregister=lambda _: error)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(pinning, "_still_pinned", [])
    left = weakref.ref(memory := huge_pages(1))
    pinning._unpin(memory)
    del memory
    assert (left() is not None) == bool(error)
