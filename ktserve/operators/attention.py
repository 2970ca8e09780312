"""Grouped-query attention over a paged cache."""

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.layers import AttentionLayer, Norm
from ktserve.kernels.selection import Selection
from ktserve.kernels.sizes import PIECE_TOKENS
from ktserve.operators.base import Mixer
from ktserve.operators.dense import MergedLinear, epsilon_of, norm_to_fuse, normalise
from ktserve.operators.runtime import Runtime


class GroupedQueryAttention(Mixer):
    replayable = True
    absorbed = ("v_norm",)

    def inspect(self) -> None:
        self.require_attributes("q_proj", "k_proj", "v_proj", "o_proj", "head_dim", "scaling")
        config, dim = self.config, self.orig_module.head_dim
        self.query_heads, self.kv_heads = (
            config.num_attention_heads,
            self.k_proj.out_features // dim,
        )
        self.require(dim % 16 == 0, "a head width that is a multiple of 16")
        self._gated = self.q_proj.out_features == 2 * self.query_heads * dim
        self.cached_widths = [dim] * (2 * self.kv_heads)
        self.window = self._window()
        self.is_sparse = self._modules.get("indexer") is not None

    def workspace_bytes(self, tokens: int) -> int:
        heads = (14 if self._gated else 10) * self.query_heads + 8 * self.kv_heads
        tokens = self._piece_tokens(tokens)
        selecting = self.indexer.workspace_bytes(tokens) if self.is_sparse else 0
        return tokens * heads * self.head_dim + selecting

    def _piece_tokens(self, tokens: int) -> int:
        """A step stays whole where there is a window, as an image's tokens may see later ones."""
        return tokens if self.window else min(tokens, 2 * PIECE_TOKENS)

    def _window(self) -> int:
        """Families keep it on the module or on the config, which may limit it to some layers."""
        kinds = getattr(self.config, "layer_types", None)
        if kinds and kinds[self.orig_module.layer_idx] != "sliding_attention":
            return 0
        return getattr(self.config, "sliding_window", None) or 0

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        # Without a projection of their own, values are the keys before norm and rotation.
        self._projections = [self.q_proj, self.k_proj, self.v_proj or self.k_proj]
        self._qkv = MergedLinear(self, self._projections)
        value_norm = None
        if "v_norm" in self._modules:
            ones = torch.ones(self.head_dim, device=self.kernels.device)
            value_norm = Norm(ones, epsilon_of(self.v_norm))
        layer_type = self.orig_module.layer_type if runtime.angles_by_type else ""
        norms = [norm_to_fuse(self, self._modules.get(name)) for name in ("q_norm", "k_norm")]
        fused = all(norm and len(norm.weight) == self.head_dim for norm in norms)
        self._norms_apart = not fused and "q_norm" in self._modules
        self.layer = AttentionLayer(
            self.query_heads,
            self.kv_heads,
            self.head_dim,
            self.orig_module.scaling,
            runtime.angles_on(self.step_device, layer_type),
            query_norm=norms[0] if fused else None,
            key_norm=norms[1] if fused else None,
            keys=runtime.new_pages(self.step_device, self.kv_heads, self.head_dim, self.window),
            values=runtime.new_pages(self.step_device, self.kv_heads, self.head_dim, self.window),
            window=self.window,
            sinks=self.load_vector("sinks") if hasattr(self.orig_module, "sinks") else None,
            gated=self._gated,
            value_norm=value_norm,
        )

    def paged_tensors(self) -> list[torch.Tensor]:
        return [self.layer.keys.data, self.layer.values.data]

    def forward(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        batch = batch.to(x.device).for_group(self.window)
        return batch.in_pieces(self._piece_tokens(batch.tokens), self._attend, x)

    def _attend(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        qkv = self._qkv(x)
        if self._norms_apart:
            widths = [linear.out_features for linear in self._projections]
            queries, keys, _ = qkv.split(widths, dim=1)
            for norm, part, count in (
                (self.q_norm, queries, self.query_heads),
                (self.k_norm, keys, self.kv_heads),
            ):
                if len(norm.weight) == part.shape[1]:
                    normalise(self, norm, part, part)
                else:
                    heads = part.unflatten(1, (count, -1))[:, :, : self.head_dim]
                    heads.copy_(norm(heads))
        if self.is_sparse:
            selection = Selection(self.indexer(x, batch), self.indexer.sparsity)
            return self.o_proj(self.kernels.selected_attention(self.layer, batch, qkv, selection))
        attended = self.kernels.attention(self.layer, batch, qkv)
        return x if batch.keys_only else self.o_proj(attended)
