"""Every GGUF type on the CPU beside llama.cpp, in tokens a second.

python -m benchmarks.formats --llama_bench PATH [--formats Q4_K IQ2_XXS]

The model is little but expert layers of Qwen3-30B-A3B's shape: it has two attention heads and a
tiny vocabulary. Both sides run it in their own process, on random tokens.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.synthetic import Shape, write_model
from ktserve.kernels.cpu.extension import choose_level, native
from ktserve.llm import LLM
from ktserve.weights.formats import OWN_FORMATS

_ROUNDS, _NEW_TOKENS, _VOCABULARY = 3, 64, 512


def _ours(file: Path, threads: int) -> list[list[float]]:
    llm = LLM(file.parent, gguf_path=file, cpu_infer=threads, cache_lens=1024, max_batch_size=1)

    def rate(prompt_tokens: int, new_tokens: int) -> float:
        prompt, start = random.choices(range(_VOCABULARY), k=prompt_tokens), time.perf_counter()
        llm.generate([prompt], max_tokens=new_tokens, ignore_eos=True)
        return max(prompt_tokens, new_tokens) / (time.perf_counter() - start)

    jobs = ((512, 1), (1, _NEW_TOKENS))
    return [[rate(*job) for _ in range(1 + _ROUNDS)][1:] for job in jobs]


def _peer(program: str, file: Path, threads: int) -> list[list[float]]:
    flags = f"-t {threads} -p 512 -n {_NEW_TOKENS} -r {_ROUNDS} -ngl 0 -lm none -o json".split()
    output = subprocess.check_output([program, "-m", file, *flags], stderr=subprocess.DEVNULL)
    return [result["samples_ts"] for result in json.loads(output)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama_bench", required=True)
    parser.add_argument("--formats", nargs="+", default=native.formats())
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(f"{report.cpu_name()}; {arguments.threads} threads, {choose_level()}")
    columns = ("ktserve", "llama.cpp", "Ratio")
    report.print_heading(
        "Format", *(f"{n}, {c}" for n in ("512 tokens", "1 token") for c in columns)
    )
    for name in (name for name in arguments.formats if name not in OWN_FORMATS):
        shape = Shape(layers=2, heads=2, kv_heads=1, vocabulary=_VOCABULARY, expert_format=name)
        with tempfile.TemporaryDirectory() as folder:
            file = write_model(Path(folder), shape)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                ours = process.submit(_ours, file, arguments.threads).result()
            pairs = zip(ours, _peer(arguments.llama_bench, file, arguments.threads), strict=True)
            cells = ((*map(report.figure, pair), report.ratio(*pair)) for pair in pairs)
            report.print_row(name, *(cell for three in cells for cell in three))


if __name__ == "__main__":
    main()
