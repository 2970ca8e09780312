"""The table of angles that rotary attention reads."""

from typing import Any

import torch
from torch import nn

from ktserve.errors import StartupError


def check_rotary(rotary: nn.Module) -> None:
    if rotary.rope_type in ("dynamic", "longrope"):
        raise StartupError(
            f"the config's {rotary.rope_type} rope changes with the length of the text, which "
            "cached keys cannot follow; use a fixed scaling such as yarn"
        )


def rotary_angles(rotary: nn.Module, config: Any, positions: int) -> torch.Tensor:
    """The table of AttentionLayer.angles. `rotary` has no values, as it was built on meta."""
    built: Any = type(rotary)(config)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), built.inv_freq.float())
    return torch.cat([angles.cos(), angles.sin()], dim=1) * built.attention_scaling
