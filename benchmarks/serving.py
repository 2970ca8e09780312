"""ktserve beside llama.cpp over HTTP, in tokens a second. Both stay loaded and take turns.

python -m benchmarks.serving cpu --llama_server PATH --model_path FOLDER --gguf_path FILE
python -m benchmarks.serving hybrid --llama_server PATH --model_path SYNTHETIC_FOLDER
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.servers import KTSERVE, Server, started
from benchmarks.synthetic import set_routing


class Job(NamedTuple):
    name: str
    prompt_tokens: int
    new_tokens: int = 0  # With none, the prompt is what is timed.
    streams: int = 1


class Case(NamedTuple):
    name: str
    our_flags: str
    peer_flags: str
    jobs: list[Job]
    skewed: bool = False


_PREFILL, _DECODE = Job("prefill 512", 512), Job("decode", 512, 128)
_LONG_PREFILL, _FOUR = Job("prefill 8192", 8192), Job("decode, 4 streams", 32, 48, 4)
_OFFLOADED = "-cmoe -b 8192 -ub 8192"
_CACHED = f"{_OFFLOADED} --moe-cache-mib 4400"
_HYBRID_CASES = {
    "ram": Case(
        "Experts in RAM",
        "--gpu_experts 0",
        _OFFLOADED,
        [_DECODE, _FOUR, _PREFILL, _LONG_PREFILL, Job("decode at 32K", 32768, 64)],
    ),
    "quarter": Case("A quarter in VRAM, uniform", "--gpu_experts 32", _CACHED, [_DECODE]),
    "skewed": Case("A quarter in VRAM, skewed", "--gpu_experts 32", _CACHED, [_DECODE], True),
    "vram": Case("All in VRAM", "", "-b 4096 -ub 4096", [_DECODE, _PREFILL, _LONG_PREFILL]),
    # For 10 layers from benchmarks.families. They take 4 GB of a card, and their 7 of the 58 expert
    # layers get 3 GB more as their share of 24.
    "deepseek": Case("DeepSeek-V3", "--gpu_memory_gb 7", _OFFLOADED, [_DECODE, _LONG_PREFILL]),
}


def _rate(server: Server, job: Job, seed: int) -> float:
    rng = random.Random(f"{job.name} {seed}")
    prompts = [rng.choices(range(300, 49000), k=job.prompt_tokens) for _ in range(job.streams)]
    with ThreadPoolExecutor(job.streams) as pool:
        timings = list(pool.map(lambda p: server.complete(p, job.new_tokens or 2, p[0]), prompts))
    if not job.new_tokens:
        return job.prompt_tokens / (timings[0].first_text - timings[0].sent)
    # Each stream's own rate, so that one that starts early does not count the others' prefill.
    return sum((t.tokens - 1) / (t.last_text - t.first_text) for t in timings)


def _compare(case: Case, ours: Server, peer: Server, rounds: int) -> Iterator[dict[str, Any]]:
    for job in case.jobs:
        runs: dict[str, list[float]] = {"ktserve": [], "llama.cpp": []}
        is_long, log_start = job.prompt_tokens > 10000, 0
        # Round 0 warms both up, and is not counted.
        for turn in range(1, 2) if is_long else range(rounds + 1):
            log_start = len(ours.log()) if turn == 1 else log_start
            for name, server in (("ktserve", ours), ("llama.cpp", peer)):
                rate = _rate(server, job, turn)
                runs[name] += [rate] * (turn > 0)
                # Lets its threads stop spinning.
                time.sleep(0.1)
        tallies = re.findall(
            r"(\d+) in VRAM, (\d+) fetched, (\d+) on the CPU", ours.log()[log_start:]
        )
        needed = sum(int(count) for tally in tallies for count in tally)
        hits = (
            f"{sum(int(t[0]) for t in tallies) / needed:.0%}" if needed and job.new_tokens else ""
        )
        figures = map(report.figure, runs.values())
        report.print_row(case.name, job.name, *figures, report.ratio(*runs.values()), hits)
        yield {"case": case.name, "job": job.name, "hits": hits, **runs}


def _gpu_query(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def _run_case(case: Case, arguments: argparse.Namespace, notes: list[str]) -> list[dict[str, Any]]:
    file, on_gpu = str(arguments.gguf_path), arguments.workload == "hybrid"
    ours = [*KTSERVE, "--model_path", str(arguments.model_path), "--gguf_path", file]
    ours += ["--log_level", "debug", *case.our_flags.split()]
    peer = [arguments.llama_server, "-m", file, "--cache-ram", "0", *case.peer_flags.split()]
    environment = os.environ | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    with contextlib.ExitStack() as stack:
        servers = []
        # One after the other, as ktserve measures the machine while it starts.
        for command in (ours, peer):
            servers.append(stack.enter_context(started(command, env=environment)))
            servers[-1].wait_until_ready()
        results = list(_compare(case, servers[0], servers[1], arguments.rounds))
        memory = [f"{server.peak_memory() / 1e9:.2f}" for server in servers]
        note = f"{case.name}: peak RAM {memory[0]} GB against {memory[1]}"
        if on_gpu:
            both = int(_gpu_query("memory.used"))
            servers[1].process.kill()
            servers[1].process.wait()
            own = int(_gpu_query("memory.used"))
            note += f", VRAM {own} MiB against {both - own}"
        notes.append(". ".join([note, *re.findall("Experts are read.*", servers[0].log())]))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["cpu", "hybrid"])
    parser.add_argument("--llama_server", required=True)
    parser.add_argument("--model_path", type=Path, required=True)
    parser.add_argument("--gguf_path", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--cases", nargs="+", choices=_HYBRID_CASES, default=list(_HYBRID_CASES)[:-1]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to save every run")
    arguments = parser.parse_args()
    arguments.gguf_path = arguments.gguf_path or next(arguments.model_path.glob("*.gguf"))
    threads, hardware = arguments.threads, report.cpu_name()
    if arguments.workload == "cpu":
        flags = (f"--cpu_infer {threads} --cache_lens 4096", f"-t {threads} -c 4096 -np 1")
        cases = [
            Case(
                "CPU only",
                *flags,
                [_PREFILL, Job("decode", 16, 128), _DECODE._replace(name="decode after 512")],
            )
        ]
    else:
        hardware += f", {_gpu_query('name')}"
        shared = f" -ngl 99 -fa on -lm none -t {threads} -c 40960 -np 4 -kvu"
        chosen = [_HYBRID_CASES[name] for name in arguments.cases]
        cases = [case._replace(peer_flags=case.peer_flags + shared) for case in chosen]
    print(hardware)
    report.print_heading("Placement", "Job", "ktserve", "llama.cpp", "Ratio", "Cache hits")
    results: list[dict[str, Any]] = []
    notes: list[str] = []
    for case in cases:
        if arguments.workload == "hybrid" and case.name != "DeepSeek-V3":
            set_routing(arguments.gguf_path, case.skewed)
        results += _run_case(case, arguments, notes)
        if arguments.json:
            saved = {"hardware": hardware, "results": results, "notes": notes}
            arguments.json.write_text(json.dumps(saved, indent=1))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
