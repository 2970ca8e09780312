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


# csrc/formats/repacked.h describes these.
OWN_FORMATS = {
    name: BlockFormat(name, *sizes)
    for name, sizes in {
        "FP8_128": (128, 132),
        "INT4_32S": (32, 18),
        "INT4_32": (32, 20),
        "INT4_64": (64, 36),
        "INT4_128": (128, 68),
        "INT4_256": (256, 136),
        "INT8_128": (128, 132),
    }.items()
}

FORMATS = OWN_FORMATS | {
    kind.name: BlockFormat(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()
}
