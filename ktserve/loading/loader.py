"""Carries out a plan: allocates each device's memory and reads the weights into it."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ktserve.devices.cpu import CpuDevice
from ktserve.devices.interface import Device
from ktserve.errors import KtserveError, StartupError, one_line
from ktserve.experts.disk import ExpertFiles, is_read_in_place
from ktserve.experts.homes import Homes
from ktserve.experts.store import ExpertStore
from ktserve.kernels.matrices import ExpertShape
from ktserve.kernels.sizes import GpuSizes, Workspace, short_step_sizes
from ktserve.logs import Progress, gibibytes, log
from ktserve.operators import Experts, SandwichTrunk, Trunk
from ktserve.operators.base import KernelOperator
from ktserve.operators.rotary import layer_types, rotary_angles
from ktserve.operators.runtime import Runtime
from ktserve.operators.transfers import convert_around
from ktserve.planning.budgets import stock_dtype, stock_parameters
from ktserve.planning.plan import Plan
from ktserve.rules.layer_split import is_after_layers
from ktserve.rules.rewrite import Placement
from ktserve.settings import KV_CACHE_BITS

if TYPE_CHECKING:
    from ktserve.devices.cuda import CudaDevice
    from ktserve.experts.hybrid import HybridExperts


class Stage(NamedTuple):
    """Consecutive units of the trunk that run on one device. The head is one more unit."""

    kernels: Device
    units: range


@dataclass(frozen=True, eq=False)
class LoadedModel:
    plan: Plan
    runtime: Runtime
    trunk: Any
    head: nn.Module
    kernels: Device  # Of the device where a step begins.
    stages: list[Stage]  # Empty if a step cannot be replayed.


def load_model(plan: Plan, progress: Progress, owns_thread: bool) -> LoadedModel:
    """With `owns_thread`, it also chooses the CPUs that the calling thread runs on."""
    # torch's own threads would compete with the pool for its cores.
    torch.set_num_threads(1)
    meta_model = plan.meta_model
    called = [placement for placement in meta_model.all_placements if placement.is_called]
    devices = {placement.step_device for placement in called}
    runtime = _make_runtime(plan)
    if owns_thread:
        _join_the_first_node(plan, avoided=[])
    progress.begin("loading weights", sum(map(_stored_bytes, called)))
    with ThreadPoolExecutor(1) as meanwhile:
        # Whatever stops this also stops the first real kernel, which then reports it.
        meanwhile.map(_start_triton, runtime.gpus.values())
        for placement in called:
            _load(placement, plan, runtime, split=len(devices) > 1)
            progress.advance(_stored_bytes(placement))
    if owns_thread:
        _join_the_first_node(plan, avoided=plan.threads.cpus[1:])
    for hybrid in runtime.hybrids.values():
        hybrid.finish_loading(progress)

    if stock := [placement.path for placement in called if stock_parameters(placement)]:
        log.warning(
            "%s and %d more modules run in plain torch on expanded weights, which is slow",
            stock[0],
            len(stock) - 1,
        )
    called = [placement for placement in meta_model.placements if placement.is_called]
    if isinstance(trunk := meta_model.model.model, SandwichTrunk):
        head = next(p for p in called if p.path == "lm_head")
        trunk.cap_logits(head.module, runtime.kernels(head.step_device))
    first = next(p for p in called if p.path == "model.embed_tokens")
    return LoadedModel(
        plan,
        runtime,
        trunk=trunk,
        head=meta_model.model.lm_head,
        kernels=runtime.kernels(first.step_device),
        stages=_find_stages(called, runtime, meta_model.config.num_hidden_layers),
    )


def _find_stages(called: list[Placement], runtime: Runtime, layers: int) -> list[Stage]:
    units = {"model.embed_tokens": 0, "lm_head": layers + 2}
    units = {p.path: layers + 1 for p in called if is_after_layers(p.path)} | units
    devices: dict[int, str] = {}
    for placement in called:
        if not getattr(type(placement.module), "replayable", False):
            log.warning(
                "Decode runs eagerly, which is slower: %s is not replayable", placement.path
            )
            return []
    for placement in called:
        path, device = placement.path, placement.step_device
        if path == "model":
            continue
        unit = units[path] if path in units else int(path.split(".")[2]) + 1
        if devices.setdefault(unit, device) != device:
            log.warning(
                "Decode runs eagerly, which is slower: %s is on %s, and its layer on %s",
                *(path, device, devices[unit]),
            )
            return []
    runs = [(d, list(run)) for d, run in itertools.groupby(sorted(devices), devices.__getitem__)]
    return [Stage(runtime.kernels(device), range(run[0], run[-1] + 1)) for device, run in runs]


def _make_runtime(plan: Plan) -> Runtime:
    (cpus, nodes), own = plan.threads, plan.homes.get("cpu")
    in_arena = plan.budgets["cpu"].matrices + (own.total if own and not own.uses_disk else 0)
    # A page cache that is kept speeds up the next start, but it crowds a node or a small machine.
    releases_pages = nodes > 1 or plan.machine.free_ram < 2 * plan.weight_bytes
    cpu = CpuDevice(plan.machine.isa, cpus, in_arena, releases_pages, nodes)
    if nodes > 1:
        _bind_memory(plan, cpu)
    files = _open_expert_files(plan) if plan.bytes_on_disk else None
    store = ExpertStore(cpu, own, files, None) if own and own.uses_disk else None
    gpus = {name: _open_gpu(name, plan, cpu) for name in plan.budgets if name != "cpu"}
    rotary = plan.meta_model.model.model.rotary_emb
    table = partial(rotary_angles, rotary, plan.meta_model.config, plan.scratch_angles.stop)
    by_type = {kind: table(kind) for kind in layer_types(rotary)}
    angles = next(iter(by_type.values())) if by_type else table()
    bits = KV_CACHE_BITS[plan.settings.kv_cache_dtype]
    hybrids = {
        name: _share_experts(gpu, cpu, plan.homes[name], files, plan.workspace(name))
        for name, gpu in gpus.items()
        if name in plan.homes
    }
    return Runtime(
        cpu, gpus, hybrids, store, plan.pool_pages, bits, plan.state_slots, angles, by_type
    )


def _bind_memory(plan: Plan, cpu: CpuDevice) -> None:
    """A node that is bound and runs out has the process killed, so each must have room."""
    machine, share = plan.machine, plan.sizes("cpu")["weights"] // plan.threads.nodes
    nodes = {machine.node_of.get(each, 0) for each in plan.threads.cpus}
    if small := [node for node in nodes if machine.node_ram.get(node, 0) < 1.05 * share]:
        reason = f"node {small[0]} lacks room for its {gibibytes(share)}"
    elif not cpu.context.bind_memory():
        reason = "the system forbids it (a container needs --cap-add SYS_NICE)"
    else:
        return
    log.warning("Weights are not bound to their NUMA nodes, which may be slower: %s", reason)


def _open_expert_files(plan: Plan) -> ExpertFiles:
    converted = 0
    for layer in plan.meta_model.operators(Experts, with_head=True):
        experts, homes = layer.stored_experts, plan.homes.get(layer.step_device)
        is_stored = layer.generate_device == "cpu" and homes and homes.uses_disk
        if is_stored and not is_read_in_place(experts):
            converted += ExpertShape.of(experts[0]).bytes * len(experts)
    head = plan.meta_model.speculation.head
    paths = {*plan.meta_model.checkpoint.paths, *(head.checkpoint.paths if head else ())}
    return ExpertFiles(paths, converted)


def _join_the_first_node(plan: Plan, avoided: list[int]) -> None:
    """This thread leads the pool, and drives the GPU."""
    leader, node_of = plan.threads.cpus[0], plan.machine.node_of
    if leader >= 0 and (len(plan.budgets) > 1 or plan.threads.nodes > 1):
        free = {cpu for core in plan.machine.cores for cpu in core} - set(avoided)
        os.sched_setaffinity(0, {cpu for cpu in free if node_of.get(cpu) == node_of.get(leader)})


def _open_gpu(name: str, plan: Plan, cpu: CpuDevice) -> "CudaDevice":
    # Imported late, as torch's CPU builds come without Triton.
    from ktserve.devices.cuda import CudaDevice
    from ktserve.kernels.gpu.gemm.timing import choose_tiles

    budget = plan.budgets[name]
    sizes = GpuSizes(
        limit=budget.limit,
        matrices=budget.matrices,
        decode_tokens=max([plan.sequences, *short_step_sizes(plan.chunk_tokens)]),
        top_k=getattr(plan.meta_model.config, "num_experts_per_tok", None) or 1,
    )
    gpu = CudaDevice(torch.device(name), cpu, sizes)
    gpu.as_current(choose_tiles)(gpu.device)
    if plan.settings.attention_backend == "flashinfer":
        gpu.use_flashinfer()
    return gpu


def _start_triton(gpu: "CudaDevice") -> None:
    from ktserve.kernels.gpu.first_launch import start_triton

    if gpu.device.type == "cuda":
        start_triton(gpu.device)


def _share_experts(
    gpu: "CudaDevice", cpu: CpuDevice, homes: Homes, files: ExpertFiles | None, workspace: Workspace
) -> "HybridExperts":
    from ktserve.experts.hybrid import HybridExperts

    return HybridExperts(gpu, cpu, homes, files, workspace)


def _stored_bytes(placement: Placement) -> int:
    if isinstance(placement.module, KernelOperator):
        return sum(tensor.mapped.nbytes for tensor in placement.module.matrices())
    return sum(parameter.numel() for parameter in stock_parameters(placement).values())


def _load(placement: Placement, plan: Plan, runtime: Runtime, split: bool) -> None:
    module, checkpoint = placement.module, plan.meta_model.checkpoint
    device, dtype = runtime.kernels(placement.step_device).device, torch.float32
    if isinstance(module, KernelOperator):
        module.attach(runtime)
    elif names := list(stock_parameters(placement)):
        dtype = stock_dtype(checkpoint, names)
        for name in names:
            value = torch.from_numpy(checkpoint.read(name)).to(device, dtype)
            leaf = name.rpartition(".")[2]
            is_buffer = leaf in placement.original._buffers
            setattr(placement.original, leaf, value if is_buffer else nn.Parameter(value, False))
    if not isinstance(module, Trunk) and (split or not isinstance(module, KernelOperator)):
        convert_around(module, device, dtype)
    if module is not placement.original and (load := getattr(type(module), "load", None)):
        try:
            load(module)
        except KtserveError:
            raise
        # The class may be the user's, and raise anything.
        except Exception as error:
            raise StartupError(
                f"{type(module).__name__}.load() failed for {placement.path}: {one_line(error)}"
            ) from error
