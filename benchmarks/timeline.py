"""Where a GPU step's time goes, kernel by kernel, with its experts checked against the reference.

    python -m benchmarks.timeline FOLDER [--jobs 1x512+33 1x400+1@16384] [any of ktserve's flags]

A job is STREAMSxPROMPT+NEW, then @CACHED for a prefix that was seen before, and :penalty, :schema
or :greedy. With one new token its prompts are timed, and otherwise the steps in which all decode.
"""

import argparse
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.jobs import PENALTY, SCHEMA
from ktserve.cli.flags import parse
from ktserve.kernels.references import relative_error, routed_experts
from ktserve.llm import LLM
from ktserve.logs import log_to_stderr
from ktserve.operators import Experts

# Three products whose inputs the CPU rounds to bytes.
_TOLERANCE = 0.045
_LEAST_GAP_US = 20
_OPTIONS = {"": {}, "penalty": PENALTY, "schema": SCHEMA, "greedy": {"temperature": 0}}
_JOB = re.compile(rf"(\d+)x(\d+)\+(\d+)(?:@(\d+))?(?::({'|'.join(_OPTIONS)}))?")


@dataclass
class Timed:
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0


class Span(NamedTuple):
    """Of a kernel or a copy, in microseconds."""

    end: float
    start: float
    name: str


def check_experts(llm: LLM) -> None:
    """Compares one layer, through every path, with the same weights dequantised in float32."""
    model = llm._engine.model
    layer = [m for m in model.trunk.modules() if isinstance(m, Experts)][1]
    stored, config = layer.stored_experts, layer.config
    count, top_k = len(stored), config.num_experts_per_tok

    @cache
    def values(expert: int) -> list[torch.Tensor]:
        return [torch.from_numpy(matrix.to_floats()) for matrix in stored[expert]]

    for tokens in (1, 4, 100, 2048):
        x = torch.randn(tokens, config.hidden_size)
        weights, ids = torch.rand(tokens, count).topk(top_k)
        # Dequantising is slow, so the tokens that are checked share experts from across the layer.
        ids[:4] = torch.arange(top_k) * (count // top_k)
        got = layer(*(t.to(model.kernels.device) for t in (x, ids, weights))).cpu()[:4]
        x, ids, weights = x[:4], ids[:4], weights[:4]
        error = relative_error(got, routed_experts(values, x, ids, weights))
        ids[0, 0] = count - 1
        swapped = relative_error(got, routed_experts(values, x, ids, weights))
        print(f"{tokens} tokens: error {error:.4f}, or {swapped:.3f} with one expert swapped")
        if not error < _TOLERANCE < swapped:
            raise SystemExit("the experts do not match the reference")


def run_job(llm: LLM, job: str, profiler: Any = None) -> Timed:
    if not (parts := _JOB.fullmatch(job)):
        raise SystemExit(f"{job} is not a job; see --help")
    streams, prompt_tokens, new_tokens, cached = (int(n or 0) for n in parts.groups()[:4])
    engine, timed, is_over = llm._engine, Timed(), False
    words = range(300, engine.limits.vocabulary - 1)
    if prefix := random.choices(words, k=cached):
        llm.generate([prefix], max_tokens=2)
    prompts = [prefix + random.choices(words, k=prompt_tokens) for _ in range(streams)]
    step, start = engine.step, 0.0

    def timed_step() -> Any:
        nonlocal start, is_over
        decoding = sum(sequence.generated > 0 for sequence in engine.scheduler.running)
        if not start and (decoding == streams or new_tokens == 1):
            if profiler:
                profiler.start()
            start = time.perf_counter()
        outputs = step()
        if start and not is_over:
            timed.seconds = time.perf_counter() - start
            timed.steps, timed.tokens = timed.steps + 1, timed.tokens + len(outputs)
            is_over = new_tokens > 1 and any(output.finish for output in outputs)
            if is_over and profiler:
                profiler.stop()
        return outputs

    vars(engine)["step"] = timed_step
    options: Any = {"temperature": 1, "top_k": 40} | _OPTIONS[parts[5] or ""]
    llm.generate(prompts, max_tokens=new_tokens, ignore_eos=True, **options)
    del vars(engine)["step"]
    if not start:
        raise SystemExit(f"The streams of {job} never all decoded at once; ask for more new tokens")
    if profiler and not is_over:
        profiler.stop()
    return timed if new_tokens > 1 else Timed(timed.seconds, 1, streams * prompt_tokens)


def print_rate(llm: LLM, job: str) -> None:
    """The better of two runs, or one that takes over a second."""
    before = llm._engine.status()
    runs = [run_job(llm, job)]
    if runs[0].seconds < 1:
        before = llm._engine.status()
        runs.append(run_job(llm, job))
    after, best = llm._engine.status(), max(runs, key=lambda run: run.tokens / run.seconds)
    rate, each = best.tokens / best.seconds, best.seconds / best.steps * 1e3
    line = f"{job}: {each:.2f} ms a step, {rate:.1f} tokens/s"
    if drafted := after.drafted - before.drafted:
        accepted = after.drafts_accepted - before.drafts_accepted
        line += f", {best.tokens / best.steps:.2f} tokens a step, {accepted} of {drafted} drafts"
    tally = [now - then for now, then in zip(after.expert_tally, before.expert_tally, strict=True)]
    if sum(tally):
        shares = (count / sum(tally) for count in tally)
        line += "; experts {:.0%} in VRAM, {:.0%} fetched, {:.0%} on the CPU".format(*shares)
    print(line, flush=True)


def print_vram() -> None:
    """Counts the whole GPU, so nothing else may use it, and no profiler may have started."""
    free, total = torch.cuda.mem_get_info()
    own = total - free - torch.cuda.memory_reserved()
    peak = own + torch.cuda.max_memory_reserved()
    print(f"Peak VRAM {peak / 1e9:.2f} GB, of which CUDA itself has {own / 1e9:.2f}")


def times_by_kernel(spans: Iterable[Span]) -> dict[str, list[float]]:
    """Kernels may start early and wait, so each counts from the end of the one before it.

    With the gaps they then add up to the whole time. Copies run beside them, and count in full.
    """
    times: dict[str, list[float]] = defaultdict(list)
    last = None
    for span in sorted(spans):
        if span.name.startswith(("Memcpy HtoD", "Memcpy DtoH")):
            times[f"(beside) {span.name}"].append(span.end - span.start)
            continue
        gap = span.start - last.end if last else 0
        times[span.name[:48]].append(span.end - span.start + min(gap, 0))
        if last and gap > _LEAST_GAP_US:
            times[f"idle from {last.name[:24]} to {span.name[:24]}"].append(gap)
        elif gap > 0:
            times["idle in short gaps"].append(gap)
        last = span
    return times


def profile(llm: LLM, job: str, trace: Path | None = None, lines: int = 24) -> None:
    profiler: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    timed = run_job(llm, job, profiler)
    # The profiler's own list of events takes ten times as long to build.
    results = profiler.profiler.kineto_results
    origin, steps = results.trace_start_ns(), timed.steps
    times = times_by_kernel(
        Span((event.end_ns() - origin) / 1e3, (event.start_ns() - origin) / 1e3, event.name())
        for event in results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    kernels = [each for name, each in times.items() if not name.startswith(("idle", "(beside)"))]
    busy, count = sum(map(sum, kernels)) / steps / 1e3, sum(map(len, kernels)) / steps
    print(f"\n{job}: {count:.0f} kernels take {busy:.2f} of {timed.seconds / steps * 1e3:.2f} ms")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:lines]:
        calls = f"{len(each) / steps:6.1f} x {sum(each) / len(each):7.1f} us"
        print(f"{sum(each) / steps / 1e3:8.3f} ms {calls}  {name}", flush=True)
    if trace:
        profiler.export_chrome_trace(str(trace))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="*", default=["1x512+33", "4x32+17", "1x512+1", "1x8192+1"])
    parser.add_argument("--profiles", nargs="*", help="the jobs to profile, if not the same")
    parser.add_argument("--trace", type=Path, help="where to save the last job, for Perfetto")
    arguments, flags = parser.parse_known_args()
    log_to_stderr("info")
    folder = arguments.folder
    llm = LLM(folder, gguf_path=folder, **parse(flags, {}).values)
    for job in arguments.jobs:
        print_rate(llm, job)
    if llm._engine.model.runtime.gpus:
        print_vram()
        for job in arguments.jobs if arguments.profiles is None else arguments.profiles:
            profile(llm, job, arguments.trace)
    with torch.inference_mode():
        check_experts(llm)


if __name__ == "__main__":
    main()
