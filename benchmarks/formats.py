"""Every GGUF type on the CPU beside llama.cpp, in tokens a second.

python -m benchmarks.formats --llama_bench PATH [--formats Q4_K IQ2_XXS]

The model is little but expert layers of Qwen3-30B-A3B's shape: it has two attention heads and a
tiny vocabulary. The two sides take turns on it, with random tokens.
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
from ktserve.kernels.cpu.extension import choose_isa, native
from ktserve.llm import LLM
from ktserve.weights.formats import OWN_FORMATS

# The last two are repacked while loading. MXFP8 has no GGUF type.
_FORMATS = [*(name for name in native.formats() if name not in OWN_FORMATS), "NVFP4", "F8_E4M3"]
_NEW_TOKENS, _VOCABULARY = 64, 512
_JOBS = ((512, 1), (1, _NEW_TOKENS))
# A virtual machine hands freed memory back to its host for some seconds after llama-bench ends,
# which slows whatever is timed meanwhile.
_SETTLING_SECONDS = 4


def _our_rate(llm: LLM, prompt_tokens: int, new_tokens: int) -> float:
    prompt, start = random.choices(range(_VOCABULARY), k=prompt_tokens), time.perf_counter()
    llm.generate([prompt], max_tokens=new_tokens, ignore_eos=True)
    return max(prompt_tokens, new_tokens) / (time.perf_counter() - start)


def _peer_rates(program: str, file: Path, threads: int) -> list[float]:
    """llama-bench warms up by itself."""
    flags = f"-t {threads} -p 512 -n {_NEW_TOKENS} -r 1 -ngl 0 -lm none -o json".split()
    output = subprocess.check_output([program, "-m", file, *flags], stderr=subprocess.DEVNULL)
    return [result["avg_ts"] for result in json.loads(output)]


def _compare(file: Path, arguments: argparse.Namespace) -> list[str]:
    threads, ours, theirs = arguments.threads, [], []
    llm = LLM(file.parent, gguf_path=file, cpu_infer=threads, cache_lens=1024, max_batch_size=1)
    _our_rate(llm, 512, 2)
    for _ in range(arguments.rounds):
        theirs.append(_peer_rates(arguments.llama_bench, file, threads))
        time.sleep(_SETTLING_SECONDS)
        ours.append([_our_rate(llm, *job) for job in _JOBS])
    pairs = zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    return [cell for pair in pairs for cell in (*map(report.figure, pair), report.ratio(*pair))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama_bench", required=True)
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(f"{report.cpu_name()}; {arguments.threads} threads, {choose_isa()}")
    columns = ("ktserve", "llama.cpp", "Ratio")
    report.print_heading(
        "Format", *(f"{n}, {c}" for n in ("512 tokens", "1 token") for c in columns)
    )
    for name in arguments.formats:
        shape = Shape(layers=2, heads=2, kv_heads=1, vocabulary=_VOCABULARY, expert_format=name)
        with tempfile.TemporaryDirectory() as folder:
            file = write_model(Path(folder), shape)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                report.print_row(name, *process.submit(_compare, file, arguments).result())


if __name__ == "__main__":
    main()
