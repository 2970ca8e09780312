"""What this machine offers: cores, RAM and GPUs."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ktserve.errors import StartupError, one_line
from ktserve.kernels.cpu.extension import choose_isa
from ktserve.logs import log
from ktserve.planning.driver import driver_version

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_NODES = Path("/sys/devices/system/node")
_TOPOLOGY = Path("/sys/devices/system/cpu")
_TORCH_BUILDS = (
    "install torch's cu130 build from driver 580 on; below that, its cu126 build, or for an RTX 50 "
    "torch 2.11's cu128 build"
)


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    total_bytes: int = 0


class Threads(NamedTuple):
    cpus: list[int]  # For each thread of the pool, the CPU to pin it to, or -1.
    nodes: int


@dataclass(frozen=True)
class Machine:
    isa: str
    cores: list[list[int]]  # The CPUs that this process may use, by physical core.
    cpu_quota: float
    free_ram: int
    gpus: list[Gpu]
    node_of: dict[int, int] = field(default_factory=dict)  # By CPU; 0 where unknown.
    node_ram: dict[int, int] = field(default_factory=dict)

    def threads(self, wanted: int | None, pools: int | None = None) -> Threads:
        # Every core comes before any core's second thread.
        cpus = [core[n] for n in range(8) for core in self.cores if n < len(core)]
        most = max(1, int(min(len(cpus), self.cpu_quota)))
        if wanted is None:
            # The thread that drives the GPU needs a CPU too.
            wanted = max(1, min(len(self.cores), most - bool(self.gpus)))
        elif wanted > most:
            log.warning("%d threads were asked for, but only %d can run: using those", wanted, most)
            wanted = most
        ids = sorted({self.node_of.get(cpu, 0) for cpu in cpus})
        nodes = [[cpu for cpu in cpus if self.node_of.get(cpu, 0) == node] for node in ids]
        count = min(pools or len(nodes), len(nodes), wanted)
        if pools and pools > count:
            log.warning(
                "%d NUMA pools were asked for, but only %d can run: using those", pools, count
            )
        if count > 1:
            each = min(wanted // count, *map(len, nodes[:count]))
            if each * count < wanted:
                log.info("Using %d threads, so that every NUMA node has as many", each * count)
            return Threads([cpu for node in nodes[:count] for cpu in node[:each]], count)
        # A small pool is left free to move, or two servers on one machine would share its cores.
        return Threads([-1] * wanted if 2 * wanted <= len(self.cores) else cpus[:wanted], 1)


def probe(with_gpus: bool = True) -> Machine:
    gpus = find_gpus() if with_gpus else []
    return Machine(choose_isa(), _cores(), _cpu_quota(), _free_ram(), gpus, _nodes(), _node_ram())


def _nodes() -> dict[int, int]:
    links = _TOPOLOGY.glob("cpu[0-9]*/node[0-9]*")
    return {int(link.parent.name[3:]): int(link.name[4:]) for link in links}


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _cores() -> list[list[int]]:
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _words(_TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault("".join(siblings) or str(cpu), []).append(cpu)
    return list(cores.values())


def _cgroups(controller: str = "") -> list[Path]:
    """The process's own group and every one above it, as each may set a limit.

    Version 1 has a tree for each `controller`.
    """
    lines = (line.split(":", 2) for line in _words(_OWN_CGROUPS))
    own = Path(next((each[-1].lstrip("/") for each in lines if each[1:-1] == [controller]), ""))
    return [_CGROUP / controller / group for group in (own, *own.parents)]


def _cpu_quota() -> float:
    limits = [_words(group / "cpu.max") for group in _cgroups()]
    limits.append([w for n in ("quota", "period") for w in _words(_CGROUP / f"cpu/cpu.cfs_{n}_us")])
    quotas = (int(pair[0]) / int(pair[1]) for pair in limits if pair and pair[0].isdigit())
    return min(quotas, default=math.inf)


def _left_in_cgroup(group: Path, limit: str, usage: str, prefix: str) -> float:
    """The page cache counts as free, as the kernel drops it when asked for more."""
    most, used, stat = (_words(group / f"memory.{name}") for name in (limit, usage, "stat"))
    if not (most and most[0].isdigit()):
        return math.inf
    counts = dict(zip(stat[::2], stat[1::2], strict=False))
    cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return int(most[0]) - max(0, int(used[0] if used else 0) - cached)


def _free_ram() -> int:
    left = [_left_in_cgroup(g, most, "current", "") for g in _cgroups() for most in ("max", "high")]
    left += [
        _left_in_cgroup(g, "limit_in_bytes", "usage_in_bytes", "total_") for g in _cgroups("memory")
    ]
    return max(0, int(min(psutil.virtual_memory().available, *left)))


def _node_ram() -> dict[int, int]:
    """Each NUMA node's RAM that is free or only caches files."""
    sizes = {}
    for file in _NODES.glob("node[0-9]*/meminfo"):
        words = _words(file)
        kinds = ("MemFree:", "Active(file):", "Inactive(file):")
        free = (int(words[words.index(kind) + 1]) << 10 for kind in kinds if kind in words)
        sizes[int(file.parent.name[4:])] = sum(free)
    return sizes


def find_gpus() -> list[Gpu]:
    """It starts CUDA on each."""
    way_out = "or give --device cpu"
    if not torch.cuda.is_available():
        if driver := driver_version():
            build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "a CPU build"
            raise StartupError(
                f"there is an NVIDIA GPU (driver {driver}), but torch {torch.__version__} "
                f"({build}) cannot use it; {_TORCH_BUILDS}, {way_out}"
            )
        return []
    gpus = []
    for index in range(torch.cuda.device_count()):
        found = torch.cuda.get_device_properties(index)
        if found.major < 8:
            raise StartupError(
                f"cuda:{index} ({found.name}) has compute capability {found.major}.{found.minor}, "
                f"below 8.0; leave it out of CUDA_VISIBLE_DEVICES, {way_out}"
            )
        try:
            torch.ones(1, device=f"cuda:{index}").add_(1).item()
            gpus.append(Gpu(found.name, *torch.cuda.mem_get_info(index)))
        except RuntimeError as error:
            raise StartupError(
                f"torch cannot run on cuda:{index} ({found.name}): {one_line(error)}; "
                f"{_TORCH_BUILDS}, {way_out}"
            ) from error
    return gpus
