"""How many weights and bytes a block of each format holds."""

from dataclasses import dataclass

import gguf


@dataclass(frozen=True)
class BlockFormat:
    name: str
    columns: int
    bytes: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.columns * self.bytes


FORMATS = {
    kind.name: BlockFormat(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()
}
