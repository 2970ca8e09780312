"""Attention to a window of tokens, and to compressed entries that stand for all earlier ones."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.compressed import CompressedLayer, Compressor, entries_per_page
from ktserve.kernels.kv_pages import KV_GROUP, KvPages, vector_bytes
from ktserve.kernels.layers import Norm
from ktserve.kernels.selection import Selector, selection_bytes
from ktserve.kernels.sizes import PIECE_TOKENS
from ktserve.operators.base import Mixer, is_power_of_two
from ktserve.operators.dense import MergedLinear, normalise
from ktserve.operators.runtime import Runtime
from ktserve.settings import PAGE_TOKENS
from ktserve.weights.tensors import StoredTensor

_COMPRESSOR, _INDEXER = "compressor", "compressor.indexer"
# What each of those projects from the layer's input. The last are the weights of the index heads.
_PROJECTIONS = {
    _COMPRESSOR: ("kv_proj", "gate_proj"),
    _INDEXER: ("kv_proj", "gate_proj", "scorer.weights_proj"),
}


class _Cache(NamedTuple):
    group: int
    vectors: int  # In a page.
    width: int
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.vectors, vector_bytes(self.width, self.bits)


class CompressedAttention(Mixer):
    """kernels/compressed.py describes its cache."""

    replayable = True
    absorbed = ("q_b_norm", "kv_norm", "o_a_proj", "compressor")

    def inspect(self) -> None:
        self.require_attributes("q_a_proj", "kv_proj", "o_a_proj", "sinks", "rope_layer_type")
        config, compressor = self.config, self.orig_module.compressor
        modules = {_COMPRESSOR: compressor, _INDEXER: getattr(compressor, "indexer", None)}
        self._pooling: dict[str, Any] = {path: each for path, each in modules.items() if each}
        spans = list(config.compress_rates.values())
        self.require(all(span.bit_count() == 1 for span in spans), "rates that are powers of two")
        indexed_span = config.compress_rates["compressed_sparse_attention"]
        self.require(indexed_span <= PAGE_TOKENS, f"at most {PAGE_TOKENS} tokens for an index key")
        widths = (config.head_dim, config.index_head_dim)
        self.require(is_power_of_two(*widths), "head widths that are powers of two")
        rotated = config.qk_rope_head_dim
        self.require(rotated % 2 == 0 and rotated <= min(widths), "a rotary part inside each head")
        self.require(config.o_lora_rank % 16 == 0, "an output rank that is a multiple of 16")
        # One group serves every layer, so it reaches as far back as any window or entry does.
        self.window = max(config.sliding_window, 2 * indexed_span, *spans)
        self.cached_widths = [config.head_dim]

    def _caches(self, bits: int) -> dict[str, _Cache]:
        """Index keys and the compressors' inputs are halves at any `bits`."""
        caches = {"keys": _Cache(self.window, PAGE_TOKENS, self.head_dim, bits)}
        for path, module in self._pooling.items():
            span, width = module.position_bias.shape
            caches[f"{path} inputs"] = _Cache(self.window, PAGE_TOKENS, 2 * width, 16)
            entry_bits = bits if path == _COMPRESSOR else 16
            caches[path] = _Cache(0, entries_per_page(span), module.head_dim, entry_bits)
        return caches

    def cache_bytes_by_group(self, bits: int) -> dict[int, int]:
        fits = bits == 16 or self.head_dim % KV_GROUP == 0
        self.require(fits, f"widths that are multiples of {KV_GROUP} for this --kv_cache_dtype")
        sizes: Counter[int] = Counter()
        for cache in self._caches(bits).values():
            sizes[cache.group] += cache.vectors * vector_bytes(cache.width, cache.bits)
        return {group: -(-size // PAGE_TOKENS) for group, size in sizes.items()}

    def _projections(self, path: str) -> list[StoredTensor]:
        return [self.stored(f"{path}.{name}.weight") for name in _PROJECTIONS[path]]

    def matrices(self) -> Iterator[StoredTensor]:
        yield self.stored("o_a_proj.weight")
        for path in self._pooling:
            yield from self._projections(path)
        if _INDEXER in self._pooling:
            yield self.stored(f"{_INDEXER}.q_b_proj.weight")

    def workspace_bytes(self, tokens: int) -> int:
        config, tokens = self.config, min(tokens, PIECE_TOKENS)
        attending = 6 * (self.q_b_proj.out_features + self.o_a_proj.out_features) * tokens
        if _INDEXER not in self._pooling:
            return attending
        candidates = config.max_position_embeddings // self._pooling[_INDEXER].compress_rate
        selecting = 8 * config.index_n_heads * config.index_head_dim * tokens
        return max(attending, selecting + selection_bytes(tokens, 1, config.index_topk, candidates))

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        config, load = self.config, self.kernels.load_matrix
        self._project = MergedLinear(self, [self.q_a_proj, self.kv_proj])
        self._pages: dict[str, KvPages] = {}
        self._groups: list[int] = []
        for name, cache in self._caches(runtime.kv_bits).items():
            data = self.kernels.zeros((runtime.pool_pages[cache.group], *cache.shape), torch.uint8)
            self._pages[name] = KvPages(data, cache.width, cache.bits)
            self._groups.append(cache.group)
        angles = runtime.angles_on(self.step_device, self.rope_layer_type)
        self.compressors = {path: self._load_compressor(path, angles) for path in self._pooling}
        self._matrices = {path: list(map(load, self._projections(path))) for path in self._pooling}
        self.selector: Selector | None = None
        if indexer := self.compressors.get(_INDEXER):
            keys, heads = indexer.entries.data.view(torch.float16), config.index_n_heads
            self.selector = Selector(keys, heads, config.index_topk, indexer.span, len(angles))
            self._index_queries = load(self.stored(f"{_INDEXER}.q_b_proj.weight"))
        self.layer = CompressedLayer(
            heads=config.num_attention_heads,
            scale=self.scaling,
            angles=angles,
            query_epsilon=config.rms_norm_eps,
            key_norm=Norm(self.load_vector("kv_norm.weight"), config.rms_norm_eps),
            sinks=self.load_vector("sinks"),
            window=config.sliding_window,
            group=self.window,
            keys=self._pages["keys"],
            compressor=self.compressors.get(_COMPRESSOR),
            output_groups=config.o_groups,
            output=load(self.stored("o_a_proj.weight")),
        )

    def _load_compressor(self, path: str, angles: torch.Tensor) -> Compressor:
        return Compressor(
            span=self._pooling[path].compress_rate,
            biases=self.load_vector(f"{path}.position_bias"),
            norm=Norm(self.load_vector(f"{path}.kv_norm.weight"), self.config.rms_norm_eps),
            angles=angles,
            group=self.window,
            inputs=self._pages[f"{path} inputs"],
            entries=self._pages[path],
        )

    def paged_tensors(self) -> list[torch.Tensor]:
        return [pages.data for pages in self._pages.values()]

    def paged_groups(self) -> list[tuple[int, torch.Tensor]]:
        return list(zip(self._groups, self.paged_tensors(), strict=True))

    def forward(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        return batch.to(x.device).in_pieces(PIECE_TOKENS, self._attend, x)

    def _attend(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        both = self._project(x)
        latents, keys = both[:, : -self.head_dim], both[:, -self.head_dim :]
        latents = normalise(self, self.q_a_norm, latents, x.new_empty(latents.shape))
        if _COMPRESSOR in self.compressors:
            self._compress(_COMPRESSOR, x, batch)
        chosen = self._select(self.selector, x, latents, batch) if self.selector else None
        queries = self.q_b_proj(latents)
        mixed = self.kernels.compressed_attention(self.layer, batch, queries, keys, chosen)
        return self.o_b_proj(mixed)

    def _compress(self, path: str, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Returns what it projects besides its values and gates."""
        compressor = self.compressors[path]
        projected = self.kernels.linear(self._matrices[path], None, x)
        self.kernels.compress(compressor, batch, projected[:, : compressor.inputs.width])
        return projected[:, compressor.inputs.width :]

    def _select(
        self, selector: Selector, x: torch.Tensor, latents: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        weights = self._compress(_INDEXER, x, batch)
        queries = self.kernels.linear([self._index_queries], None, latents)
        queries = self.kernels.rotate_pairs(queries, selector.heads, self.layer.angles, batch)
        return self.kernels.select(selector, batch, queries, weights)[:, 0]
