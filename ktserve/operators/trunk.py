"""The layer loop, over packed tokens. It owns the residual stream and the family's multipliers."""

import torch
from torch import nn

from ktserve.kernels.batch import Batch
from ktserve.operators.base import KernelOperator, behaves_as
from ktserve.operators.dense import Embedding, RMSNorm


class Trunk(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self.require_attributes("embed_tokens", "layers", "norm")
        self._embedding_scale = getattr(self.config, "embedding_multiplier", 1.0)
        self._branch_scale = getattr(self.config, "residual_multiplier", 1.0)
        self._final_gain = 1 / getattr(self.config, "logits_scaling", 1.0)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The inputs of the head, for the batch's logit rows."""
        if behaves_as(self.embed_tokens, Embedding):
            residual = self.embed_tokens(batch.token_ids, self._embedding_scale)
        else:
            residual = self.embed_tokens(batch.token_ids) * self._embedding_scale
        branch, last = None, self.layers[-1]
        for layer in self.layers:
            residual, x = self._add_and_norm(residual, branch, layer.input_layernorm)
            branch = layer.self_attn(x, batch)
            # Past the last attention, a token affects only its own logits.
            if layer is last and batch.logit_rows is not None:
                rows = batch.logit_rows.to(residual.device)
                residual, branch = residual[rows], branch[rows]
                if not len(rows):
                    return residual
            residual, x = self._add_and_norm(residual, branch, layer.post_attention_layernorm)
            feed_forward = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
            # transformers' own blocks expect a batch dimension.
            branch = feed_forward(x[None])[0]
        return self._add_and_norm(residual, branch, self.norm, self._final_gain)[1]

    def _add_and_norm(
        self,
        residual: torch.Tensor,
        branch: torch.Tensor | None,
        norm: nn.Module,
        gain: float = 1.0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The stream moves to the norm's device, which is how it crosses a split between layers."""
        if behaves_as(norm, RMSNorm):
            residual = residual.to(norm.kernels.device).contiguous()
            branch = None if branch is None else branch.to(residual.device).contiguous()
            x = norm.kernels.add_and_norm(residual, branch, self._branch_scale, norm.norm, gain)
            return residual, x
        if branch is not None:
            residual = residual + self._branch_scale * branch
        return residual, norm(residual) * gain
