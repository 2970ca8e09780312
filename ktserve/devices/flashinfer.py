"""Grouped-query attention by FlashInfer, over the same pages as our own kernels."""

import importlib
from typing import Any

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention import gqa, rotation
from ktserve.kernels.layers import AttentionLayer
from ktserve.logs import log
from ktserve.settings import PAGE_TOKENS

_WORKSPACE_BYTES = 128 << 20


class FlashInferAttention:
    """FlashInfer plans each step on the host, so a step waits for the one before it."""

    def __init__(self, device: torch.device) -> None:
        self._library: Any = importlib.import_module("flashinfer")
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._prompts = self._library.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, "HND", backend="fa2"
        )
        self._decoders: dict[tuple[int, int], Any] = {}
        self._has_fallen_back = False
        self.planned: tuple[AttentionLayer, Batch] | None = None

    def __call__(self, layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
        is_plain = not (layer.window or layer.gated) and layer.sinks is None
        if not (is_plain and layer.keys.bits == 16 and layer.head_dim in (64, 128, 256)):
            if not self._has_fallen_back:
                log.warning("FlashInfer does not cover this attention or cache: using Triton")
            self._has_fallen_back = True
            return gqa.attention(layer, batch, qkv)
        # A model's plain layers all have one shape, and so share a step's plan.
        if self.planned is None or self.planned[1] is not batch:
            self.plan(layer, batch)
        queries = rotation.rotate_and_store(layer, batch, qkv, scale=1.0)
        cache = tuple(
            pages.data.view(torch.float16).unflatten(2, (PAGE_TOKENS, -1))
            for pages in (layer.keys, layer.values)
        )
        return self._wrapper(batch).run(queries, cache).float().flatten(1)

    def plan(self, layer: AttentionLayer, batch: Batch) -> None:
        self.planned = layer, batch
        starts, page_starts = batch.token_starts.cpu(), batch.page_starts.cpu()
        last_lengths = batch.positions.cpu()[starts[1:] - 1] % PAGE_TOKENS + 1
        wrapper = self._wrapper(batch)
        wrapper.plan(
            *[starts] * (wrapper is self._prompts),
            *(page_starts, batch.pages[: page_starts[-1]], last_lengths),
            *(layer.query_heads, layer.kv_heads, layer.head_dim, PAGE_TOKENS),
            sm_scale=layer.scale,
            q_data_type=torch.float16,
            **{"causal": True} if wrapper is self._prompts else {},
        )

    def _wrapper(self, batch: Batch) -> Any:
        count = batch.sequences
        if batch.tokens > count:
            return self._prompts
        key = count, len(batch.pages)
        if key not in self._decoders:
            self._decoders[key] = self._library.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace,
                "HND",
                use_cuda_graph=True,
                use_tensor_cores=True,
                paged_kv_indptr_buffer=batch.pages.new_zeros(count + 1),
                paged_kv_indices_buffer=torch.zeros_like(batch.pages),
                paged_kv_last_page_len_buffer=batch.pages.new_zeros(count),
                backend="fa2",
            )
        return self._decoders[key]
