"""Restarts, shutdown, bursts and clients that stop reading."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil
import pytest

from ktserve.api import body_budget, exchange, http_server, service
from ktserve.chat.prompts import Prompts
from tests.hosting import HI, hosted, posted, until, write_model

# Each protocol's stream, and how it tells of an error.
STREAMS = {
    "/v1/chat/completions": ({"messages": HI}, 'data: {"error":'),
    "/v1/completions": ({"prompt": "Hi"}, 'data: {"error":'),
    "/v1/responses": ({"input": "Hi"}, "event: response.failed"),
    "/v1/messages": ({"messages": HI, "max_tokens": 4000}, "event: error"),
    "/api/chat": ({"messages": HI}, '{"error":'),
    "/completion": ({"prompt": "Hi"}, 'data: {"error":'),
}


def restart(up):
    count = len(up.engines)
    up.engines[-1].kill()
    until(lambda: len(up.engines) > count)


def test_a_restart_reads_the_tokenizer_that_goes_with_the_weights(monkeypatch, tmp_path):
    with hosted(monkeypatch, model_path=write_model(tmp_path, "ab")) as up:
        tokenizer = up.host.service.prompts.tokenizer
        (tmp_path / "notes.json").write_text("{}")
        restart(up)
        up.wait_until_ready()
        assert up.host.service.prompts.tokenizer is tokenizer

        before = {file: file.stat() for file in tmp_path.iterdir()}
        write_model(tmp_path, "ab", swapped="ab")
        for file, status in before.items():
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert up.says() == "ab"
        restart(up)
        up.wait_until_ready()
        assert up.says() == "ab"
        assert "ktserve_engine_restarts_total 2.0" in up.http.get("/metrics").text


def test_files_that_change_during_a_load_are_read_again(monkeypatch, tmp_path):
    folder = write_model(tmp_path / "model", "old", gate=tmp_path / "gate")
    with hosted(monkeypatch, wait=False, model_path=folder) as up:
        until(lambda: up.http.get("/health").json()["phase"] == "loading weights")
        write_model(folder, "new", swapped="nw")
        (tmp_path / "gate").touch()
        up.wait_until_ready()
        assert up.says() == "new"


def test_a_prompt_from_before_a_restart_never_reaches_the_new_engine(monkeypatch, tmp_path):
    start, entered, released = Prompts.start, threading.Event(), threading.Event()

    def slow_start(*arguments):
        entered.set()
        released.wait(120)
        return start(*arguments)

    monkeypatch.setattr(Prompts, "start", slow_start)
    with hosted(monkeypatch, model_path=write_model(tmp_path)) as up, ThreadPoolExecutor() as pool:
        reply = pool.submit(up.chat)
        entered.wait(120)
        restart(up)
        up.wait_until_ready()
        released.set()
        assert "the engine was killed" in reply.result().json()["error"]


def test_the_server_answers_while_an_engine_is_slow_to_end(monkeypatch, tmp_path):
    with hosted(monkeypatch, model_path=write_model(tmp_path), stall_seconds=1) as up:
        [engine], asked_to_end = up.engines, threading.Event()
        # An engine that gives back hundreds of gigabytes outlives its SIGKILL by many seconds.
        kill, engine.kill = engine.kill, asked_to_end.set
        psutil.Process(engine.pid).suspend()
        asked_to_end.wait(120)
        until(lambda: up.http.get("/health").json().get("phase") == "restarting the engine")
        assert (engine.poll(), len(up.engines)) == (None, 1)
        kill()
        up.wait_until_ready()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_server_ends_when_restarts_do_not_help(monkeypatch, tmp_path):
    with hosted(monkeypatch, model_path=write_model(tmp_path)) as up:
        write_model(tmp_path, fail="the file is cut short")
        up.engines[0].kill()
        up.thread.join(120)
        assert (up.thread.is_alive(), len(up.engines)) == (False, 1 + service.MOST_RESTARTS)


def test_shutdown_ends_each_stream_with_its_protocols_error(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(http_server, "DRAIN_SECONDS", 0.1)
    monkeypatch.setattr(http_server, "_FAREWELL_SECONDS", 3)
    write_model(tmp_path / "a", repeat=True)
    write_model(tmp_path / "b")
    with hosted(monkeypatch, models_dir=tmp_path) as up, ThreadPoolExecutor(9) as pool:
        monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
        streams = [
            pool.submit(up.http.post, route, json=body | {"model": "a", "stream": True})
            for route, (body, _) in STREAMS.items()
        ]
        whole = pool.submit(up.chat, "a")
        until(lambda: up.http.get("/status").json().get("running") == len(streams) + 1)
        waiting = pool.submit(up.chat, "b")
        until(lambda: up.host._waiting)
        with socket.create_connection(("127.0.0.1", up.port)) as unfinished:
            unfinished.sendall(b"POST /tokenize HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
            up.http.get("/health")
            up.server.should_exit = True
            up.thread.join(120)
        for stream, (_, sign) in zip(streams, STREAMS.values(), strict=True):
            assert "the server is shutting down" in stream.result().text.partition(sign)[2]
        assert (whole.result().status_code, waiting.result().status_code) == (500, 503)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


@pytest.mark.parametrize(("route", "choices"), [*((r, 1) for r in STREAMS), ("/v1/completions", 3)])
def test_a_burst_stops_at_the_limit(monkeypatch, tmp_path, route, choices):
    monkeypatch.setattr(service, "MOST_OPEN_GENERATIONS", 12)
    body = STREAMS[route][0] | {"stream": True} | ({"n": choices} if choices > 1 else {})
    with hosted(monkeypatch, model_path=write_model(tmp_path, repeat=True)) as up:
        # Places are given back by requests that are refused, and then by those that are left.
        for _ in range(13):
            assert up.chat(options={"top_p": 2}).status_code == 400
        for _ in range(2):
            with contextlib.ExitStack() as stack:
                burst = [stack.enter_context(posted(up, route, body)) for _ in range(40)]
                statuses = [connection.recv(12)[-3:] for connection in burst]
            assert (statuses.count(b"200"), set(statuses)) == (12 // choices, {b"200", b"429"})
            until(lambda: not up.host._running and not up.http.get("/status").json()["running"])


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_loses_its_socket(monkeypatch, tmp_path, caplog, stream):
    monkeypatch.setattr(http_server, "UNREAD_SECONDS", 0.1)
    monkeypatch.setattr(http_server, "_TICKS_A_SWEEP", 1)
    # Every event carries the name, so a few are more than the kernel's buffers hold.
    folder, name = write_model(tmp_path, repeat=stream), "m" * (16 << 20)
    with hosted(monkeypatch, model_path=folder, model_name=name) as up:
        up.http.close()
        with posted(up, "/v1/completions", {"prompt": "Hi", "stream": stream}) as connection:
            until(lambda: "stopped reading" in caplog.text)
            until(lambda: not up.server.server_state.connections and not up.host._running)
            with pytest.raises(ConnectionResetError):
                while connection.recv(1 << 20):
                    pass


def test_an_upload_that_stalls_is_refused_and_a_slow_reply_is_not(monkeypatch, tmp_path):
    body = json.dumps({"prompt": "Hi", "user": "u" * 2000})
    for name, value in {"STALLED_SECONDS": 1, "OWN_BYTES": 0, "SHARED_BYTES": len(body)}.items():
        monkeypatch.setattr(body_budget, name, value)
    write_model(tmp_path / "oak", gate=tmp_path / "gate")
    with hosted(monkeypatch, models_dir=tmp_path) as up:
        with contextlib.closing(HTTPConnection("127.0.0.1", up.port)) as stalled:
            stalled.request("POST", "/v1/completions", body[:-1], {"Content-Length": len(body)})
            refusal = stalled.getresponse()
            assert (refusal.status, b"no more of the body" in refusal.read()) == (408, True)
        # This needs all of the budget, and then waits for longer than an upload may.
        threading.Timer(1.5, (tmp_path / "gate").touch).start()
        assert up.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == "Hello"


def test_headers_are_bounded(monkeypatch, tmp_path):
    with hosted(monkeypatch, model_path=write_model(tmp_path)) as up:
        assert up.http.get("/health", headers={"a": "b" * 15000}).status_code == 200
        with socket.create_connection(("127.0.0.1", up.port), timeout=60) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\na: " + b"b" * 20000)
            assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_large_reply_is_encoded_between_other_work():
    value, sent, turns = {"scores": [{"é": 0.5}] * 10000}, [], []

    async def make():
        turns.clear()
        return value

    async def send(message):
        sent.append((len(turns), message))

    async def receive():
        while True:
            turns.append(await asyncio.sleep(0))

    asyncio.run(exchange.Deferred(make)({"type": "http"}, receive, send))
    assert sent[1][0] > 10
    assert json.loads(sent[1][1]["body"]) == value
