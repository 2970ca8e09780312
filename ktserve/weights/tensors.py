"""A tensor as its file holds it: mapped, and not read until someone asks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ktserve.weights.decoding import decode
from ktserve.weights.formats import FORMATS, BlockFormat


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """`mapped` is uint8 [rows, bytes per row], where rows are all dimensions but the last."""

    name: str
    file: Path
    format_name: str
    shape: tuple[int, ...]
    mapped: np.ndarray
    # Makes the blocks of some rows, if `mapped` does not hold them; and the first of our rows.
    repack: Callable[[slice], np.ndarray] | None = None
    first_row: int = 0
    # What to quantise while loading, if `format_name` is what the user asked for instead of it.
    original: "StoredTensor | None" = None
    # Whether it is FP8 with one scale for each tile of 128 by 128, and so transposes exactly.
    has_square_tiles: bool = False

    @property
    def format(self) -> BlockFormat:
        return FORMATS[self.format_name]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def is_usable_in_place(self) -> bool:
        return self.repack is None and self.original is None

    def blocks(self) -> np.ndarray:
        assert self.original is None
        if self.repack:
            return self.repack(slice(self.first_row, self.first_row + self.rows))
        return self.mapped

    def to_floats(self) -> np.ndarray:
        return decode(self.blocks(), self.format_name).reshape(self.shape)

    def row_slice(self, first: int, count: int) -> "StoredTensor":
        # Transposed codes cannot be cut by rows, and are only ever cut for their size.
        share = len(self.mapped) / self.rows
        mapped = self.mapped[round(first * share) : round((first + count) * share)]
        shape, first_row = (count, self.columns), self.first_row + first
        return replace(self, shape=shape, mapped=mapped, first_row=first_row)

    def rebuilt(
        self, format_name: str, shape: tuple[int, ...], blocks: Callable[[], np.ndarray]
    ) -> "StoredTensor":
        """A tensor that is made from this one when it is read."""

        def repack(span: slice) -> np.ndarray:
            rows = np.ascontiguousarray(blocks()).view(np.uint8)
            return rows.reshape(math.prod(shape[:-1]), -1)[span]

        return StoredTensor(self.name, self.file, format_name, shape, self.mapped, repack)

    def select_rows(self, order: np.ndarray) -> "StoredTensor":
        """The rows of a vector, such as a bias, are its values."""
        count, shape = self.shape[0], (len(order), *self.shape[1:])
        return self.rebuilt(
            self.format_name, shape, lambda: self.blocks().reshape(count, -1)[order]
        )

    def computed(self, function: Callable[[np.ndarray], np.ndarray]) -> "StoredTensor":
        return self.rebuilt("F32", self.shape, lambda: function(self.to_floats()))

    def quantised(self, bits: int) -> "StoredTensor":
        """Described as it will be after loading. A tensor that is as small already is kept."""
        if self.format_name not in ("F32", "F16", "BF16", "FP8_128", "FP8_32"):
            return self
        choices = {4: ("INT4_256", "INT4_32S"), 8: ("INT8_128", "Q8_0")}[bits]
        fitting = (name for name in choices if self.columns % FORMATS[name].columns == 0)
        name = next(fitting, None)
        return replace(self, format_name=name, original=self) if name else self


class Activation(NamedTuple):
    """With g = min(gate, gate_limit) and u = clamp(up, -up_limit, up_limit), it gives

    g * sigmoid(alpha * g + cubic * g^3) * (u + up_shift)
    """

    alpha: float = 1.0
    cubic: float = 0.0
    gate_limit: float = math.inf
    up_limit: float = math.inf
    up_shift: float = 0.0


SILU = Activation()
# The tanh form, as (1 + tanh(z)) / 2 is sigmoid(2z).
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class StoredExpert:
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor
    biases: tuple[StoredTensor, ...] = ()  # One for each matrix, or none.
    activation: Activation = SILU

    def __iter__(self) -> Iterator[StoredTensor]:
        return iter((self.gate, self.up, self.down))

    def bias_values(self) -> np.ndarray:
        return np.concatenate([tensor.to_floats().ravel() for tensor in self.biases])

    def quantised(self, bits: int) -> "StoredExpert":
        gate, up, down = (tensor.quantised(bits) for tensor in self)
        return replace(self, gate=gate, up=up, down=down)
