"""Grouped-query attention over a paged cache."""

from typing import Any

import torch
from torch import nn

from ktserve.errors import StartupError
from ktserve.kernels.batch import Batch
from ktserve.kernels.interface import AttentionLayer
from ktserve.kernels.runtime import Runtime
from ktserve.operators.base import KernelOperator, behaves_as
from ktserve.operators.dense import RMSNorm, SideBySide
from ktserve.settings import PAGE_TOKENS


def check_rotary(rotary: nn.Module) -> None:
    if rotary.rope_type in ("dynamic", "longrope"):
        raise StartupError(
            f"the config's {rotary.rope_type} rope changes with the length of the text, which "
            "cached keys cannot follow; use a fixed scaling such as yarn"
        )


def rotary_angles(rotary: nn.Module, config: Any, positions: int) -> torch.Tensor:
    """The table of AttentionLayer.angles. `rotary` has no values, as it was built on meta."""
    built: Any = type(rotary)(config)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), built.inv_freq.float())
    return torch.cat([angles.cos(), angles.sin()], dim=1) * built.attention_scaling


class GroupedQueryAttention(KernelOperator):
    """Unlike the original, it is called with packed tokens and their Batch."""

    replayable = True

    def inspect(self) -> None:
        self.require_attributes("q_proj", "k_proj", "v_proj", "o_proj", "head_dim", "scaling")
        self.head_dim = self.orig_module.head_dim
        self.query_heads = self.config.num_attention_heads
        self.kv_heads = self.config.num_key_value_heads
        self.require(self.head_dim % 16 == 0, "a head width that is a multiple of 16")
        self.require(not getattr(self.orig_module, "sliding_window", None), "no sliding window")

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * torch.float16.itemsize

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self._qkv = SideBySide(self, [self.q_proj, self.k_proj, self.v_proj])
        norms = [self._modules.get(name) for name in ("q_norm", "k_norm")]
        fused = [n.norm for n in norms if behaves_as(n, RMSNorm) and n.kernels is self.kernels]
        query_norm, key_norm = fused if len(fused) == 2 else (None, None)
        self._norms_apart = query_norm is None and "q_norm" in self._modules
        pages = (runtime.kv_pages, self.kv_heads, PAGE_TOKENS * self.head_dim)
        self.layer = AttentionLayer(
            self.query_heads,
            self.kv_heads,
            self.head_dim,
            self.orig_module.scaling,
            runtime.angles_on(self.step_device),
            query_norm,
            key_norm,
            keys=self.kernels.zeros(pages, torch.float16),
            values=self.kernels.zeros(pages, torch.float16),
        )

    def forward(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        qkv = self._qkv(x)
        if self._norms_apart:
            heads = qkv.view(batch.tokens, -1, self.head_dim)
            queries, keys, _ = heads.split([self.query_heads, self.kv_heads, self.kv_heads], dim=1)
            queries.copy_(self.q_norm(queries))
            keys.copy_(self.k_norm(keys))
        return self.o_proj(self.kernels.attention(self.layer, batch.to(x.device), qkv))
