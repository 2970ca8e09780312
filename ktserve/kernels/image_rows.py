"""The tokens of a step that stand for images."""

from typing import NamedTuple

import torch


class ImageRows(NamedTuple):
    """Its tensors are on the host, and go to whichever device asks."""

    rows: torch.Tensor  # Among the step's tokens.
    # [1 + depth, rows, hidden]: their embeddings, and what each of the first layers gets added.
    features: torch.Tensor
    # For each of the step's tokens, the last position that it sees in a layer with a window.
    # None means its own.
    last_seen: torch.Tensor | None = None

    def embed(self, embeddings: torch.Tensor) -> None:
        embeddings[self.rows.to(embeddings.device)] = self._widened(0, embeddings)

    def add_after(self, layer: int, output: torch.Tensor) -> None:
        if layer + 1 < len(self.features):
            output[self.rows.to(output.device)] += self._widened(layer + 1, output)

    def _widened(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """In one call, the host would convert them."""
        return self.features[index].to(like.device).to(like.dtype)
