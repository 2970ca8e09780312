"""What operators ask of a device. Activations are contiguous float32 [tokens, width]."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.compressed import CompressedLayer, Compressor
from ktserve.kernels.layers import (
    AttentionLayer,
    Convolution,
    DeltaLayer,
    LatentLayer,
    Norm,
    Routing,
    TokenExperts,
)
from ktserve.kernels.matrices import ExpertSet, Matrix
from ktserve.kernels.selection import IndexLayer, Selection, Selector
from ktserve.kernels.streams import StreamKernels
from ktserve.weights.tensors import Activation, StoredExpert, StoredTensor

Value = TypeVar("Value")


class Device(Protocol):
    device: torch.device
    streams: StreamKernels

    def load_matrix(self, tensor: StoredTensor) -> Matrix: ...

    def load_experts(self, experts: list[StoredExpert]) -> ExpertSet: ...

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Long-lived memory, such as KV pages."""

    def capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Gives a way to repeat the kernel calls of `step`, on the same memory, without Python."""

    def beside(self, work: Callable[[], Value]) -> Callable[[], Value]:
        """Gives a way to get its result. In a graph, it runs beside what is queued until then.

        So nothing may change its inputs before that. Elsewhere it runs when it is first asked for.
        """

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

    def activate(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        """A row of `gate_up` holds its gates, then its ups."""

    def normalise(self, x: torch.Tensor, norm: Norm, out: torch.Tensor) -> torch.Tensor:
        """Both may be columns of wider tensors, and `out` may be `x`."""

    def add_gated(
        self, total: torch.Tensor, x: torch.Tensor, gates: torch.Tensor | None
    ) -> torch.Tensor:
        """Adds each row of `x`, times the sigmoid of its gate if any, to `total` in place."""

    def route(
        self,
        logits: torch.Tensor,
        routing: Routing,
        bias: torch.Tensor | None,
        fixed: TokenExperts | None = None,
        gains: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The int64 ids and the weights of the chosen experts, best first unless `fixed`.

        Last of all, each weight is multiplied by its expert's entry in `gains`.
        """

    def soft_cap(self, x: torch.Tensor, limit: float) -> torch.Tensor:
        """limit * tanh(x / limit), in place."""

    def experts(
        self, experts: ExpertSet, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's experts. A negative id is skipped."""

    def attention(self, layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
        """Normalises and rotates `qkv`, perhaps in place, stores keys and values, and attends."""

    def store_index_keys(
        self,
        layer: IndexLayer,
        batch: Batch,
        queries: torch.Tensor,
        keys: torch.Tensor,
        gates: torch.Tensor | None,
    ) -> None:
        """Turns `queries` in place, and may overwrite `keys`. All may be columns of wider ones."""

    def select(
        self, selector: Selector, batch: Batch, queries: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Selection.chosen, by keys that are stored already. Both may be columns of wider ones."""

    def copy_rows(self, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """A copy that replays repeat. Both may be columns of wider tensors."""

    def selected_attention(
        self, layer: AttentionLayer, batch: Batch, qkv: torch.Tensor, selection: Selection
    ) -> torch.Tensor:
        """As `attention`. A cache is used with selections always or never: its layout differs."""

    def latent_attention(
        self,
        layer: LatentLayer,
        batch: Batch,
        queries: torch.Tensor,
        latents: torch.Tensor,
        selection: Selection | None = None,
    ) -> torch.Tensor:
        """Both may be columns of wider tensors, and may be overwritten."""

    def compress(self, compressor: Compressor, batch: Batch, x: torch.Tensor) -> None:
        """Stores `x`, which may be columns of a wider tensor, and the entries that end in it."""

    def rotate_pairs(
        self, x: torch.Tensor, heads: int, angles: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        """Turns adjacent pairs in the last columns of each head."""

    def compressed_attention(
        self,
        layer: CompressedLayer,
        batch: Batch,
        queries: torch.Tensor,
        keys: torch.Tensor,
        chosen: torch.Tensor | None,
    ) -> torch.Tensor:
        """Stores `keys`, and attends. Both inputs are overwritten, and `keys` may be columns.

        `chosen` is [tokens, top_k], as `select` lists entries. With None, a token sees them all.
        """

    def delta_net(
        self,
        layer: DeltaLayer,
        batch: Batch,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        *za: torch.Tensor,
    ) -> torch.Tensor:
        """The inputs hold all heads' q, then k, v and z; and all their b, then a.

        With a `least_log_decay`, z and a are not in those but follow as two more tensors.
        """

    def convolve(self, layer: Convolution, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """A delta net's causal convolution and silu, alone."""
