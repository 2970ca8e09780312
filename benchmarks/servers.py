"""Starts a server on loopback and times requests to it. ktserve and llama.cpp are driven alike."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import psutil

KTSERVE = [sys.executable, "-m", "ktserve"]
# What a server that hangs, dies or refuses causes here.
FAILURES = (OSError, RuntimeError, ValueError, LookupError, http.client.HTTPException, psutil.Error)
_ports_given: set[int] = set()


class Timing(NamedTuple):
    """Clock readings. A token counts when a chunk with text arrives."""

    sent: float
    first_text: float
    last_text: float
    tokens: int
    # Bytes that the server read from disk before the first text, and after.
    prefill_reads: int
    decode_reads: int
    accepted_drafts: int  # As llama.cpp reports them.

    @property
    def prefilling(self) -> tuple[int, float]:
        return self.prefill_reads, self.first_text - self.sent

    @property
    def decoding(self) -> tuple[int, float]:
        return self.decode_reads, self.last_text - self.first_text


def _bytes_read(processes: list[psutil.Process]) -> int:
    return sum(process.io_counters().read_bytes for process in processes)


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log_file: Path
    patience: float = 600  # The seconds that it may leave a request waiting.

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.patience)

    def wait_until_ready(self, seconds: float = 900) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), contextlib.closing(self.connect()) as connection:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"the server did not start:\n{self.log()[-3000:]}")

    def peak_memory(self) -> int:
        """The sum of its processes' greatest resident sizes."""
        files = [Path(f"/proc/{process.pid}/status") for process in self._family]
        lines = (line for file in files for line in file.read_text().splitlines())
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))

    @cached_property
    def _family(self) -> list[psutil.Process]:
        """Listed once, as that takes long enough to hold back the streams of a job."""
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def get(self, path: str) -> Any:
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def post(self, path: str, body: str) -> Any:
        with contextlib.closing(self.connect()) as connection:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            return json.load(connection.getresponse())

    def likeliest(self, prompt: list[int]) -> dict[str, float]:
        """The log probabilities of the 20 likeliest next tokens, by their text."""
        body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 20})
        scores = self.post("/v1/completions", body)["choices"][0]["logprobs"]
        # llama.cpp answers in the shape of a chat completion.
        if "content" in scores:
            return {top["token"]: top["logprob"] for top in scores["content"][0]["top_logprobs"]}
        return scores["top_logprobs"][0]

    def stream(
        self, prompt: list[int], max_tokens: int, seed: int, **fields: Any
    ) -> Generator[dict[str, Any], None, None]:
        """Its first event is empty, and comes just before the request is sent."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": seed}
        body |= {"temperature": 1.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        data, headers = json.dumps(body | fields), {"Content-Type": "application/json"}
        with contextlib.closing(self.connect()) as connection:
            yield {}
            connection.request("POST", "/v1/completions", data, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"{response.status}: {response.read()[:1000]!r}")
                yield from (json.loads(ln[6:]) for ln in response if ln.startswith(b"data: {"))

    def complete(
        self, prompt: list[int], max_tokens: int, seed: int, most_cached: int = 0, **fields: Any
    ) -> Timing:
        events, times = self.stream(prompt, max_tokens, seed, **fields), []
        ending: dict[str, Any] = {}
        reads = [_bytes_read(self._family)]
        next(events)
        sent = time.perf_counter()
        for event in events:
            ending |= {key: event[key] for key in ("usage", "timings", "error") if event.get(key)}
            if any(choice["text"] for choice in event.get("choices", [])):
                times.append(time.perf_counter())
                if len(times) == 1:
                    reads.append(_bytes_read(self._family))
        if not times and max_tokens <= 2:  # So few tokens may be only part of a character.
            times, reads = [time.perf_counter()], [*reads, _bytes_read(self._family)]
        usage = ending.get("usage", {})
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        if usage.get("completion_tokens") != max_tokens or cached > most_cached + 1 or not times:
            raise RuntimeError(f"not the work that was asked for: {ending}\n{self.log()[-3000:]}")
        read = (reads[1] - reads[0], _bytes_read(self._family) - reads[1])
        accepted = ending.get("timings", {}).get("draft_n_accepted", 0)
        return Timing(sent, times[0], times[-1], max_tokens, *read, accepted)


@contextlib.contextmanager
def memory_cgroup(size: int) -> Iterator[Path]:
    """It counts the page cache too. Making one takes root, and cgroups of version 2."""
    root = Path("/sys/fs/cgroup")
    (root / "cgroup.subtree_control").write_text("+memory")
    group = Path(tempfile.mkdtemp(prefix="ktserve-", dir=root))
    try:
        (group / "memory.max").write_text(str(size))
        with contextlib.suppress(OSError):
            (group / "memory.swap.max").write_text("0")
        yield group
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def inside(group: Path, command: list[str]) -> list[str]:
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group), *command]


def drop_cached(file: Path) -> None:
    """Pages that another process read count against that one's cgroup."""
    with file.open("rb") as opened:
        os.fdatasync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _new_port() -> int:
    """Not one given before, as its server may have yet to bind it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    if port in _ports_given:
        return _new_port()
    _ports_given.add(port)
    return port


@contextlib.contextmanager
def started(command: list[str], **options: Any) -> Iterator[Server]:
    """The server may still be loading. `options` go to Popen."""
    port = _new_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        server = Server(process, port, Path(log.name))
        try:
            yield server
        finally:
            server.stop()
