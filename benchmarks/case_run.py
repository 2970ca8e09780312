"""Runs one case: starts its servers, has them take turns at each job, and keeps what they gave."""

import contextlib
import os
import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import jobs, report
from benchmarks.jobs import Job, Outcome
from benchmarks.servers import FAILURES, Server, drop_cached, inside, memory_cgroup, started
from benchmarks.workloads import Case, Side

# Rounding moves a log probability by about 0.01, and by 0.1 where it tips a tie in a router.
_MOST_DISAGREEMENT = 0.2
_LOGGED = re.compile("(?:Experts are read|Context:|cuda:0 holds|.* of experts fit|.*eagerly).*")


@dataclass(eq=False)
class Contender:
    side: Side
    command: list[str]
    is_peer: bool = False
    outcomes: dict[Job, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[Job, str] = field(default_factory=dict)
    answers: list[dict[str, float]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"llama.cpp {self.side.flags}" if self.is_peer else self.side.name or "ktserve"

    def takes(self, job: Job) -> bool:
        return self.side.only is None or job.name in (each.name for each in self.side.only)

    def figures(self, job: Job) -> list[float]:
        return [outcome.figure for outcome in self.outcomes[job]]


def gpu_query(name: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={name}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def _disagreement(one: dict[str, float], other: dict[str, float]) -> float:
    """Over the first one's five likeliest tokens. One that the other lacks counts as its last."""
    floor, likeliest = min(other.values()), sorted(one, key=one.__getitem__)[-5:]
    return statistics.mean(abs(one[token] - other.get(token, floor)) for token in likeliest)


def _decode_remark(outcomes: list[Outcome], counts: list[int]) -> str:
    """`counts` are ktserve's accepted drafts, and its experts in VRAM, fetched and on the CPU."""
    timings = [timing for outcome in outcomes for timing in outcome.timings]
    tokens, (accepted, *experts) = sum(t.tokens - 1 for t in timings), counts
    accepted += sum(timing.accepted_drafts for timing in timings)
    remarks = [f"{experts[0] / sum(experts):.0%} hits"] if sum(experts) else []
    remarks += [f"{tokens / max(1, tokens - accepted):.2f} tokens a step"] if accepted else []
    return ", ".join(remarks)


@dataclass
class CaseRun:
    """The first contender is ktserve. A failure costs only one server's figure for one job."""

    case: Case
    contenders: list[Contender]
    file: Path
    rounds: int
    on_gpu: bool
    patience: float  # The seconds that a server may stay silent.
    on_job: Callable[[Job], None] = lambda _: None
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False

    def measure(self) -> None:
        everyone = self.contenders
        for group in [[each] for each in everyone] if self.case.ram_gb else [everyone]:
            with contextlib.ExitStack() as stack:
                servers = self._start(group, stack)
                self._compare_answers()
                for job in self.case.jobs:
                    self._time(job, {c: server for c, server in servers.items() if c.takes(job)})
                    self.on_job(job)
                for contender, server in servers.items():
                    with self._guarded(contender, "stop"):
                        self._finish(contender, server)

    def results(self, job: Job) -> Iterator[dict[str, Any]]:
        """A row for each variant of ktserve, beside the peer's best choice."""
        peers = [each for each in self.contenders if each.is_peer and each.figures(job)]
        best = (max if job.is_rate else min)(
            peers, key=lambda peer: statistics.median(peer.figures(job)), default=None
        )
        for ours in self.contenders:
            if ours.is_peer or not ours.figures(job):
                continue
            remarks = [ours.remarks.get(job, "")]
            remarks += [f"llama.cpp: {best.remarks[job]}"] if best and best.remarks.get(job) else []
            yield {
                "case": self.case.name,
                "job": ", ".join(filter(None, [job.name, ours.side.name])),
                "is_rate": job.is_rate,
                "ktserve": ours.figures(job),
                "llama.cpp": best.figures(job) if best else [],
                "remarks": "; ".join(filter(None, remarks)),
            }

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.case.name}, {text}")
        print(self.notes[-1], flush=True)

    @contextlib.contextmanager
    def _guarded(self, contender: Contender, doing: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.has_failed = True
            self._note(f"{contender.name}: FAILED at {doing}: {type(error).__name__}: {error}")

    def _start(
        self, group: list[Contender], stack: contextlib.ExitStack
    ) -> dict[Contender, Server]:
        """Peers load while ktserve imports, unless starts are timed.

        Two ktserves never start together, as each measures the machine.
        """
        timed = [job for job in self.case.jobs if job.kind == "start"]
        early = {c: self._launch(c, stack) for c in group if c.is_peer and not timed}
        servers = {}
        for contender in group:
            with self._guarded(contender, "start"):
                began = time.perf_counter()
                server = early.get(contender) or self._launch(contender, stack)
                server.wait_until_ready(self.patience)
                seconds = server.complete([300], 2, seed=0).first_text - began
                for job in filter(contender.takes, timed):
                    contender.outcomes[job].append(Outcome(seconds, []))
                servers[contender] = server
        for contender, server in servers.items():
            with self._guarded(contender, "its first answers"):
                prompts = [jobs.random_prompt(f"answer {n}", 300) for n in range(3)]
                contender.answers = list(map(server.likeliest, prompts))
        return servers

    def _launch(self, contender: Contender, stack: contextlib.ExitStack) -> Server:
        command = contender.command
        if self.case.ram_gb and not contender.side.name:
            drop_cached(self.file)
            cap = stack.enter_context(memory_cgroup(int(self.case.ram_gb * 1e9)))
            command = inside(cap, command)
        environment = os.environ | ({} if self.on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        server = stack.enter_context(started(command, env=environment))
        server.patience = self.patience
        return server

    def _compare_answers(self) -> None:
        """They have to match, and be seen not to if the prompts are swapped."""
        ours = self.contenders[0].answers
        for other in self.contenders[1:] if ours else []:
            if theirs := other.answers:
                apart = statistics.median(map(_disagreement, ours, theirs))
                swapped = statistics.median(map(_disagreement, ours, [*theirs[1:], theirs[0]]))
                agrees, other.answers = apart < _MOST_DISAGREEMENT < swapped, []
                self.has_failed |= not agrees
                self._note(
                    f"{other.name}: {'agrees' if agrees else 'DISAGREES'}; log probabilities "
                    f"differ by {apart:.3f}, or {swapped:.3f} with prompts swapped"
                )

    def _time(self, job: Job, servers: dict[Contender, Server]) -> None:
        if job.kind == "start":
            return
        counts = {}
        for contender, server in servers.items():
            with self._guarded(contender, job.name):
                self._prepare(contender, server, job)
                counts[contender] = self._counts(contender, server)
        for turn in range(min(self.rounds, job.most_rounds)):
            for contender, before in list(counts.items()):
                del counts[contender]  # Unless it succeeds.
                with self._guarded(contender, job.name):
                    contender.outcomes[job].append(jobs.run(servers[contender], job, turn))
                    counts[contender] = before
                time.sleep(0.05)  # Lets its threads stop spinning.
        for contender, before in counts.items() if job.kind == "decode" else ():
            with self._guarded(contender, job.name):
                after = self._counts(contender, servers[contender])
                added = [now - then for now, then in zip(after, before, strict=True)]
                contender.remarks[job] = _decode_remark(contender.outcomes[job], added)

    def _prepare(self, contender: Contender, server: Server, job: Job) -> None:
        if not any(outcomes for each, outcomes in contender.outcomes.items() if each.is_rate):
            # The first job runs once more, which fills the caches of experts.
            jobs.run(server, job._replace(name="warm-up", cached_tokens=0), 0)
        if not (self.on_gpu and job.cached_tokens > 16384):
            jobs.prepare(server, job)
            return
        before, began = int(gpu_query("memory.used")), time.perf_counter()
        jobs.prepare(server, job)
        seconds, added = time.perf_counter() - began, int(gpu_query("memory.used")) - before
        self._note(f"{contender.name}: the prompt of {job.name} took {seconds:.2f} s, {added} MiB")

    def _counts(self, contender: Contender, server: Server) -> list[int]:
        if contender.is_peer:
            return [0]
        status = server.get("/status")
        return [status["drafts_accepted"], *status["expert_tally"]]

    def _finish(self, contender: Contender, server: Server) -> None:
        parts = [f"{contender.name}: peak RAM {server.peak_memory() / 1e9:.2f} GB"]
        if self.on_gpu:
            before = int(gpu_query("memory.used"))
            server.stop()
            parts.append(f"VRAM {before - int(gpu_query('memory.used'))} MiB")
        for job in filter(contender.figures, self.case.jobs):
            parts.append(f"{job.name} {report.figure(contender.figures(job))}")
            timings = [t for outcome in contender.outcomes[job] for t in outcome.timings]
            if self.case.ram_gb and timings:
                spans = (t.decoding if job.kind == "decode" else t.prefilling for t in timings)
                size, seconds = map(sum, zip(*spans, strict=True))
                parts.append(f"It read {size / 1e9:.3f} GB from disk in {seconds:.1f} s")
        self._note(". ".join(parts + _LOGGED.findall(server.log())))
