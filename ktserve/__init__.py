"""A hybrid CPU/GPU inference server for mixture-of-experts models.

The public names are `LLM`, and those in `ktserve.operators` and `ktserve.errors`.
"""

import importlib
from typing import Any

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, because it imports torch.
    if name == "LLM":
        return importlib.import_module("ktserve.llm").LLM
    raise AttributeError(f"module 'ktserve' has no attribute {name!r}")
