"""The command, its engine process and its routes, on a tiny model."""

import json
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from benchmarks.servers import KTSERVE
from tests.models import random_tokens
from tests.serving import running

HELLO = [{"role": "user", "content": "Hello"}]
FIXED = {"model": "any", "max_tokens": 20, "seed": 1, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny_gguf):
    flags = ["--model_name", "tiny", "--max_new_tokens", 9, "--chunk_size", 32]
    with running("--model_path", tiny_gguf.folder, "--gguf_path", tiny_gguf.folder, *flags) as up:
        yield up


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]


def test_a_chat_stream_has_the_same_text_in_the_order_that_harnesses_need(server):
    whole = server.client.chat.completions.create(messages=HELLO, **FIXED)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (20, "length")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *texts, finish, usage = server.client.chat.completions.create(
        messages=HELLO, **FIXED, **options
    )
    assert texts[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in texts) == whole.choices[0].message.content
    assert finish.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_stop_strings_and_the_default_limit(server):
    text = server.client.completions.create(prompt="Hi", **FIXED).choices[0].text
    stop = text[8:12]
    stopped = server.client.completions.create(prompt="Hi", stop=stop, **FIXED).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    unlimited = server.client.completions.create(prompt="Hi", **FIXED | {"max_tokens": None})
    assert unlimited.usage.completion_tokens == 9


def test_concurrent_requests_and_prefix_hits(server):
    def complete(number):
        return server.client.completions.create(prompt=random_tokens(number, 50), **FIXED)

    alone = [complete(number) for number in range(10)]
    with ThreadPoolExecutor(10) as pool:
        together = list(pool.map(complete, range(10)))
    assert len({reply.choices[0].text for reply in alone}) == 10
    assert {reply.usage.completion_tokens for reply in together} == {20}
    assert together[-1].usage.prompt_tokens_details.cached_tokens in (0, 48)
    assert complete(9).usage.prompt_tokens_details.cached_tokens == 48
    if "No GPU" in server.log():
        assert [reply.choices for reply in together] == [reply.choices for reply in alone]


def test_the_context_limit(server):
    fits = server.client.completions.create(prompt=[5] * 505, **FIXED)
    assert (fits.usage.completion_tokens, fits.choices[0].finish_reason) == (7, "length")
    with pytest.raises(openai.BadRequestError) as error:
        server.client.completions.create(prompt=[5] * 512, stream=True, **FIXED)
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "parameter"),
    [
        ("completions", "{", None),
        ("completions", "[]", None),
        ("completions", "[" * 100000, None),
        ("completions", '{"prompt": "a", "temperature": NaN}', "temperature"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": [320]}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt"),
        ("completions", {"prompt": "a", "top_p": 2}, "top_p"),
        ("completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("completions", {"prompt": "a", "seed": 10**30}, "seed"),
        ("completions", {"prompt": "a", "stop": ["x"] * 65}, "stop"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "cat", "content": "a"}]}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(server, route, body, parameter):
    content = body if isinstance(body, str) else json.dumps(body)
    reply = httpx.post(f"{server.url}/v1/{route}", content=content)
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", parameter)


def test_half_a_surrogate_pair_is_served(server):
    body = '{"messages": [{"role": "user", "content": [{"type": "text", "text": "\\ud83d"}]}]}'
    assert httpx.post(f"{server.url}/v1/chat/completions", content=body).status_code == 200


def test_a_port_in_use_and_a_missing_file_each_give_one_line(tiny_gguf):
    command = [*KTSERVE, "--model_path", tiny_gguf.folder, "--log_level", "error", "--port"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = subprocess.run([*command, str(taken.getsockname()[1])], capture_output=True)
    missing = subprocess.run([*command, "0", "--gguf_path", "nowhere"], capture_output=True)
    for result, start in ((busy, b"ktserve: cannot listen"), (missing, b"ktserve: nowhere does")):
        assert result.returncode == 1
        assert result.stderr.startswith(start)
        assert result.stderr.count(b"\n") == 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_health_while_loading_and_no_process_left(tiny_granite, ending):
    with running("--model_path", tiny_granite.folder, wait=False) as server:
        while "Listening" not in server.log() and server.process.poll() is None:
            time.sleep(0.05)
        loading = httpx.get(f"{server.url}/health", timeout=60)
        assert (loading.status_code, loading.json()["status"]) == (503, "loading")
        assert httpx.post(f"{server.url}/v1/completions", timeout=60).status_code == 503
        server.wait_until_ready()
        children = psutil.Process(server.process.pid).children()
        assert children
        server.process.send_signal(ending)
        assert server.process.wait(30) == (0 if ending == signal.SIGTERM else -ending)
        _, alive = psutil.wait_procs(children, timeout=10)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
