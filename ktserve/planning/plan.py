"""What goes on each device and what it costs. Whatever cannot fit is refused here."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch

from ktserve.errors import StartupError
from ktserve.kernels.matrices import ExpertShape, MatrixShape, round_up
from ktserve.kernels.staging import HEAD_ROWS, least_expert_memory
from ktserve.logs import gigabytes, log
from ktserve.operators import Experts, GroupedQueryAttention
from ktserve.operators.base import KernelOperator
from ktserve.planning.blueprint import Blueprint
from ktserve.planning.machine import Machine, Threads
from ktserve.rules.rewrite import Placement
from ktserve.settings import PAGE_TOKENS, Settings
from ktserve.weights.checkpoint import Checkpoint
from ktserve.weights.tensors import StoredTensor

# Left for the CUDA context, loaded kernels and graphs, and for the interpreter on the host.
GPU_RESERVE = 600_000_000
_HOST_RESERVE = 1_000_000_000
_MOST_DEFAULT_KV_TOKENS = 65536


@dataclass
class Budget:
    """Bytes on one device."""

    limit: int
    matrices: int = 0
    other_weights: int = 0
    workspace: int = 0
    kv_per_token: int = 0
    # For a GPU: the shape and expert count of each layer in RAM that it works on.
    shared_layers: list[tuple[ExpertShape, int]] = field(default_factory=list)
    expert_memory: int = 0

    @property
    def spare(self) -> int:
        taken = self.matrices + self.other_weights + self.workspace + self.expert_memory
        return self.limit - taken


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    machine: Machine
    blueprint: Blueprint
    budgets: dict[str, Budget]
    threads: Threads
    map_experts: bool
    kv_pages: int
    context_tokens: int
    chunk_tokens: int


def stock_dtype(checkpoint: Checkpoint, parameters: list[str]) -> torch.dtype:
    """What a module without our kernels computes in: the narrowest type that holds its weights."""
    formats = {checkpoint.format_name(name) for name in parameters}
    return torch.bfloat16 if formats == {"BF16"} else torch.float32


def stock_parameters(placement: Placement) -> dict[str, torch.nn.Parameter]:
    """The parameters that have to be expanded because no kernel operator holds them."""
    if isinstance(placement.module, KernelOperator):
        return {}
    return dict(placement.original.named_parameters(placement.path, recurse=False))


def make_plan(settings: Settings, machine: Machine, blueprint: Blueprint) -> Plan:
    budgets, experts_in_ram = _count_weights(settings, machine, blueprint)
    on_gpu = len(budgets) > 1
    if not machine.gpus:
        log.info("No GPU: everything runs on the CPU")
    host = budgets["cpu"]
    map_experts = host.spare < 0 < experts_in_ram and _can_map_experts(blueprint)
    if map_experts:
        log.warning(
            "The weights (%s) do not fit in RAM (%s free): experts stay mapped from their files "
            "and run on the CPU alone, which is slower",
            gigabytes(host.matrices + host.other_weights),
            gigabytes(machine.free_ram),
        )
        host.matrices -= experts_in_ram
    for budget in budgets.values():
        if budget.shared_layers and not map_experts:
            budget.expert_memory = least_expert_memory(budget.shared_layers)

    chunk = _fit_chunk(
        settings, blueprint, budgets, settings.chunk_size or (8192 if on_gpu else 512)
    )
    positions = blueprint.config.max_position_embeddings
    kv_pages = _fit_kv_tokens(settings, budgets, positions) // PAGE_TOKENS
    for budget in budgets.values():
        if budget.expert_memory:
            spare = budget.spare - kv_pages * PAGE_TOKENS * budget.kv_per_token
            _grow_expert_memory(settings, budget, spare)
    context = min(positions, kv_pages * PAGE_TOKENS)
    threads = machine.threads(settings.cpu_infer, settings.kt_threadpool_count)
    return Plan(
        settings, machine, blueprint, budgets, threads, map_experts, kv_pages, context, chunk
    )


def _can_map_experts(blueprint: Blueprint) -> bool:
    layers = [p.module for p in blueprint.placements if isinstance(p.module, Experts)]
    return all(tensor.is_usable_in_place for layer in layers for tensor in layer.stored_experts[0])


def _count_weights(
    settings: Settings, machine: Machine, blueprint: Blueprint
) -> tuple[dict[str, Budget], int]:
    """A budget for each device in use, and the bytes of routed experts among the host's."""
    limits = {"cpu": machine.free_ram - _HOST_RESERVE}
    cap = int((settings.gpu_memory_gb or 1e9) * 1e9)
    for index, gpu in enumerate(machine.gpus):
        limits[f"cuda:{index}"] = min(gpu.free_bytes, cap) - GPU_RESERVE
    used = {"cpu"} | {
        d for p in blueprint.placements if p.is_called for d in (p.device, p.step_device)
    }
    budgets = {device: Budget(limit) for device, limit in limits.items() if device in used}
    # Tied weights are one stored tensor, and are loaded once on each device that needs them.
    matrices: dict[str, set[StoredTensor]] = defaultdict(set)
    expert_bytes: Counter[str] = Counter()
    for placement in blueprint.placements:
        module = placement.module
        if parameters := stock_parameters(placement):
            size = stock_dtype(blueprint.checkpoint, list(parameters)).itemsize
            values = sum(parameter.numel() for parameter in parameters.values())
            budgets[placement.device].other_weights += size * values
        if isinstance(module, KernelOperator):
            matrices[placement.device].update(module.matrices())
        if isinstance(module, GroupedQueryAttention):
            budgets[placement.device].kv_per_token += module.cache_bytes_per_token
        if isinstance(module, Experts):
            shape, count = ExpertShape.of(module.stored_experts[0]), len(module.stored_experts)
            expert_bytes[placement.device] += shape.bytes * count
            if placement.step_device != placement.device:
                budgets[placement.step_device].shared_layers.append((shape, count))
    for device, tensors in matrices.items():
        budgets[device].matrices = sum(MatrixShape.of(tensor).bytes for tensor in tensors)
    return budgets, expert_bytes["cpu"]


def _workspace_bytes(blueprint: Blueprint, tokens: int, sequences: int) -> int:
    """Activations alive at once in the widest layer, and logits with the sampler's copies."""
    config = blueprint.config
    widest = 0
    for placement in blueprint.placements:
        module = placement.module
        if isinstance(module, Experts):
            inner = module.stored_experts[0].gate.rows
            widest = max(widest, config.num_experts_per_tok * (2 * inner + 32))
        elif isinstance(module, GroupedQueryAttention):
            widest = max(widest, (10 * module.query_heads + 8 * module.kv_heads) * module.head_dim)
        elif placement.path.endswith(".down_proj"):
            widest = max(widest, 14 * placement.original.get_parameter("weight").shape[1])
    activations = tokens * (20 * config.hidden_size + widest)
    logits = config.vocab_size * (64 * sequences + 8 * HEAD_ROWS)
    # The allocator cannot always reuse a freed block for a tensor of another size.
    return activations * 3 // 2 + logits


def _fit_chunk(
    settings: Settings, blueprint: Blueprint, budgets: dict[str, Budget], chunk: int
) -> int:
    """Halves the chunk until its workspace leaves at least as much for everything else."""
    wanted, sequences = chunk, settings.max_batch_size
    spare = min(budget.spare for budget in budgets.values())
    while chunk > 256 and 2 * _workspace_bytes(blueprint, chunk, sequences) > spare:
        chunk //= 2
    if settings.chunk_size and chunk < wanted:
        log.warning("--chunk_size %d does not fit in memory: using %d", wanted, chunk)
    for budget in budgets.values():
        budget.workspace = _workspace_bytes(blueprint, chunk, sequences)
    return chunk


def _fit_kv_tokens(settings: Settings, budgets: dict[str, Budget], positions: int) -> int:
    wanted = round_up(settings.cache_lens or min(positions, _MOST_DEFAULT_KV_TOKENS), PAGE_TOKENS)
    tokens = wanted
    for device, budget in budgets.items():
        shortfall = min(wanted, 256) * budget.kv_per_token - budget.spare
        if shortfall > 0:
            fix = "free some" if device == "cpu" else "free some, raise --gpu_memory_gb"
            raise StartupError(
                f"the model needs {gigabytes(shortfall)} more memory on {device}; {fix} "
                "or use a smaller quantisation"
            )
        if budget.kv_per_token:
            # By default half is left for the expert cache, or for the rest of the machine.
            room = budget.spare // (1 if settings.cache_lens else 2) // budget.kv_per_token
            tokens = min(tokens, max(room, 256))
    if settings.cache_lens and tokens < wanted:
        log.warning("--cache_lens %d does not fit in memory: using %d", wanted, tokens)
    return tokens


def _grow_expert_memory(settings: Settings, budget: Budget, spare: int) -> None:
    per_layer = 2**31 if settings.gpu_experts is None else settings.gpu_experts
    wanted = least_expert_memory(budget.shared_layers, per_layer)
    if settings.gpu_experts and wanted > budget.expert_memory + spare:
        log.warning("--gpu_experts %d does not fit in VRAM: keeping as many as do", per_layer)
    budget.expert_memory = min(wanted, budget.expert_memory + spare)


def log_plan(plan: Plan) -> None:
    cpus, nodes = plan.threads
    spread = f" on {nodes} NUMA nodes" if nodes > 1 else ""
    log.info("CPU: %d threads%s, %s kernels", len(cpus), spread, plan.machine.level)
    if plan.machine.level in ("portable", "emulated_amx"):
        log.warning("The %s kernels are several times slower than AVX2", plan.machine.level)
    for device, budget in plan.budgets.items():
        sizes = {
            "weights": budget.matrices + budget.other_weights,
            "KV cache": budget.kv_per_token * plan.kv_pages * PAGE_TOKENS,
            "expert cache": budget.expert_memory,
            "workspace": budget.workspace,
        }
        parts = (f"{name} {gigabytes(size)}" for name, size in sizes.items() if size)
        log.info("%s: %s", device, ", ".join(parts))
    log.info("Context: %d tokens, in chunks of %d", plan.context_tokens, plan.chunk_tokens)
