"""Mixed requests, some abandoned, against one server: none may be lost, and memory stays flat.

python -m benchmarks.soak [--requests 10000 | --seconds 180] [--clients 16] [-- SERVER FLAGS]

Without flags for the server it serves a small synthetic model.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report, synthetic
from benchmarks.servers import KTSERVE, Server, started

_SMALL = dataclasses.replace(synthetic.SMALL, positions=2048)
_MOST_GROWTH = 1.03


def _request(rng: random.Random) -> tuple[str, dict[str, Any], str]:
    """A route, a body, and what a whole answer contains."""
    stem = random.Random(rng.randrange(20)).choices("abcdefgh ", k=rng.randrange(300))
    text = "".join(stem + rng.choices("abcdefgh ", k=rng.randint(1, 200)))
    tokens, stream = rng.randint(1, 40), rng.random() < 0.6
    chat = {"model": "m", "messages": [{"role": "user", "content": text}], "stream": stream}
    extras: list[dict[str, Any]] = [{}, {"n": 3}, {"presence_penalty": 1}, {"stop": "w1"}]
    extras += [{"logprobs": True}, {"response_format": {"type": "json_object"}}]
    openai_end = "[DONE]" if stream else "finish_reason"
    return rng.choice(
        [
            (
                "/v1/chat/completions",
                chat | {"max_tokens": tokens} | rng.choice(extras),
                openai_end,
            ),
            (
                "/v1/completions",
                {"prompt": text, "max_tokens": tokens, "stream": stream},
                openai_end,
            ),
            ("/v1/messages", chat | {"max_tokens": tokens}, "message_stop" if stream else "usage"),
            ("/api/chat", chat | {"options": {"num_predict": tokens}}, '"done":true'),
        ]
    )


def _send(server: Server, seed: int) -> str:
    rng = random.Random(seed)
    (path, body, ending), fate = _request(rng), rng.random()
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(body)[: -1 if fate < 0.02 else None])
        if fate > 0.85:
            time.sleep(rng.random() / 10)
            return "abandoned"
        response = connection.getresponse()
        text = response.read().decode()
    if fate < 0.02 and response.status == 400:
        return "refused as malformed"
    if response.status == 200 and ending in text and '"error":' not in text:
        return "answered"
    print(f"Request {seed} to {path}: {response.status} {text[-300:]}", file=sys.stderr)
    return "lost"


def _resident(server: Server) -> int:
    parent = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (parent, *parent.children()))


def _left_over(server: Server) -> list[str]:
    """Metrics that should be zero on an idle server which never failed."""
    time.sleep(2)
    with contextlib.closing(server.connect()) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    names = "requests_running|requests_waiting|kv_cache_usage_ratio|engine_restarts_total"
    values = re.findall(rf"^ktserve_({names}) (\S+)", text, re.MULTILINE)
    assert len(values) == 4
    return [f"{name} is {value}" for name, value in values if float(value)]


def soak(server: Server, requests: int, seconds: float, clients: int) -> list[str]:
    """Returns what went wrong."""
    seeds, deadline, sizes = itertools.count(), time.monotonic() + seconds, list[int]()

    def client(_: int) -> Counter[str]:
        outcomes = Counter[str]()
        while (seed := next(seeds)) < requests and time.monotonic() < deadline:
            outcomes[_send(server, seed)] += 1
            sizes.extend([_resident(server)] if seed % 10 == 0 else [])
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        outcomes = sum(pool.map(client, range(clients)), Counter[str]())
    fifths = [max(sizes[: len(sizes) * n // 5 or 1]) for n in range(1, 6)]
    print(report.cpu_name(), dict(outcomes), sep="\n")
    print("Peak RAM by the end of each fifth, MB:", *(size // 10**6 for size in fifths))
    problems = _left_over(server) + [f"{outcomes['lost']} were lost"] * bool(outcomes["lost"])
    return problems + ["memory grew"] * (fifths[-1] > _MOST_GROWTH * fifths[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10000)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = arguments.flags or [
            *(folder, "--gguf_path", str(synthetic.write_model(Path(folder), _SMALL))),
            *("--cpu_infer", "1", "--prefix_cache_ram_gb", "0.01"),
        ]
        with started([*KTSERVE, *flags]) as server:
            server.wait_until_ready()
            problems = soak(server, arguments.requests, arguments.seconds, arguments.clients)
    sys.exit("; ".join(problems) or None)


if __name__ == "__main__":
    main()
