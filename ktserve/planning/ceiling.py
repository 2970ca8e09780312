"""The fastest that a plan can go: every byte that a token needs, read once at full rate."""

import time
from collections import Counter
from typing import NamedTuple

import torch

from ktserve.devices.cpu import CpuDevice
from ktserve.devices.memory import huge_pages
from ktserve.experts.disk import measure_disk
from ktserve.kernels.matrices import ExpertShape, MatrixShape
from ktserve.operators import Embedding, Experts
from ktserve.operators.base import KernelOperator
from ktserve.operators.looped_experts import LoopedExperts
from ktserve.planning.machine import Machine
from ktserve.planning.plan import Plan

# Several times the largest L3 cache.
_MEASURED_BYTES = 1 << 30
# Of an NVMe drive, where none can be measured.
ASSUMED_DISK_RATE = 3e9


class Ceiling(NamedTuple):
    seconds: dict[str, float]  # For one token, by what is being read.

    @property
    def tokens_per_second(self) -> float:
        return 1 / sum(self.seconds.values())

    @property
    def limit(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)


def measure_ram(machine: Machine, threads: int | None = None) -> float:
    """Bytes a second, read as the expert kernels read."""
    cpus, nodes = machine.threads(threads)
    context = CpuDevice(machine.isa, cpus, 0, nodes=nodes).context
    memory = huge_pages(min(_MEASURED_BYTES, machine.free_ram // 4)).fill_(1)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        context.read_memory(memory.data_ptr(), len(memory))
        times.append(time.perf_counter() - start)
    return len(memory) / min(times)


def measure_copies(source: torch.Tensor, target: torch.Tensor) -> float:
    """Bytes a second, into a GPU."""
    times = []
    for _ in range(4):
        torch.cuda.synchronize(target.device)
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(target.device)
        times.append(time.perf_counter() - start)
    return source.nbytes / min(times)


def measure_gpu(index: int) -> tuple[float, float]:
    """The rates of VRAM and of PCIe."""
    pinned = torch.zeros(128 << 20, dtype=torch.uint8, pin_memory=True)
    first, second = (torch.empty_like(pinned, device=f"cuda:{index}") for _ in range(2))
    return 2 * measure_copies(first, second), measure_copies(pinned, first)


def cached_share(plan: Plan, device: str) -> float:
    """Of the experts that a GPU shares with the CPU. It is the hit rate if routing is uniform."""
    homes = plan.homes.get(device)
    return (homes.bytes_in_vram + plan.workspace(device).spare) / homes.total if homes else 0.0


def decode_ceiling(
    plan: Plan, ram_rate: float, vram_rate: float, disk_rate: float | None = None
) -> Ceiling:
    """For one stream with a short context, and uniform routing."""
    sizes, shares = Counter[str](), {device: cached_share(plan, device) for device in plan.homes}
    for module in plan.meta_model.operators(KernelOperator):
        if isinstance(module, Embedding):
            continue
        is_experts = isinstance(module, Experts)
        if is_experts:
            size = ExpertShape.of(module.stored_experts[0]).bytes
            size *= plan.meta_model.config.num_experts_per_tok
        else:
            size = sum(MatrixShape.of(tensor).bytes for tensor in module.matrices())
        if isinstance(module, LoopedExperts):
            size = size * plan.meta_model.config.num_experts_per_tok // module.num_experts
        if module.generate_device != "cpu":
            sizes["reading VRAM"] += size
        elif not is_experts:
            sizes["reading dense weights from RAM"] += size
        else:
            homes = plan.homes[module.step_device]
            cached = int(size * shares[module.step_device])
            sizes["reading VRAM"] += cached
            sizes["reading experts from RAM"] += size - cached
            sizes["reading experts from disk"] += size * homes.bytes_on_disk // homes.total
    rates = {"VRAM": vram_rate, "RAM": ram_rate, "disk": disk_rate or ASSUMED_DISK_RATE}
    return Ceiling({what: size / rates[what.split()[-1]] for what, size in sizes.items() if size})


def disk_rate(plan: Plan) -> float | None:
    """Of the disk that holds the model, if experts are read from it and the files are here."""
    paths = plan.meta_model.checkpoint.paths
    if not (plan.bytes_on_disk and paths):
        return None
    return measure_disk(max(paths, key=lambda path: path.stat().st_size))
