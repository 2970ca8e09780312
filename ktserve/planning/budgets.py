"""What a model costs on each device, at any sizes of step and cache."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ktserve.experts.homes import Homes
from ktserve.kernels.matrices import ExpertShape, MatrixShape
from ktserve.kernels.sizes import HEAD_ROWS, UNPACKED_BYTES_PER_TOKEN
from ktserve.kvcache.sizes import pool_pages
from ktserve.operators import Experts, StreamTrunk
from ktserve.operators.base import KernelOperator, Mixer
from ktserve.planning.gpu_room import gpu_limits
from ktserve.planning.machine import Machine
from ktserve.planning.meta_model import MetaModel
from ktserve.rules.rewrite import Placement
from ktserve.settings import KV_CACHE_BITS, PAGE_TOKENS, Settings
from ktserve.weights.checkpoint import Checkpoint
from ktserve.weights.tensors import StoredTensor

# What the processes grow by after the plan is made, and the pages of their libraries.
_RUNTIME_GROWTH, _GPU_RUNTIME_GROWTH = 400 << 20, 1 << 30
# Of the free RAM, left to the rest of the system.
_SYSTEM_SHARE = 0.03


class Sizes(NamedTuple):
    sequences: int
    chunk_tokens: int
    kv_tokens: int


@dataclass
class Budget:
    """Bytes on one device. Routed experts are `matrices` only if a rule fixes them in VRAM."""

    limit: int
    matrices: int = 0
    other_weights: int = 0
    kv_per_token: Counter[int] = field(default_factory=Counter)  # By window.
    state_per_slot: int = 0
    # The layers whose experts it works on, and finds in VRAM, in RAM or on disk.
    expert_layers: list[tuple[ExpertShape, int]] = field(default_factory=list)
    operators: list[KernelOperator] = field(default_factory=list)


def stock_dtype(checkpoint: Checkpoint, parameters: list[str]) -> torch.dtype:
    """What a module without our kernels computes in: the narrowest type that holds its weights."""
    formats = {checkpoint.format_name(name) for name in parameters}
    return torch.bfloat16 if formats == {"BF16"} else torch.float32


def stock_parameters(placement: Placement) -> dict[str, torch.Tensor]:
    """The parameters that have to be expanded because no kernel operator holds them."""
    if isinstance(placement.module, KernelOperator):
        return {}
    original, path = placement.original, placement.path
    buffers = dict(original.named_buffers(path, recurse=False)) if placement.is_called else {}
    return buffers | dict(original.named_parameters(path, recurse=False))


def runtime_growth(machine: Machine) -> int:
    return _GPU_RUNTIME_GROWTH if machine.gpus else _RUNTIME_GROWTH


def _count_budgets(settings: Settings, machine: Machine, model: MetaModel) -> dict[str, Budget]:
    host = int(machine.free_ram * (1 - _SYSTEM_SHARE)) - runtime_growth(machine)
    limits = {"cpu": host} | gpu_limits(settings, machine)
    bits = KV_CACHE_BITS[settings.kv_cache_dtype]
    placements = model.all_placements
    used = {"cpu"} | {d for p in placements if p.is_called for d in (p.device, p.step_device)}
    budgets = {device: Budget(limit) for device, limit in limits.items() if device in used}
    # Tied weights are one stored tensor, and are loaded once on each device that needs them.
    matrices: dict[str, set[StoredTensor]] = defaultdict(set)
    for placement in placements:
        module = placement.module
        if parameters := stock_parameters(placement):
            size = stock_dtype(model.checkpoint, list(parameters)).itemsize
            values = sum(parameter.numel() for parameter in parameters.values())
            budgets[placement.device].other_weights += size * values
        if not isinstance(module, KernelOperator):
            continue
        budget = budgets[placement.device]
        budgets[placement.step_device].operators.append(module)
        if isinstance(module, Mixer):
            budget.kv_per_token.update(module.cache_bytes_by_group(bits))
            budget.state_per_slot += module.state_bytes
        if not isinstance(module, Experts):
            matrices[placement.device].update(module.matrices())
            continue
        shape, count = ExpertShape.of(module.stored_experts[0]), len(module.stored_experts)
        if placement.device == "cpu":
            budgets[placement.step_device].expert_layers.append((shape, count))
        else:
            budget.matrices += shape.bytes * count
    for device, tensors in matrices.items():
        budgets[device].matrices += sum(MatrixShape.of(tensor).bytes for tensor in tensors)
    return budgets


class Costs:
    def __init__(self, settings: Settings, machine: Machine, meta_model: MetaModel) -> None:
        self.budgets = _count_budgets(settings, machine, meta_model)
        self.config: Any = meta_model.config
        self._speculation = meta_model.speculation
        # What a token's residual takes beyond one stream.
        self._more_streams = sum(
            4 * (trunk.stream_count - 1) * self.config.hidden_size
            for trunk in meta_model.operators(StreamTrunk)
        )
        buffers = meta_model.model.model.rotary_emb.named_buffers()
        turned = sum(len(each) for name, each in buffers if "original" not in name)
        self._angle_bytes = max(512, 8 * turned)
        self.longest_chunk = settings.chunk_size or (8192 if len(self.budgets) > 1 else 512)
        self.cached_per_layer = settings.gpu_experts
        layers = [layer for budget in self.budgets.values() for layer in budget.expert_layers]
        if settings.gpu_experts_ratio is not None and layers:
            self.cached_per_layer = round(settings.gpu_experts_ratio * layers[0][1])
        # A pipeline has a chunk in flight on each device.
        self._stages = max(1, sum(bool(b.kv_per_token) for b in self.budgets.values()))
        self._widest: dict[tuple[str, int], int] = {}

    @cached_property
    def weight_bytes(self) -> int:
        dense = sum(b.matrices + b.other_weights for b in self.budgets.values())
        return dense + sum(homes.total for homes in self.homes({}).values())

    def homes(self, vram: dict[str, int]) -> dict[str, Homes]:
        """For each device that works on experts, with this much VRAM for them and no RAM yet."""
        return {
            device: Homes(budget.expert_layers, vram.get(device, 0), 0, self.cached_per_layer)
            for device, budget in self.budgets.items()
            if budget.expert_layers
        }

    def pool_pages(self, sizes: Sizes) -> dict[int, int]:
        """For each group of the KV cache, by its window."""
        windows = {window for budget in self.budgets.values() for window in budget.kv_per_token}
        size = {w: sum(b.kv_per_token[w] for b in self.budgets.values()) for w in {0, *windows}}
        served = (sizes.kv_tokens, sizes.sequences, sizes.chunk_tokens * self._stages)
        return {w: pool_pages(w, *served, size[0] and size[w] // size[0]) for w in sorted(windows)}

    def rows(self, sizes: Sizes) -> int:
        """Of a decode step: one for each stream or draft."""
        return max(sizes.sequences, self._speculation.rows(sizes.sequences))

    def state_slots(self, sizes: Sizes) -> int:
        """For a step's rows, and for snapshots."""
        return self.rows(sizes) + sizes.sequences + 4

    def kv_cache(self, device: str, sizes: Sizes) -> int:
        budget, pages = self.budgets[device], self.pool_pages(sizes)
        paged = sum(size * pages[window] for window, size in budget.kv_per_token.items())
        return PAGE_TOKENS * paged + budget.state_per_slot * self.state_slots(sizes)

    def activations(self, device: str, sizes: Sizes) -> int:
        """Those alive at once in the widest layer. Between steps, this memory is free."""
        config, tokens, operators = self.config, sizes.chunk_tokens, self.budgets[device].operators
        if not operators:
            # The CPU's share of a prompt, and what passes between GPUs.
            row = (4 * config.hidden_size + self._more_streams) * (len(self.budgets) - 1)
            return 3 * min(self.longest_chunk, 32768) * row
        if (device, tokens) not in self._widest:
            passing = max(each.workspace_bytes(tokens) for each in operators)
            lasting = max(each.lasting_bytes(tokens) for each in operators)
            self._widest[device, tokens] = passing + lasting
        row = 20 * config.hidden_size + 2 * self._more_streams
        row += UNPACKED_BYTES_PER_TOKEN * (device != "cpu")
        activations = tokens * row + self._widest[device, tokens]
        # The allocator cannot always reuse a freed block for a tensor of another size.
        return activations * 3 // 2

    def workspace(self, device: str, sizes: Sizes) -> int:
        """Activations, logits with the sampler's copies, and the rotary table."""
        config, activations = self.config, self.activations(device, sizes)
        if not self.budgets[device].operators:
            return activations
        logits = config.vocab_size * (64 * self.rows(sizes) + 8 * HEAD_ROWS)
        angles = self._angle_bytes * min(sizes.kv_tokens, config.max_position_embeddings)
        return activations + logits + angles

    def room(self, device: str, sizes: Sizes) -> int:
        """What is left for routed experts. It may be negative."""
        budget = self.budgets[device]
        taken = self.kv_cache(device, sizes) + self.workspace(device, sizes)
        return budget.limit - budget.matrices - budget.other_weights - taken
