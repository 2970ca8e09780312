"""What goes on each device and what it costs. Whatever cannot fit is refused here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ktserve.errors import StartupError
from ktserve.experts.homes import Homes
from ktserve.kernels.sizes import MOST_SHORT_TOKENS, Workspace
from ktserve.logs import gibibytes, log
from ktserve.planning.budgets import Budget, Costs, Sizes
from ktserve.planning.gpu_room import GPU_RESERVE
from ktserve.planning.ladder import Ladder
from ktserve.planning.machine import Machine, Threads
from ktserve.planning.meta_model import MetaModel
from ktserve.settings import PAGE_TOKENS, Settings
from ktserve.vision.plan import VisionPlan


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    machine: Machine
    meta_model: MetaModel
    costs: Costs
    chosen: Sizes
    homes: dict[str, Homes]  # For each device that works on experts which no rule fixes in VRAM.
    threads: Threads
    prefix_ram: int
    images: VisionPlan | None = None
    why_blind: str = ""  # If it serves none.

    @property
    def budgets(self) -> dict[str, Budget]:
        return self.costs.budgets

    @property
    def weight_bytes(self) -> int:
        return self.costs.weight_bytes

    @property
    def context_tokens(self) -> int:
        longest = min(self.meta_model.longest_context, self.chosen.kv_tokens)
        return min(longest, self.settings.max_model_len or longest)

    @property
    def kv_pages(self) -> int:
        return self.chosen.kv_tokens // PAGE_TOKENS

    @property
    def pool_pages(self) -> dict[int, int]:
        return self.costs.pool_pages(self.chosen)

    @property
    def chunk_tokens(self) -> int:
        return self.chosen.chunk_tokens

    @property
    def sequences(self) -> int:
        return self.chosen.sequences

    @property
    def rows(self) -> int:
        return self.costs.rows(self.chosen)

    @property
    def draft_rows(self) -> int:
        """Decode steps of up to this many rows may have drafts."""
        return self.meta_model.speculation.rows(self.sequences)

    @property
    def state_slots(self) -> int:
        """0 if no layer is recurrent."""
        is_recurrent = any(budget.state_per_slot for budget in self.budgets.values())
        return self.costs.state_slots(self.chosen) * is_recurrent

    @property
    def scratch_angles(self) -> range:
        """Where each step in flight may write rows of the rotary table, which ends at `stop`."""
        steps = max(2, len(self.budgets)) if self.images and self.images.vision.sections else 0
        rows = self.chunk_tokens + PAGE_TOKENS * self.rows
        return range(self.context_tokens, self.context_tokens + steps * rows, rows)

    @property
    def bytes_on_disk(self) -> int:
        return sum(homes.bytes_on_disk for homes in self.homes.values())

    def workspace(self, device: str) -> Workspace:
        short = self.chosen._replace(chunk_tokens=min(self.chunk_tokens, MOST_SHORT_TOKENS))
        needed, whole = (self.costs.workspace(device, sizes) for sizes in (short, self.chosen))
        homes = self.homes.get(device) if device != "cpu" else None
        return Workspace(needed, int(homes.sizes_after_slots(whole - needed).sum()) if homes else 0)

    def has_room_for_step(self, device: str, tokens: int) -> bool:
        """Whether what it leaves free could hold another step's activations for good."""
        homes, step = self.homes.get(device), self.chosen._replace(chunk_tokens=tokens)
        free = self.costs.room(device, self.chosen) - (homes.vram if homes else 0)
        tower = self.images.bytes[device] if self.images else 0
        return self.costs.activations(device, step) <= free - tower

    def sizes(self, device: str) -> dict[str, int]:
        """An expert counts among the weights of its home, and a copy as the expert cache."""
        budget, homes = self.budgets[device], self.homes.get(device)
        if device == "cpu":
            experts = sum(each.bytes_in_ram for each in self.homes.values())
            cache = sum(each.ram_used for each in self.homes.values()) - experts
        else:
            experts = homes.bytes_only_in_vram if homes else 0
            cache = homes.vram - experts if homes else 0
        return {
            "weights": budget.matrices + budget.other_weights + experts,
            "kv_cache": self.costs.kv_cache(device, self.chosen),
            "expert_cache": cache,
            "workspace": self.costs.workspace(device, self.chosen),
        } | ({"vision_tower": self.images.bytes[device]} if self.images else {})


class DoesNotFitError(StartupError):
    def __init__(self, device: str, shortfall: int) -> None:
        fix = "free some" if device == "cpu" else "free some, raise --gpu_memory_gb, add a GPU"
        super().__init__(
            f"the model needs {gibibytes(shortfall)} more memory on {device}; {fix} "
            "or use a smaller quantisation"
        )
        self.device = device


def make_plan(settings: Settings, machine: Machine, meta_model: MetaModel) -> Plan:
    ladder = Ladder(settings, machine, meta_model)
    costs = ladder.costs
    if (rung := ladder.highest()) < 0:
        raise DoesNotFitError(*ladder.shortfalls(ladder.rungs[0]).popitem())
    sizes, homes = ladder.rungs[rung].sizes, ladder.homes_on(rung)
    spare = costs.room("cpu", sizes) - sum(each.ram for each in homes.values())
    in_vram = sum(costs.kv_cache(device, sizes) for device in costs.budgets if device != "cpu")
    plan = Plan(
        settings,
        machine,
        meta_model,
        costs,
        sizes,
        homes,
        machine.threads(settings.cpu_infer, settings.kt_threadpool_count),
        _fit_prefix_ram(settings, max(0, spare), in_vram),
    )
    if not machine.gpus:
        log.info("No GPU: everything runs on the CPU")
    for warning in _compromises(plan, ladder):
        log.warning("%s", warning)
    return plan


def _fit_prefix_ram(settings: Settings, spare: int, in_vram: int) -> int:
    """By default RAM keeps as much again as the cache in VRAM holds."""
    if settings.prefix_cache_ram_gb is None:
        return min(spare // 4, in_vram)
    if (wanted := int(settings.prefix_cache_ram_gb * 1e9)) > spare:
        log.warning("--prefix_cache_ram_gb does not fit in memory: using %s", gibibytes(spare))
    return min(wanted, spare)


def _compromises(plan: Plan, ladder: Ladder) -> Iterator[str]:
    settings, chosen, longest = plan.settings, plan.chosen, plan.meta_model.longest_context
    if (settings.max_model_len or 0) > longest:
        yield f"--max_model_len is more than the model takes: using {longest}"
    flag = "cache_lens" if settings.cache_lens else "max_model_len"
    asked = settings.cache_lens or min(longest, settings.max_model_len or 0)
    if chosen.kv_tokens < asked:
        ways = ", or ".join(_ways_to_fit(plan, ladder, asked))
        fit = f"--{flag} {asked} does not fit in memory: using {chosen.kv_tokens}"
        yield f"{fit}. It would fit with {ways}"
    elif plan.context_tokens < (context := min(longest, settings.max_model_len or 0)):
        fit = f"--max_model_len is more than the KV cache holds: using {plan.context_tokens}"
        yield f"{fit}. It would fit with --cache_lens {context}"
    if chosen.sequences < settings.max_batch_size:
        fit = f"--max_batch_size {settings.max_batch_size} does not fit in memory"
        yield f"{fit}: using {chosen.sequences}"
    if chosen.chunk_tokens < (settings.chunk_size or 0):
        fit = f"--chunk_size {settings.chunk_size} does not fit in memory"
        yield f"{fit}: using {chosen.chunk_tokens}"
    cached = plan.costs.cached_per_layer
    if cached and any(h.vram < h.most_vram for d, h in plan.homes.items() if d != "cpu"):
        yield f"--gpu_experts {cached} does not fit in VRAM: keeping as many as do"
    if plan.bytes_on_disk:
        yield (
            f"{gibibytes(plan.bytes_on_disk)} of experts fit in neither VRAM nor RAM: they are "
            "read from disk as they are used, which is slower"
        )


def _ways_to_fit(plan: Plan, ladder: Ladder, tokens: int) -> Iterator[str]:
    """Flags that are tried and found to work, and then the memory that is lacking."""
    lacks = ladder.shortfalls(next(r for r in ladder.rungs if r.sizes.kv_tokens >= tokens))
    gpus = (budget.limit for device, budget in plan.budgets.items() if device != "cpu")
    cap = math.ceil((max(gpus, default=0) + GPU_RESERVE + max(lacks.values())) / 1e8) / 10
    trials: list[list[tuple[str, Any]]] = [
        [("gpu_memory_gb", cap)] if plan.settings.gpu_memory_gb else [],
        [("chunk_size", 2048), ("chunk_size", 512)],
        [("max_batch_size", 1)],
        [("kv_cache_dtype", "int8"), ("kv_cache_dtype", "int4")],
    ]

    def fits(name: str, value: object) -> bool:
        settings = msgspec.structs.replace(plan.settings, **{name: value})
        try:
            other = Ladder(settings, plan.machine, plan.meta_model)
        # Some heads cannot be quantised.
        except StartupError:
            return False
        return other.rungs[max(0, other.highest())].sizes.kv_tokens >= tokens

    for choices in trials:
        if found := next((choice for choice in choices if fits(*choice)), None):
            yield "--{} {}".format(*found)
    yield " and ".join(f"{gibibytes(size)} more on {device}" for device, size in lacks.items())


def log_plan(plan: Plan) -> None:
    cpus, nodes = plan.threads
    spread = f" on {nodes} NUMA nodes" if nodes > 1 else ""
    log.info("CPU: %d threads%s, %s kernels", len(cpus), spread, plan.machine.isa)
    if plan.machine.isa in ("portable", "emulated_amx"):
        log.warning("The %s kernels are several times slower than AVX2", plan.machine.isa)
    if plan.settings.kv_cache_dtype != "float16":
        log.warning("As asked, the KV cache is %s, which is lossy", plan.settings.kv_cache_dtype)
    for device in plan.budgets:
        sizes = plan.sizes(device).items()
        parts = (f"{name.replace('_', ' ')} {gibibytes(size)}" for name, size in sizes if size)
        log.info("%s: %s", device, ", ".join(parts))
        if spare := plan.workspace(device).spare:
            log.info("Up to %s of that workspace cache experts between prompts", gibibytes(spare))
    for table in plan.meta_model.checkpoint.ngram_tables.values():
        table_size = gibibytes(table.bytes)
        log.info("The n-gram table (%s) stays on disk: the host reads each step's rows", table_size)
    log.info("Context: %d tokens, in chunks of %d", plan.context_tokens, plan.chunk_tokens)
    if plan.images:
        log.info("%s", plan.images.describe())
