"""Two replicas of a real model on a Ray cluster that is bound to loopback."""

import asyncio
import contextlib
import ipaddress
import json
from types import SimpleNamespace

import httpx
import psutil
import pytest
from ray.exceptions import RayError

from ktserve.api import body_budget
from ktserve.api.fleet import replica
from ktserve.api.fleet.gateway import Gateway, conversation_name
from ktserve.engine import client
from ktserve.loading.sources import locate
from ktserve.settings import Settings
from tests.hosting import Hosted, write_model
from tests.serving import running
from tests.test_granite import GRANITE


def test_a_conversations_name_holds_from_turn_to_turn():
    def name(*turns):
        messages = [{"role": role, "content": content} for role, content in turns]
        return conversation_name(json.dumps({"messages": messages}).encode())

    marked = [{"type": "text", "text": "a", "cache_control": {}}]
    later = name(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    assert later == name(("system", "s"), ("user", marked)) != name(("system", "s"), ("user", "b"))


@pytest.mark.parametrize("cause", ["shutting down", "has failed"])
@pytest.mark.parametrize(
    ("path", "sign"),
    [
        ("/v1/chat/completions", 'data: {"error":'),
        ("/v1/responses", "event: response.failed"),
        ("/v1/messages", "event: error"),
        ("/api/chat", '{"error":'),
    ],
)
def test_a_stream_that_loses_its_replica_ends_with_an_error(path, sign, cause):
    class Answer:
        async def __aiter__(self):
            yield [{"type": "http.response.start", "status": 200}]
            if cause == "has failed":
                raise RayError
            gateway.end_requests()
            await asyncio.sleep(600)

        def cancel(self):
            pass

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as http:
            return await http.post(f"http://127.0.0.1{path}", json={})

    handle = SimpleNamespace(answer=SimpleNamespace(remote=lambda *_: Answer()))
    gateway = Gateway(SimpleNamespace(options=lambda **_: handle), Settings(model_path="m"))
    text = asyncio.run(ask()).text
    assert (text.startswith(sign), cause in text) == (True, True)


def test_an_upload_that_stalls_never_reaches_a_replica(monkeypatch):
    monkeypatch.setattr(body_budget, "STALLED_SECONDS", 0.05)

    async def half_a_body():
        yield b'{"prompt": '
        await asyncio.sleep(600)

    async def ask():
        gateway = Gateway(None, Settings(model_path="m"))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as http:
            return await http.post("http://127.0.0.1/v1/completions", content=half_a_body())

    refusal = asyncio.run(ask())
    assert (refusal.status_code, "no more of the body" in refusal.text) == (408, True)


def test_a_replica_answers_by_itself(monkeypatch, tmp_path):
    monkeypatch.setattr(replica, "_keep_ray_on_loopback", lambda: None)
    monkeypatch.setattr(replica, "log_to_stderr", lambda _: None)
    monkeypatch.setattr(client, "spawn", Hosted(0).spawn)
    scope = {"type": "http", "method": "POST", "path": "/completion", "query_string": b""}

    async def ask():
        one = object.__new__(replica.Replica)
        await one.__init__(Settings(model_path=str(write_model(tmp_path))), {})
        answer = one.answer(scope | {"headers": []}, b'{"prompt": "Hi"}')
        return [message async for messages in answer for message in messages]

    assert json.loads(asyncio.run(ask())[-1]["body"])["content"] == "Hello"


@pytest.mark.download
@pytest.mark.xdist_group("granite")
def test_streams_affinity_and_a_killed_replica():
    _, folder = locate(Settings(model_path=GRANITE))
    flags = [folder, "--api_key", "none", "--cache_lens", 1024, "--device", "cpu"]
    with running(*flags, command="fleet") as server:

        def ask(number, *more):
            opening = f"Conversation number {number} begins here. What is the capital of France?"
            with server.client.chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": opening}, *more],
                max_tokens=8,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            ) as stream:
                *chunks, last = stream
            assert len(chunks) > 2
            return "".join(c.choices[0].delta.content or "" for c in chunks), last.usage

        assert httpx.post(f"{server.url}/v1/completions", json={}).status_code == 401
        processes = psutil.Process(server.process.pid).children(recursive=True)
        engines = [p for p in processes if "ktserve.engine.process" in p.cmdline()]
        before = [engine.cpu_times().user for engine in engines]
        # Replicas' names are random, and so is which conversations each one gets.
        for number in range(40):
            text, first = ask(number)
            _, second = ask(
                number, {"role": "assistant", "content": text}, {"role": "user", "content": "Why?"}
            )
            assert "Paris" in text or "France" in text
            assert second.prompt_tokens_details.cached_tokens > first.prompt_tokens - 16
            worked = [e.cpu_times().user > t + 0.2 for e, t in zip(engines, before, strict=True)]
            if number >= 4 and all(worked):
                break
        assert worked == [True, True]
        for process in processes:
            with contextlib.suppress(psutil.Error):
                for each in process.net_connections():
                    assert ipaddress.ip_address(
                        each.laddr.ip.removeprefix("::ffff:")
                    ).is_loopback, process.cmdline()

        engines[0].parent().kill()
        assert all(ask(number)[0] for number in range(5))
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
