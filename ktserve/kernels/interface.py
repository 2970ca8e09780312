"""What operators ask of a device. Activations are contiguous float32 [tokens, width]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.kv_pages import KvPages
from ktserve.kernels.matrices import ExpertSet, Matrix
from ktserve.weights.tensors import StoredExpert, StoredTensor


class Norm(NamedTuple):
    weight: torch.Tensor
    epsilon: float


class Routing(NamedTuple):
    """Scores are the softmax or the sigmoid of the logits. A bias affects only the choice."""

    top_k: int
    renormalise: bool
    sigmoid: bool = False
    scale: float = 1.0
    # Experts are chosen from the best groups, ranked by their best score or by their best two.
    groups: int = 1
    kept_groups: int = 1
    rank_by_two: bool = False


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # [positions, width]: cosines, then sines. They turn the two halves of a head's first `width`.
    angles: torch.Tensor
    query_norm: Norm | None
    key_norm: Norm | None
    keys: KvPages
    values: KvPages
    window: int = 0  # How many tokens a query sees, its own included; 0 for all.
    sinks: torch.Tensor | None = None  # Each head's score for a token whose value is zero.
    gated: bool = False  # Each query is followed by a gate, whose sigmoid scales its output.


@dataclass(frozen=True, eq=False)
class LatentLayer:
    """All heads share one cached vector a token: a normalised latent, then a rotated part.

    A head's query is key_up[head] . its plain part, then its own rotated part. Its output is
    value_up[head] . the mix of latents.
    """

    heads: int
    scale: float
    angles: torch.Tensor
    norm: Norm
    key_up: Matrix  # [heads * rank, plain width]
    value_up: Matrix  # [heads * value width, rank]
    keys: KvPages  # One head, as wide as the rank and the rotated part.
    values: KvPages  # The latents again on the CPU, which stores keys transposed; or `keys`.
    # A GPU expands the keys and values of a sequence that brings this many tokens to a step.
    fewest_expanded: int = 256


@dataclass(frozen=True, eq=False)
class DeltaLayer:
    """For each token and value head, with q, k and v after a causal convolution and silu:

    state *= exp(rate * softplus(a + rate_bias))
    state += sigmoid(b) * outer(unit(k), v - unit(k) . state)
    out = norm(unit(q) . state / sqrt(key_dim)) * silu(z)
    """

    key_heads: int
    # Whether value head j uses key head j % key_heads, and not j // (value_heads / key_heads).
    tiled_heads: bool
    filter: torch.Tensor  # [taps, channels]
    rates: torch.Tensor
    rate_biases: torch.Tensor
    norm: Norm
    histories: torch.Tensor  # [slots, taps - 1, channels]
    states: torch.Tensor  # [slots, value_heads, key_dim, value_dim]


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

    def normalise(self, x: torch.Tensor, norm: Norm, out: torch.Tensor) -> torch.Tensor:
        """Both may be columns of wider tensors, and `out` may be `x`."""

    def add_gated(
        self, total: torch.Tensor, x: torch.Tensor, gates: torch.Tensor | None
    ) -> torch.Tensor:
        """Adds each row of `x`, times the sigmoid of its gate if any, to `total` in place."""

    def route(
        self, logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The int64 ids and the weights of the chosen experts, best first."""

    def experts(
        self, experts: ExpertSet, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's experts. A negative id is skipped."""

    def attention(self, layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
        """Normalises and rotates `qkv` in place, stores keys and values, and attends causally."""

    def latent_attention(
        self, layer: LatentLayer, batch: Batch, queries: torch.Tensor, latents: torch.Tensor
    ) -> torch.Tensor:
        """Both may be columns of wider tensors, and may be overwritten."""

    def delta_net(
        self, layer: DeltaLayer, batch: Batch, qkvz: torch.Tensor, ba: torch.Tensor
    ) -> torch.Tensor:
        """The inputs hold all heads' q, then k, v and z; and all their b, then a."""
