"""Writes the table and plot of docs/performance.md: python -m benchmarks.chart RUNS.json..."""

import json
import re
import statistics
import sys
from html import escape
from pathlib import Path
from typing import Any

from benchmarks import report

_DOCS = Path(__file__).parents[1] / "docs"
_LEFT, _UNIT, _ROW = 440, 80, 26
HEADING = ["Placement", "Job", "ktserve", "llama.cpp", "Times as fast", "Notes"]


def _speed_ratio(result: dict[str, Any]) -> float:
    ratio = statistics.median(result["ktserve"]) / statistics.median(result["llama.cpp"])
    return ratio if result["is_rate"] else 1 / ratio


def _plot(results: list[dict[str, Any]]) -> str:
    results = [result for result in results if result["llama.cpp"]]
    bottom, peer = 36 + _ROW * len(results), _LEFT + _UNIT
    parts = [f'<rect width="960" height="{bottom + 10}" fill="#fff"/>']
    for row, result in enumerate(results):
        ratio = _speed_ratio(result)
        top, width, label = 36 + _ROW * row, _UNIT * ratio, f"{result['case']}: {result['job']}"
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width:.0f}" height="18" fill="#2563c9"/>',
            f'<text x="{max(_LEFT + width, peer) + 6:.0f}" y="{top + 14}">{ratio:.2f}x</text>',
        ]
    parts.append(f'<path d="M{peer} 28V{bottom}" stroke="#d9680f" stroke-width="2"/>')
    parts.append(f'<text x="{peer}" y="20" text-anchor="middle">llama.cpp</text>')
    size = f'width="960" height="{bottom + 10}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def cells(result: dict[str, Any]) -> list[str]:
    peer = ["", ""]
    if result["llama.cpp"]:
        peer = [report.figure(result["llama.cpp"]), f"{_speed_ratio(result):.2f}x"]
    ours = report.figure(result["ktserve"])
    return [result["case"], result["job"], ours, *peer, result["remarks"]]


def _table(results: list[dict[str, Any]]) -> str:
    rows = [HEADING, ["---"] * len(HEADING), *map(cells, results)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(runs: list[Path]) -> None:
    results = [result for file in runs for result in json.loads(file.read_text())["results"]]
    page = _DOCS / "performance.md"
    (_DOCS / "hybrid.svg").write_text(_plot(results))
    page.write_text(
        re.sub(r"\| Placement .*\n(\|.*\n)*", _table(results), page.read_text(), count=1)
    )


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
