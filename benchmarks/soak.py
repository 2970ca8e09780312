"""Mixed requests against one server, with malformed ones, abandoned ones and engine kills.

python -m benchmarks.soak [--model plain|recurrent] [--requests 10000] [-- SERVER FLAGS]

Without flags for the server it writes and serves a tiny random model, on the CPU. It fails if a
request is lost or answered wrongly, memory grows, /health is slow, or anything is left over.
"""

import argparse
import contextlib
import dataclasses
import http.client
import itertools
import json
import multiprocessing
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report, soak_requests, synthetic
from benchmarks.servers import KTSERVE, Server, started

_MOST_GROWTH = 1.03
_SLOWEST_HEALTH_SECONDS = 0.5
# A request with no answer for this long, retries included, is lost.
_PATIENCE_SECONDS = 300
_FAILURES = ("lost", "answered wrongly")


def _write_plain(folder: Path) -> list[str]:
    shape = dataclasses.replace(synthetic.SMALL, positions=2048, branch_gain=0.5, expert_gain=2.0)
    return [str(folder), "--gguf_path", str(synthetic.write_model(folder, shape))]


def _write_recurrent(folder: Path) -> list[str]:
    """A Qwen3-Next: a delta net and then attention."""
    import torch
    import transformers

    vocabulary = synthetic.SMALL.vocabulary
    sizes: dict[str, Any] = {
        "vocab_size": vocabulary,
        "eos_token_id": vocabulary - 1,
        "max_position_embeddings": 2048,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**sizes)).save_pretrained(folder)
    synthetic.write_tokenizer(folder, vocabulary)
    return [str(folder)]


_MODELS = {"plain": _write_plain, "recurrent": _write_recurrent}


def _connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)


def _get(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(_connect(port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def _probe_health(port: int, slowest: Any, count: Any) -> None:
    while True:
        asked = time.monotonic()
        _get(port, "/health")
        slowest.value, count.value = max(slowest.value, time.monotonic() - asked), count.value + 1
        time.sleep(0.02)


@contextlib.contextmanager
def _health_probed(port: int, problems: list[str]) -> Iterator[None]:
    """From its own process, so that the clients' threads do not delay it."""
    context = multiprocessing.get_context("spawn")
    slowest, count = context.RawValue("d"), context.RawValue("q")
    prober = context.Process(target=_probe_health, args=(port, slowest, count), daemon=True)
    prober.start()
    while not count.value and prober.is_alive():
        time.sleep(0.05)
    yield
    problems += ["/health gave no answer"] * (not prober.is_alive())
    prober.kill()
    print(f"Slowest of {count.value} answers from /health: {slowest.value:.3f} s")
    problems += ["/health was slow"] * (slowest.value > _SLOWEST_HEALTH_SECONDS)


class Soak:
    def __init__(self, server: Server, requests: int, seconds: float, is_exact: bool) -> None:
        self._server, self._requests, self._seconds = server, requests, seconds
        self._api = psutil.Process(server.process.pid)
        self._seeds, self._sent, self._began = itertools.count(), 0, time.monotonic()
        self._engine_is_up = threading.Event()
        self._engine_is_up.set()
        self.kills = 0
        self.interrupted: set[int] = set()
        # Each canary's first answer. Only on the CPU is it the same in any batch.
        self._answers: dict[bytes, str] | None = {} if is_exact else None
        # Each process's greatest resident size, in each fifth of the run.
        self.peaks = {"API": [0] * 5, "engine": [0] * 5}

    @property
    def progress(self) -> float:
        if self._server.process.poll() is not None:
            return 1
        return max(self._sent / self._requests, (time.monotonic() - self._began) / self._seconds)

    def client(self) -> Counter[str]:
        outcomes = Counter[str]()
        with contextlib.closing(_connect(self._server.port)) as connection:
            while self.progress < 1 and (seed := next(self._seeds)) < self._requests:
                self._sent = seed
                try:
                    outcome, detail = self._send(connection, seed)
                except (OSError, http.client.HTTPException) as error:
                    connection.close()
                    outcome, detail = "lost", repr(error)
                if outcome in _FAILURES and outcomes[outcome] < 3:
                    print(f"Request {seed} was {outcome}: {detail}", file=sys.stderr)
                outcomes[outcome] += 1
        return outcomes

    def _send(self, connection: http.client.HTTPConnection, seed: int) -> tuple[str, str]:
        rng = random.Random(seed)
        if (fate := rng.random()) < 0.05:
            path, body = soak_requests.malformed(rng)
            status, text = self._exchange(connection, seed, path, body)
            is_refused = (
                400 <= status < 500 and text.startswith("{") and "error" in json.loads(text)
            )
            return (
                "refused as malformed" if is_refused else "lost",
                f"{path} {status} {text[-300:]}",
            )
        is_canary = fate > 0.95
        path, body, ending = (soak_requests.canary if is_canary else soak_requests.sound)(rng)
        if fate < 0.15:
            self._abandon(rng, path, body)
            return "abandoned", ""
        status, text = self._exchange(connection, seed, path, body)
        if status != 200 or ending not in text or re.search(r'"error":(?!null)', text):
            return "lost", f"{path} {status} {text[-300:]}"
        if is_canary and self._answers is not None:
            answer = json.loads(text)["choices"][0]["text"]
            if answer != (first := self._answers.setdefault(body, answer)):
                return "answered wrongly", f"{answer!r}, where it was {first!r}"
        return "answered", ""

    def _exchange(
        self, connection: http.client.HTTPConnection, seed: int, path: str, body: bytes
    ) -> tuple[int, str]:
        """A request that a kill interrupts must be told so, and is then sent again."""
        while True:
            self._engine_is_up.wait(_PATIENCE_SECONDS)
            was_up, kills = self._engine_is_up.is_set(), self.kills
            connection.request("POST", path, body)
            response = connection.getresponse()
            text = response.read().decode()
            met_a_kill = kills != self.kills or not was_up
            is_told = response.status == 503 or "the engine was killed" in text
            if not (met_a_kill and is_told):
                return response.status, text
            self.interrupted.add(seed)
            # It would idle through the restart for longer than the server keeps it.
            connection.close()

    def _abandon(self, rng: random.Random, path: str, body: bytes) -> None:
        """Leaves within its body, right after it, or once the answer has begun."""
        moment = rng.randrange(3)
        with contextlib.closing(_connect(self._server.port)) as connection:
            sent = body if moment else body[: len(body) // 2]
            connection.request("POST", path, sent, {"Content-Length": str(len(body))})
            if moment == 2:
                connection.getresponse().close()
            else:
                time.sleep(rng.random() / 100)

    def kill_engine(self) -> None:
        """Returns once the server is ready again."""
        self._engine_is_up.clear()
        self.kills += 1
        try:
            [engine] = self._api.children()
            engine.kill()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while _get(self._server.port, "/health")[0] == 200 and time.monotonic() < deadline:
                time.sleep(0.05)
            self._server.wait_until_ready(_PATIENCE_SECONDS)
        finally:
            self._engine_is_up.set()

    def note_memory(self) -> None:
        fifth = min(4, int(5 * self.progress))
        with contextlib.suppress(psutil.Error):
            for name, processes in (("API", [self._api]), ("engine", self._api.children())):
                size = sum(process.memory_info().rss for process in processes)
                self.peaks[name][fifth] = max(self.peaks[name][fifth], size)


def _left_over(server: Server, kills: int, files: int) -> list[str]:
    """What differs from a server that is idle, and failed only when it was killed."""
    time.sleep(1)
    idle = {"requests_running": 0, "requests_waiting": 0, "kv_cache_usage_ratio": 0}
    values = dict(re.findall(r"^ktserve_(\w+) (\S+)", _get(server.port, "/metrics")[1], re.M))
    problems = [
        f"{name} is {values[name]}"
        for name, expected in (idle | {"engine_restarts_total": kills}).items()
        if float(values[name]) != expected
    ]
    # The connections that ask for /health and /metrics may not have closed yet.
    if (more := psutil.Process(server.process.pid).num_fds() - files) > 2:
        problems.append(f"{more} more files are open")
    if (start := server.log().find("Traceback")) >= 0:
        print(server.log()[start : start + 4000], file=sys.stderr)
        problems.append("the log has a traceback")
    return problems


def _fill_word_caches(port: int) -> None:
    """The tokenizer keeps 10,000 words for each thread that calls it, which would pass for a leak.

    Only requests that overlap reach every thread.
    """

    def send_words(seed: int) -> None:
        rng = random.Random(seed)
        with contextlib.closing(_connect(port)) as connection:
            for _ in range(40):
                text = "".join(rng.choices(soak_requests.LETTERS, k=4000))
                connection.request("POST", "/tokenize", json.dumps({"prompt": text}))
                assert "tokens" in json.load(connection.getresponse())

    with ThreadPoolExecutor(48) as clients:
        list(clients.map(send_words, range(48)))


def soak(server: Server, arguments: argparse.Namespace) -> list[str]:
    """Returns what went wrong."""
    _fill_word_caches(server.port)
    problems, files = list[str](), psutil.Process(server.process.pid).num_fds()
    with _health_probed(server.port, problems), ThreadPoolExecutor(arguments.clients) as pool:
        run = Soak(server, arguments.requests, arguments.seconds, is_exact=not arguments.flags)
        began, clients = (
            time.monotonic(),
            [pool.submit(run.client) for _ in range(arguments.clients)],
        )
        while wait(clients, 0.1).not_done:
            # All in the first fifth, so that one engine's memory is watched through the rest.
            if (
                run.kills < arguments.kills
                and run.progress > (run.kills + 1) / (arguments.kills + 1) / 5
            ):
                run.kill_engine()
            run.note_memory()
        outcomes = sum((client.result() for client in clients), Counter[str]())
        print(report.cpu_name())
        print(f"{outcomes.total()} requests in {time.monotonic() - began:.0f} s:", dict(outcomes))
        print(f"{run.kills} kills; {len(run.interrupted)} requests were told so and sent again")
    for name, peaks in run.peaks.items():
        print(f"Peak RAM of the {name} in each fifth, MB:", *(size // 10**6 for size in peaks))
        problems += [f"the {name}'s memory grew"] * (max(peaks[2:]) > _MOST_GROWTH * max(peaks[:2]))
    problems += [f"{outcomes[kind]} were {kind}" for kind in _FAILURES if outcomes[kind]]
    problems += ["it ended before all the kills"] * (run.kills < arguments.kills)
    if server.process.poll() is not None:
        return [*problems, f"the server ended:\n{server.log()[-3000:]}"]
    return problems + _left_over(server, run.kills, files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(_MODELS), default="plain")
    parser.add_argument("--requests", type=int, default=10000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop sooner")
    parser.add_argument("--clients", type=int, default=48)
    # A fifth fault within ten minutes ends the server, by design.
    parser.add_argument("--kills", type=int, choices=range(5), default=2)
    parser.add_argument("--threads", default="1", help="of the tiny model's engine")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # A pool this small is full within seconds, and then evicts to RAM all the time.
        flags = arguments.flags or [
            *_MODELS[arguments.model](Path(folder)),
            *("--device", "cpu", "--cpu_infer", arguments.threads, "--max_batch_size", "32"),
            *("--cache_lens", "4096", "--prefix_cache_ram_gb", "0.005"),
        ]
        with started([*KTSERVE, *flags]) as server:
            server.wait_until_ready()
            problems = soak(server, arguments)
    sys.exit("; ".join(problems) or None)


if __name__ == "__main__":
    main()
