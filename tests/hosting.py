"""The whole server in a thread, with real files and engine processes that only stand in."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
from tokenizers import Tokenizer

from benchmarks import synthetic
from ktserve.api import server, service
from ktserve.api.http_server import HttpServer
from ktserve.cli.model_flags import model_settings
from ktserve.engine import client
from ktserve.settings import Settings
from tests.stand_in_engine import VOCABULARY

HI = [{"role": "user", "content": "Hi"}]


def write_model(folder, says="Hello", swapped="", **behaviour):
    """`swapped` is two characters whose tokens change places, which makes another tokenizer."""
    folder.mkdir(exist_ok=True)
    synthetic.write_tokenizer(folder, VOCABULARY)
    file = folder / "tokenizer.json"
    if swapped:
        tokenizer = json.loads(file.read_text())
        ids = tokenizer["model"]["vocab"]
        ids[swapped[0]], ids[swapped[1]] = ids[swapped[1]], ids[swapped[0]]
        file.write_text(json.dumps(tokenizer))
    config = {"model_type": "tiny", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {"say": Tokenizer.from_file(str(file)).encode(says).ids} | behaviour
    (folder / "model.safetensors").write_text(json.dumps(weights, default=str))
    return folder


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def posted(up, path, body):
    """A connection that has sent its request, and has room for little of the answer."""
    data, connection = json.dumps(body).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", urlsplit(up.url).port))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


class Hosted:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.engines = []  # Every process that was started, in order.
        self.overlapped = False

    def spawn(self, address, folder):
        self.overlapped |= any(engine.returncode is None for engine in self.engines)
        command = [sys.executable, "-m", "tests.stand_in_engine", address, folder]
        root = Path(__file__).parent.parent
        self.engines.append(subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, cwd=root))
        return self.engines[-1]

    def open_server(self, app, settings, _, end_requests):
        self.server, self.host = HttpServer(app, settings, end_requests), app.state.host
        return self.server, self.url

    def wait_until_ready(self):
        until(lambda: self.http.get("/health").status_code == 200)

    def chat(self, model=None, **fields):
        body = {"model": model, "messages": HI, "stream": False} | fields
        return self.http.post("/api/chat", json=body)

    def says(self, model=None, **fields):
        reply = self.chat(model, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["message"]["content"]

    def loaded(self):
        return [model["name"] for model in self.http.get("/api/ps").json()["models"]]


@contextlib.contextmanager
def hosted(monkeypatch, wait=True, **flags):
    settings = Settings(**{k: str(v) if isinstance(v, Path) else v for k, v in flags.items()})
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        up = Hosted(listener.getsockname()[1])
        monkeypatch.setattr(client, "spawn", up.spawn)
        monkeypatch.setattr(server, "open_server", up.open_server)
        monkeypatch.setattr(server, "gc", SimpleNamespace(freeze=lambda: None))
        monkeypatch.setattr(service, "_FIRST_PAUSE_SECONDS", 0.01)
        serving = server.serve(settings, listener, model_settings)
        up.thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        up.thread.start()
        until(lambda: hasattr(up, "server"))
        try:
            if wait:
                up.wait_until_ready()
            yield up
        finally:
            up.http.close()
            up.server.should_exit = True
            up.thread.join(120)
    assert not up.overlapped, "an engine was started before the last one's memory was free"
    assert all(engine.returncode is not None for engine in up.engines)
