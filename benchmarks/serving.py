"""ktserve beside llama.cpp over HTTP. Both stay loaded and take turns.

python -m benchmarks.serving cpu --llama_server PATH --model_path FOLDER --gguf_path FILE
python -m benchmarks.serving hybrid --llama_server PATH --model_path SYNTHETIC_FOLDER
"""

import argparse
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from benchmarks import jobs, qwen35, report
from benchmarks.case_run import CaseRun, Contender, gpu_query
from benchmarks.chart import HEADING, cells
from benchmarks.jobs import Job
from benchmarks.servers import KTSERVE, started
from benchmarks.synthetic import set_routing
from benchmarks.workloads import CPU_CASES, HYBRID_CASES, Case, Side
from ktserve.weights.gguf_files import find_gguf_shards

# Each one's cases, and those that run unless some are named.
_WORKLOADS = {
    "cpu": (CPU_CASES, ["short"]),
    "hybrid": (HYBRID_CASES, ["ram", "quarter", "skewed", "vram"]),
}


def _peer_command(arguments: argparse.Namespace, threads: int, flags: str) -> list[str]:
    """Prompts always get every thread."""
    counts = ["-t", str(threads), "-tb", str(arguments.threads)]
    file = str(arguments.gguf_path)
    return [arguments.llama_server, "-m", file, "--cache-ram", "0", *counts, *flags.split()]


def _best_peer_threads(arguments: argparse.Namespace, case: Case) -> int:
    """Decode is bound by memory, and is often faster with a few CPUs left over."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if arguments.workload == "cpu" else {}

    def rate(threads: int) -> float:
        command = _peer_command(arguments, threads, case.peers[0].flags)
        with started(command, env=os.environ | hidden) as server:
            server.wait_until_ready()
            return max(jobs.run(server, Job("", "decode", 8, 32), n).figure for n in range(3))

    most = arguments.threads
    counts = sorted({most, max(1, most - 1), max(1, most * 3 // 4)})
    # Each twice, as one slow spell of the machine would leave the peer with the wrong count.
    return max(counts + counts, key=rate)


def _contenders(arguments: argparse.Namespace, case: Case) -> list[Contender]:
    """Those that have a job. Speculation is off unless a case's later flag turns it on."""
    ours = [*KTSERVE, "--model_path", str(arguments.model_path), "--speculation", "off"]
    ours += ["--gguf_path", str(arguments.gguf_path), *case.our_flags.split()]
    ours += ["--cpu_infer", str(arguments.threads)] if arguments.workload == "cpu" else []
    ours += shlex.split(arguments.flags)
    contenders = [Contender(s, ours + s.flags.split()) for s in (Side(""), *case.variants)]
    for side in case.peers if arguments.llama_server else []:
        only = [
            job for job in side.only or case.jobs if re.fullmatch(arguments.peer_jobs, job.name)
        ]
        for more in arguments.peer_flags or [""]:
            choice = Side(f"{side.flags} {more}".strip(), only)
            command = _peer_command(arguments, arguments.peer_threads, choice.flags)
            contenders.append(Contender(choice, command, is_peer=True))
    return [each for each in contenders if any(map(each.takes, case.jobs))]


def _chosen_jobs(arguments: argparse.Namespace, case: Case) -> list[Job]:
    def shrunk(job: Job) -> Job:
        sizes = {n: getattr(job, n) for n in ("prompt_tokens", "new_tokens", "cached_tokens")}
        less: Any = {n: max(min(size, 8), size // arguments.shrink) for n, size in sizes.items()}
        return job._replace(**less)

    return [shrunk(job) for job in case.jobs if re.fullmatch(arguments.jobs, job.name)]


def _run(arguments: argparse.Namespace, case: Case, saved: dict[str, Any]) -> bool:
    """Whether nothing failed. Each job's figures are printed and saved as it ends."""
    file, earlier = arguments.gguf_path, {key: saved[key] for key in ("results", "notes")}
    if case.skew is not None:
        set_routing(file, case.skew)
    if case.head:
        qwen35.set_head(file, case.head)
    case = case._replace(jobs=_chosen_jobs(arguments, case))
    on_gpu, contenders = arguments.workload == "hybrid", _contenders(arguments, case)
    run = CaseRun(case, contenders, file, arguments.rounds, on_gpu, arguments.patience)

    def save() -> None:
        saved["results"] = earlier["results"] + [r for job in case.jobs for r in run.results(job)]
        saved["notes"] = earlier["notes"] + run.notes
        if arguments.json:
            arguments.json.write_text(json.dumps(saved, indent=1))

    def show(job: Job) -> None:
        for result in run.results(job):
            report.print_row(*cells(result))
        save()

    run.on_job = show
    run.measure()
    save()
    return not run.has_failed


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=_WORKLOADS)
    add("--llama_server", help="without it, ktserve runs alone")
    add("--model_path", type=Path, required=True)
    add("--gguf_path", type=Path)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--peer_threads", type=int, help="for its decode; the best of three if unset")
    add("--cases", nargs="+", choices=[*CPU_CASES, *HYBRID_CASES])
    add("--jobs", default=".*", help="a regular expression for the names of those to run")
    add("--peer_jobs", default=".*", help="the same, for those that llama.cpp runs too")
    add("--flags", default="", help="more for ktserve")
    add("--peer_flags", action="append", help="more for llama.cpp; if repeated, each is a choice")
    add("--rounds", type=int, default=3)
    add("--patience", type=float, default=900, help="the seconds that a server may stay silent")
    add("--shrink", type=int, default=1, help="divides every length, for a rehearsal")
    add("--json", type=Path, help="where to save every run")
    arguments = parser.parse_args()
    known, usual = _WORKLOADS[arguments.workload]
    if others := [name for name in arguments.cases or [] if name not in known]:
        parser.error(f"{others[0]} is not a case of the {arguments.workload} workload")
    arguments.cases = [known[name] for name in arguments.cases or usual]
    arguments.gguf_path = arguments.gguf_path or find_gguf_shards(arguments.model_path)[0]
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    hardware, cases, notes = report.cpu_name(), arguments.cases, []
    if arguments.workload == "hybrid":
        hardware += f", {gpu_query('name')}"
    if arguments.llama_server:
        arguments.peer_threads = arguments.peer_threads or _best_peer_threads(arguments, cases[0])
        notes.append(f"llama.cpp decodes on {arguments.peer_threads} threads")
    if arguments.shrink > 1:
        notes.append(f"A rehearsal: lengths are divided by {arguments.shrink}")
    if any(case.ram_gb for case in cases):
        from ktserve.experts.disk import measure_disk  # It imports torch, which takes seconds.

        notes.append(f"The disk reads {measure_disk(arguments.gguf_path) / 1e9:.2f} GB/s")
    print(hardware, *notes, sep="\n")
    report.print_heading(*HEADING)
    saved = {"hardware": hardware, "results": [], "notes": notes}
    if failed := [case.name for case in cases if not _run(arguments, case, saved)]:
        raise SystemExit(f"A server failed, or the answers differ: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
