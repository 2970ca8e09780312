"""Perplexity on real English text: the Python documentation that comes with the interpreter.

python -m benchmarks.perplexity LLAMA_PERPLEXITY FILE.gguf...
"""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import report
from ktserve.llm import LLM

TEXT = "\n".join(topics[name] for name in ("objects", "naming", "exceptions", "types"))


def windows(tokens: list[int], count: int, length: int = 512) -> list[list[int]]:
    assert len(tokens) >= count * length
    return [tokens[at * length : (at + 1) * length] for at in range(count)]


def perplexity(llm: LLM, prompts: list[list[int]], skipped: int = 0) -> float:
    """`skipped` predictions at the start of each prompt are not counted."""
    completions = llm.generate(prompts, max_tokens=1, prompt_logprobs=0)
    scores = [each.chosen for done in completions for each in done.prompt_logprobs[skipped:]]
    return math.exp(-sum(scores) / len(scores))


def _llama_cpp(program: str, file: str, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w") as text:
        text.write(TEXT)
        text.flush()
        command = [program, "-m", file, "-f", text.name, "-c", "512", "--chunks", str(chunks)]
        log = subprocess.check_output([*command, "--no-escape"], stderr=subprocess.STDOUT)
    return float(re.findall(rb"Final estimate: PPL = ([\d.]+)", log)[0])


def main(program: str, files: list[str], chunks: int = 6) -> None:
    report.print_heading("File", "ktserve", "llama.cpp", "Difference")
    for file in files:
        llm = LLM(gguf_path=file, cache_lens=4096)
        # llama.cpp scores the second half of each window.
        ours = perplexity(llm, windows(llm._prompts.encode(TEXT), chunks), skipped=256)
        peer = _llama_cpp(program, file, chunks)
        report.print_row(Path(file).stem, f"{ours:.3f}", f"{peer:.3f}", f"{ours / peer - 1:+.2%}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
