"""What is timed on a server, which is the same for ktserve and llama.cpp."""

import contextlib
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from benchmarks.servers import Server, Timing

PENALTY: dict[str, Any] = {"presence_penalty": 1.5}
SCHEMA: dict[str, Any] = {"json_schema": {"type": "string", "minLength": 1500}}
# Ids that every benchmark's vocabulary has, and that are whole words in synthetic ones.
_TOKENS = range(300, 49000)
# llama.cpp attends over whatever its idle slots hold, so each prompt replaces the one before.
_FIRST_SLOT: dict[str, Any] = {"id_slot": 0}


class Job(NamedTuple):
    """Prefill and decode are in tokens a second, a start in seconds, and the others in ms."""

    name: str
    kind: Literal["prefill", "decode", "first token", "pause", "start"]
    prompt_tokens: int = 0
    new_tokens: int = 2
    streams: int = 1
    cached_tokens: int = 0  # Sent once before, and then in front of the prompt.
    fields: str = "{}"  # More of the request, as JSON.
    most_rounds: int = 1000

    @property
    def is_rate(self) -> bool:
        return self.kind in ("prefill", "decode")


class Outcome(NamedTuple):
    figure: float
    timings: list[Timing]


def random_prompt(seed: str, length: int) -> list[int]:
    return random.Random(seed).choices(_TOKENS, k=length)


def _history(job: Job, turn: int) -> list[int]:
    """Each turn goes on from the last, as in a conversation, so the long part is computed once.

    It begins as the first turn of `prefill N` did, which may have left it in the cache.
    """
    if not job.cached_tokens:
        return []
    start = random_prompt(f"prefill {job.cached_tokens} 0 0", job.cached_tokens)
    earlier = (random_prompt(f"{job.name} {n} 0", job.prompt_tokens) for n in range(turn))
    return [*start, *itertools.chain(*earlier)]


def prepare(server: Server, job: Job) -> None:
    if history := _history(job, 0):
        server.complete(history, 2, 0, most_cached=len(history), **_FIRST_SLOT)
    elif job.streams > 1:
        run(server, job._replace(name=f"before {job.name}", new_tokens=4), 0)


def run(server: Server, job: Job, turn: int) -> Outcome:
    history, fields = _history(job, turn), json.loads(job.fields)
    fields |= _FIRST_SLOT if job.streams == 1 else {}
    seeds = (f"{job.name} {turn} {stream}" for stream in range(job.streams))
    prompts = [history + random_prompt(seed, job.prompt_tokens) for seed in seeds]
    if job.kind == "pause":
        return Outcome(1e3 * _longest_pause(server, prompts[0]), [])

    def complete(prompt: list[int]) -> Timing:
        return server.complete(prompt, job.new_tokens, prompt[-1], len(history), **fields)

    with ThreadPoolExecutor(job.streams) as pool:
        timings = list(pool.map(complete, prompts))
    waited = timings[0].first_text - timings[0].sent
    if job.kind != "decode":
        return Outcome(job.prompt_tokens / waited if job.is_rate else 1e3 * waited, timings)
    # By the wall clock: streams' own rates would add up even if they ran one after another.
    seconds = max(t.last_text for t in timings) - min(t.first_text for t in timings)
    return Outcome(sum(t.tokens - 1 for t in timings) / seconds, timings)


def _longest_pause(server: Server, prompt: list[int]) -> float:
    """Between two tokens of a stream, from when the prompt is sent until it has been answered."""
    events = server.stream(prompt[:-33:-1], 8192, seed=0, id_slot=1)
    with ThreadPoolExecutor(1) as pool, contextlib.closing(events):
        clock = (time.perf_counter() for event in events if event.get("choices"))
        times = list(itertools.islice(clock, 8))[-1:]
        answer = pool.submit(server.complete, prompt, 2, seed=0, **_FIRST_SLOT)
        for now in clock:
            times.append(now)
            if answer.done():
                answer.result()
                return max(later - earlier for earlier, later in itertools.pairwise(times))
    raise RuntimeError("the stream ended before the prompt was answered")
