"""Shares memory between steps, the KV cache and experts, so that more is never worse.

What a model wants is a *ladder*: a list of rungs that does not depend on the machine, each asking
for at least as much of everything as the one before. A plan stands on the last rung that fits, and
experts get the rest.
"""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ktserve.experts.homes import Homes
from ktserve.kernels.matrices import round_up
from ktserve.planning.budgets import Costs, Sizes
from ktserve.planning.machine import Machine
from ktserve.planning.meta_model import MetaModel
from ktserve.settings import PAGE_TOKENS, Settings

# Unless it is asked for, a context ends here, and the pool for a batch at the second.
_MOST_DEFAULT_CONTEXT, _MOST_DEFAULT_POOL = 131072, 65536
# Shares of the weights' size that may go to the KV cache, or to the batch, though experts then
# land on disk.
_DEFAULT_SHARE, _ASKED_SHARE = 0.1, 0.25
# The share that may go to a long chunk's keys in window layers, before VRAM holds many experts.
_CHUNK_SHARE = 0.025


class Rung(NamedTuple):
    sizes: Sizes
    is_off_disk: bool = False
    # Whether experts keep as much memory as the KV cache, and what share of them VRAM holds.
    matches_kv: bool = False
    cached_share: float = 0.0


def wanted_sizes(settings: Settings, costs: Costs, longest: int) -> Sizes:
    """`longest` is the context that the model allows."""
    context = min(longest, settings.max_model_len or _MOST_DEFAULT_CONTEXT)
    for_batch = min(context * settings.max_batch_size, longest, _MOST_DEFAULT_POOL)
    tokens = round_up(settings.cache_lens or max(context, for_batch), PAGE_TOKENS)
    return Sizes(settings.max_batch_size, costs.longest_chunk, tokens)


def _steps(name: str, start: int, end: int) -> Iterator[int]:
    unit = 1 if name == "sequences" else 256
    while start < end:
        yield (start := min(end, round_up(start + 1 + start // 64, unit)))


class Ladder:
    def __init__(self, settings: Settings, machine: Machine, model: MetaModel) -> None:
        self.costs, longest = Costs(settings, machine, model), model.longest_context
        self.wanted = wanted_sizes(settings, self.costs, longest)
        self.rungs = [Rung(Sizes(*map(min, (1, 256, 256), self.wanted)))]
        asked = min(longest, settings.cache_lens or settings.max_model_len or 0)
        self._climb(kv_tokens=2048, chunk_tokens=512, sequences=4)
        context = self._affordable(
            "kv_tokens", 4096, asked or 32768, _ASKED_SHARE if asked else _DEFAULT_SHARE
        )
        self._climb(kv_tokens=min(context, 8192), chunk_tokens=2048, sequences=8)
        # Experts cross PCIe, and leave the disk, once for every chunk. Little pays as well.
        self._climb(kv_tokens=context if asked else min(context, 16384))
        self._climb(chunk_tokens=self._affordable("chunk_tokens", 2048, 8192, _CHUNK_SHARE))
        self._climb(kv_tokens=context)
        self._climb(
            sequences=self._affordable("sequences", 8, self.wanted.sequences, _DEFAULT_SHARE)
        )
        self.last_with_disk = len(self.rungs) - 1

        self.rungs.append(self.rungs[-1]._replace(is_off_disk=True))
        self._climb(kv_tokens=settings.cache_lens or asked, chunk_tokens=settings.chunk_size or 0)
        self._climb(sequences=self.wanted.sequences)
        self.rungs.append(self.rungs[-1]._replace(matches_kv=True))
        self._climb(kv_tokens=min(2 * (asked or longest), _MOST_DEFAULT_POOL))
        self.rungs.append(self.rungs[-1]._replace(cached_share=1 / 3))
        self._climb(chunk_tokens=self.wanted.chunk_tokens, kv_tokens=asked or longest)
        self.rungs.append(self.rungs[-1]._replace(cached_share=1))
        self._climb(kv_tokens=self.wanted.kv_tokens)

    def _climb(self, **targets: int) -> None:
        """Raises each size in turn, as far as it is wanted."""
        for name, target in targets.items():
            top = self.rungs[-1]
            end = round_up(target, PAGE_TOKENS) if name == "kv_tokens" else target
            values = _steps(name, getattr(top.sizes, name), min(end, getattr(self.wanted, name)))
            self.rungs += [top._replace(sizes=top.sizes._replace(**{name: n})) for n in values]

    def _affordable(self, name: str, least: int, most: int, share: float) -> int:
        costs, base = self.costs, self.rungs[-1].sizes

        def cost(value: int) -> int:
            sizes = base._replace(**{name: value})
            if name == "chunk_tokens":  # Its workspace goes to experts between prompts.
                return sum(
                    costs.kv_cache(d, sizes) - costs.kv_cache(d, base) for d in costs.budgets
                )
            return sum(costs.room(d, base) - costs.room(d, sizes) for d in costs.budgets)

        values = [min(least, most), *_steps(name, least, most)]
        return values[max(0, bisect.bisect(values, share * costs.weight_bytes, key=cost) - 1)]

    def _least_vram(self, rung: Rung) -> dict[str, int]:
        least = {}
        for device, homes in self.costs.homes({}).items():
            cached = rung.matches_kv * self.costs.kv_cache(device, rung.sizes)
            wanted = max(homes.least_vram, cached, int(rung.cached_share * homes.total))
            least[device] = 0 if device == "cpu" else min(wanted, homes.most_vram)
        return least

    def _fill_vram(self, rung: Rung, sizes: Sizes) -> dict[str, Homes]:
        """Experts get what `sizes` leave, and at least what the rung promises them."""
        costs, least = self.costs, self._least_vram(rung)
        vram = {
            device: min(homes.most_vram, max(least[device], costs.room(device, sizes)))
            for device, homes in costs.homes({}).items()
            if device != "cpu"
        }
        return costs.homes(vram)

    def shortfalls(self, rung: Rung) -> dict[str, int]:
        """The bytes that each device lacks, if any does."""
        costs, needs = self.costs, self._least_vram(rung)
        if rung.is_off_disk:
            ram = sum(each.enough_ram for each in self._fill_vram(rung, rung.sizes).values())
        else:
            ram = sum(each.least_ram for each in costs.homes(needs).values())
        # On the CPU, the KV cache leaves as much again to the rest of the machine.
        spare = rung.matches_kv * costs.kv_cache("cpu", rung.sizes)
        needs["cpu"] = ram + spare
        lacks = {d: needs.get(d, 0) - costs.room(d, rung.sizes) for d in costs.budgets}
        return {device: size for device, size in lacks.items() if size > 0}

    def highest(self) -> int:
        """The last rung that fits, or -1."""
        return bisect.bisect(self.rungs, False, key=lambda r: bool(self.shortfalls(r))) - 1

    def sizes_off_disk(self) -> Sizes | None:
        """Of the last rung that fits, if there is one and it reads no experts from disk."""
        if (rung := self.highest()) < 0:
            return None
        uses_disk = any(homes.uses_disk for homes in self.homes_on(rung).values())
        return None if uses_disk else self.rungs[rung].sizes

    def homes_on(self, index: int) -> dict[str, Homes]:
        """Experts get nothing that a higher rung would take back from them."""
        rung = self.rungs[index]
        above = self.rungs[min(max(index + 1, self.last_with_disk), len(self.rungs) - 1)].sizes
        homes, ram = self._fill_vram(rung, above), self.costs.room("cpu", above)
        if rung.is_off_disk and sum(each.enough_ram for each in homes.values()) > ram:
            homes, ram = self._fill_vram(rung, rung.sizes), self.costs.room("cpu", rung.sizes)
        return _share_ram(homes, ram)


def _share_ram(homes: dict[str, Homes], ram: int) -> dict[str, Homes]:
    """Each device's experts first get the least, then enough to leave the disk, then copies."""
    given = {device: each.least_ram for device, each in homes.items()}
    for level in ("enough_ram", "most_ram"):
        wishes = {device: getattr(each, level) - given[device] for device, each in homes.items()}
        left, wished = max(0, ram - sum(given.values())), max(1, sum(wishes.values()))
        given = {d: given[d] + wish * min(left, wished) // wished for d, wish in wishes.items()}
    return {device: replace(each, ram=given[device]) for device, each in homes.items()}
