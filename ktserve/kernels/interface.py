"""What operators ask of a device. Activations are contiguous float32 [tokens, width]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.matrices import ExpertSet, Matrix
from ktserve.weights.tensors import StoredExpert, StoredTensor


class Norm(NamedTuple):
    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    angles: torch.Tensor  # [positions, head_dim]: cosines, then sines
    query_norm: Norm | None
    key_norm: Norm | None
    # float16 [pages, kv_heads, PAGE_TOKENS * head_dim]; the order within a page is the device's.
    keys: torch.Tensor
    values: torch.Tensor


class Kernels(Protocol):
    device: torch.device

    def load_matrix(self, tensor: StoredTensor) -> Matrix: ...

    def load_experts(self, experts: list[StoredExpert]) -> ExpertSet: ...

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Long-lived memory, such as KV pages."""

    def record(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Gives a way to repeat the kernel calls of `step`, on the same memory, without Python."""

    def read_later(self, values: torch.Tensor) -> Callable[[], list[int]]:
        """A function that waits for the work queued so far, and gives `values` as they are then."""

    def embed(self, table: Matrix, ids: torch.Tensor, scale: float) -> torch.Tensor: ...

    def linear(
        self, matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor
    ) -> torch.Tensor:
        """The products with each matrix, side by side."""

    def add_and_norm(
        self,
        residual: torch.Tensor,
        branch: torch.Tensor | None,
        branch_scale: float,
        norm: Norm,
        gain: float,
    ) -> torch.Tensor:
        """Adds branch_scale * branch to `residual` in place; returns gain * rms_norm(residual)."""

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor: ...

    def route(
        self, logits: torch.Tensor, top_k: int, renormalise: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The int64 ids and the weights of the likeliest experts under softmax(logits)."""

    def experts(
        self, experts: ExpertSet, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's experts. A negative id is skipped."""

    def attention(self, layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
        """Normalises and rotates `qkv` in place, stores keys and values, and attends causally."""
