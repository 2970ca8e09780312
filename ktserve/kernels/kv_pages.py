"""The size of a KV cache. csrc/kernels/kv_pages.h gives the formats, which both devices use."""

from typing import NamedTuple

import torch

from ktserve.settings import PAGE_TOKENS

KV_GROUP = 32


def vector_bytes(width: int, bits: int) -> int:
    return width * bits // 8 + (width // KV_GROUP * 2 if bits < 16 else 0)


class KvPages(NamedTuple):
    """`data` is uint8 [pages, heads, bytes]. Only the CPU transposes the keys of a page."""

    data: torch.Tensor
    width: int
    bits: int

    @staticmethod
    def shape(pages: int, heads: int, width: int, bits: int) -> tuple[int, int, int]:
        return pages, heads, PAGE_TOKENS * vector_bytes(width, bits)
