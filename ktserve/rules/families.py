"""The model families that ship in optimize_rules/."""

from dataclasses import dataclass
from pathlib import Path

from ktserve.errors import StartupError
from ktserve.rules.folder import rules_folder
from ktserve.rules.reader import read_document


@dataclass(frozen=True)
class Family:
    file: Path
    architecture: str
    gguf_architecture: str
    # Whether GGUF files hold query and key rows in adjacent rotary pairs.
    gguf_pairs_rotary_rows: bool


def families() -> list[Family]:
    found = []
    for file in sorted(rules_folder().glob("*.yaml")):
        document, _ = read_document(file)
        gguf = document["gguf"]
        paired = gguf.get("pairs_rotary_rows", False)
        found.append(Family(file, document["architecture"], gguf["architecture"], paired))
    return found


def family_of(architecture: str) -> Family:
    known = {family.architecture: family for family in families()}
    if architecture not in known:
        raise StartupError(
            f"the architecture {architecture} is not supported; use a model that is one of "
            + ", ".join(known)
        )
    return known[architecture]
