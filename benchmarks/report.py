"""How figures are shown: medians with their spread, beside the machine that gave them."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "CPU")
    return f"{name}, {len(os.sched_getaffinity(0))} CPUs"


def figure(runs: Sequence[float]) -> str:
    median = statistics.median(runs)
    digits = 0 if median >= 100 else 1 if median >= 10 else 2
    spread = f" ({min(runs):.{digits}f}-{max(runs):.{digits}f})" if len(runs) > 1 else ""
    return f"{median:.{digits}f}{spread}"


def ratio(top: Sequence[float], bottom: Sequence[float]) -> str:
    return f"{statistics.median(top) / statistics.median(bottom):.2f}x"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
