"""Kernels for tests. Without a GPU, its kernels run in Triton's interpreter on CPU tensors."""

import dataclasses
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from benchmarks.blocks import dequantise, random_rows
from ktserve.devices import cuda
from ktserve.devices.cpu import CpuDevice
from ktserve.devices.cuda import CudaDevice
from ktserve.devices.piecewise import PaddedRun
from ktserve.engine import engine
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.sizes import GpuSizes
from ktserve.planning.machine import Gpu, Machine, probe
from ktserve.weights.tensors import StoredExpert, StoredTensor

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def on_a_gpu(*values):
    """Parameters that show as skipped without one."""
    return [pytest.param(value, marks=needs_gpu) for value in values]


class InterpretedGpu(CudaDevice):
    """A replay runs the step again, with the polled hand-off that a graph would use."""

    def __init__(self, _device, cpu, sizes):
        super().__init__(torch.device("cpu"), cpu, sizes)

    def capture(self, step):
        def replay():
            self.is_capturing = True
            try:
                return step()
            finally:
                self.is_capturing = False

        return replay

    def capture_piecewise(self, step, size, trial):
        def replay(batch):
            self._run_handled(step, size, PaddedRun(batch, size))

        replay(trial)
        return replay


class TimedEvent(torch.cpu.Event):
    """torch's stand-in for a GPU's event keeps no time."""

    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


def _allow_loops_over_loaded_bounds():
    """Triton 3.6 calls int() on arrays of one element, which NumPy 2.4 no longer allows."""
    patch = interpreter._patch_lang_tensor

    def patch_more(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_more


def _patch_the_language_once_a_launch():
    """The interpreter does it again for every call of a helper, which is most of its time."""
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_quickly(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_quickly


def _skip_checks_that_nothing_reads():
    """Outside its debug mode, it tests every integer sum for overflow and drops the result."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


torch.cpu.Event = TimedEvent
_skip_checks_that_nothing_reads()
_allow_loops_over_loaded_bounds()
_patch_the_language_once_a_launch()


def cpu_kernels(level=None, threads=2, **options):
    return CpuDevice(level or native.usable_levels()[-1], [-1] * threads, 256 << 20, **options)


def gpu_kernels(cpu=None, top_k=2):
    sizes = GpuSizes(8 << 30, 64 << 20, 4, top_k)
    kind = CudaDevice if HAS_GPU else InterpretedGpu
    return kind(torch.device("cuda:0"), cpu or cpu_kernels(), sizes)


def machine(gpus, gpu_bytes=24 << 30, ram=2 << 40):
    return Machine("portable", [[0]], 1, ram, [Gpu("", gpu_bytes)] * gpus)


def use_device(monkeypatch, name):
    """Makes engines run on "gpu", or on the CPU alone at the level `name` ("cpu" for the best)."""
    machine = probe()
    if name != "gpu":
        level = machine.isa if name == "cpu" else name
        machine = dataclasses.replace(machine, isa=level, gpus=[])
    elif not HAS_GPU:
        machine = dataclasses.replace(machine, gpus=[Gpu("interpreter", 4 << 30)])
        monkeypatch.setattr(cuda, "CudaDevice", InterpretedGpu)
    monkeypatch.setattr(engine, "probe", lambda with_gpus: machine)


def random_matrix(seed, format_name, rows, columns):
    """A stored tensor, and its values as the gguf package reads them."""
    blocks = random_rows(np.random.default_rng(seed), format_name, rows, columns, columns**-0.5)
    stored = StoredTensor("random", Path("random"), format_name, (rows, columns), blocks)
    return stored, torch.from_numpy(dequantise(blocks, format_name))


def random_experts(seed, formats, count, hidden, inner):
    """Stored experts, and the values of each one's gate, up and down."""
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    pairs = [
        [random_matrix((seed, expert, n), formats[n], *shapes[n]) for n in range(3)]
        for expert in range(count)
    ]
    stored = [StoredExpert(*(tensor for tensor, _ in three)) for three in pairs]
    return stored, [[values for _, values in three] for three in pairs]


def in_a_file(file, layers):
    """The same layers of experts, mapped from a file in which no tensor is aligned."""
    tensors = [tensor for experts in layers for expert in experts for tensor in expert]
    file.write_bytes(b"".join(b"pad" + tensor.mapped.tobytes() for tensor in tensors))
    whole, mapped, end = np.memmap(file, mode="r"), {}, 0
    for tensor in tensors:
        start, end = end + 3, end + 3 + tensor.mapped.nbytes
        rows = whole[start:end].reshape(tensor.rows, -1)
        mapped[tensor] = dataclasses.replace(tensor, file=file, mapped=rows)
    return [[StoredExpert(*map(mapped.get, expert)) for expert in experts] for experts in layers]


def random_floats(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def tolerance(kernels, formats, products=1):
    """The error that rounding the *inputs* of each product may cause. Weights are read exactly.

    Bytes are off by 0.7% of a normal vector's length, and bfloat16 by 0.2%. A GPU rounds both
    operands of its tile products, to 10 bits for F16 and F32 and to bfloat16 otherwise.
    """
    if isinstance(kernels, CudaDevice):
        return products * (6e-3 if HAS_GPU else 2e-5)
    if set(formats) <= {"F32", "F16"}:
        return products * 1e-5
    return products * (
        4e-3 if set(formats) <= {"F32", "F16", "BF16", "FP8_128", "FP8_32"} else 1.5e-2
    )
