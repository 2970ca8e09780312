"""Sizes that the plan and the GPU kernels have to agree on."""

from collections.abc import Sequence
from dataclasses import dataclass

from ktserve.kernels.matrices import ExpertShape

# Logits of a prompt are computed for this many tokens at a time.
HEAD_ROWS = 64
# A GPU absorbs the latent queries of this many prompt tokens at a time.
LATENT_TOKENS = 256
# Layers whose activations are far wider than the residual stream take a step in pieces this long.
PIECE_TOKENS = 2048
# Steps up to this long leave most of the prefill ring, and of the workspace, to the expert cache.
MOST_SHORT_TOKENS = 1024
_EXPANDED_BYTES = 160 << 20
# A linear may hold this much of its weights unpacked, for each token of a step.
UNPACKED_BYTES_PER_TOKEN = 8 << 10
# The most tokens in a step that is replayed from a CUDA graph.
MOST_CAPTURED_TOKENS = 64
# Streamed prefill copies experts through a ring of this many segments.
RING_SEGMENTS = 6
_SEGMENT_BYTES = 128 << 20
_STAGING_BYTES = 96 << 20

Layers = Sequence[tuple[ExpertShape, int]]


@dataclass(frozen=True)
class GpuSizes:
    """One GPU's part of the plan. The first two are bytes."""

    limit: int
    matrices: int
    decode_tokens: int
    top_k: int

    @property
    def most_decode_tokens(self) -> int:
        """Steps up to this size go assignment by assignment, and larger ones expert by expert."""
        return max(16, min(self.decode_tokens, MOST_CAPTURED_TOKENS))


def short_step_sizes(chunk_tokens: int) -> range:
    """The graphs for steps with a few prompt tokens. They keep their memory, so chunks bound it."""
    return range(16, min(MOST_CAPTURED_TOKENS, chunk_tokens // 8) + 1, 16)


@dataclass(frozen=True)
class Workspace:
    """The bytes that short steps need, and those that cache experts between longer ones."""

    short: int
    spare: int


NO_WORKSPACE = Workspace(0, 0)


def expanded_bytes(heads: int, width: int, context: int) -> int:
    """Room for float16 keys and values of some latent heads: at least one, at any length."""
    head = 2 * width * context
    return max(head, min(heads * head, _EXPANDED_BYTES))


def largest_expert(layers: Layers) -> int:
    return max(shape.bytes for shape, _ in layers)


def _whole_experts(layers: Layers, size: int) -> int:
    """How many of the largest experts fit in `size`: at least one, and no more than a layer has."""
    return max(1, min(size // largest_expert(layers), max(count for _, count in layers)))


def staging_slots(layers: Layers) -> int:
    """Room for the experts that a decode step fetches without keeping them."""
    return min(32, _whole_experts(layers, _STAGING_BYTES))


def staging_bytes(layers: Layers) -> int:
    return staging_slots(layers) * largest_expert(layers)


def segment_bytes(layers: Layers) -> int:
    return _whole_experts(layers, _SEGMENT_BYTES) * largest_expert(layers)


def ring_bytes(layers: Layers) -> int:
    return RING_SEGMENTS * segment_bytes(layers)


def disk_staging_slots(layers: Layers) -> int:
    """RAM for reads from disk: one segment crosses PCIe while two more are being read."""
    return 3 * _whole_experts(layers, _SEGMENT_BYTES)


def least_expert_memory(layers: Layers, cached_per_layer: int = 0) -> int:
    """The VRAM for staging and a cache of this size. The ring borrows from both."""
    cached = sum(shape.bytes * min(count, cached_per_layer) for shape, count in layers)
    return max(staging_bytes(layers) + cached, ring_bytes(layers))
