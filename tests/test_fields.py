"""llama-server's request fields, on their way to the engine, and bodies that are dear to read."""

import asyncio
import json
import re
import threading

import pydantic
import pytest

from ktserve.api import bodies, unused_fields
from ktserve.api.openai.chat import ChatBody
from ktserve.api.openai.completions import CompletionBody
from ktserve.chat.tokenizer import Tokenizer
from ktserve.scheduler.requests import BANNED, Logprobs, Output
from tests.protocols import ROUTES, ask, translate
from tests.scripted import scripted_server, write_vocabulary

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("words"), added=["end.\n"])


@pytest.fixture(scope="module")
def api(folder):
    with scripted_server(folder) as clients:
        yield clients


def sent(api, route=CHAT, **fields):
    reply = api.http.post(route, json={"messages": HI, "prompt": "Hi"} | fields)
    assert reply.status_code == 200, reply.text
    return api.engine.requests[-1]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_limits_penalties_and_biases(api, route):
    def sampling(**fields):
        return sent(api, route, **fields).sampling

    assert sent(api, route, n_predict=3, max_tokens=-1).max_tokens == 3
    for name in ("max_tokens", "n_predict"):
        request = sent(api, route, **{name: -1})
        assert request.max_tokens == 4096 - len(request.prompt)
    for fields, window in [
        ({"repeat_penalty": 1.5}, 64),
        ({"repeat_penalty": 1.5, "repeat_last_n": 9}, 9),
        ({"repetition_penalty": 1.5}, -1),
    ]:
        assert (sampling(**fields).repetition_penalty, sampling(**fields).penalty_window) == (
            1.5,
            window,
        )
    assert not sent(api, route, repeat_penalty=1.5, repeat_last_n=0).sampling.has_penalties
    a, b = api.engine.tokenizer.encode("ab")
    assert sampling(logit_bias=[[7, 1.5], [8, False], ["aba", -2]]).logit_bias == {
        7: 1.5,
        8: BANNED,
        a: -2,
        b: -2,
    }
    assert sampling(logit_bias={"7": 0, "a": False}).logit_bias == {7: 0, a: BANNED}
    xtc = sampling(xtc_probability=0.5, xtc_threshold=0.2)
    assert (xtc.xtc_probability, xtc.xtc_threshold) == (0.5, 0.2)
    assert sampling(seed=-1).seed != sampling(seed=-1).seed


def test_dry_finds_the_tokens_that_hold_a_breaker(api):
    encode = api.engine.tokenizer.encode
    dry = sent(api, dry_multiplier=0.8).sampling.dry
    assert (dry.multiplier, dry.base, dry.allowed, dry.window) == (0.8, 1.75, 2, 64)
    assert dry.breakers == set(encode('\n:"*end.\n'))
    dry = sent(
        api, dry_multiplier=1, dry_sequence_breakers=["Bob"], dry_penalty_last_n=-1
    ).sampling.dry
    assert (dry.breakers, dry.breaker_runs, dry.window) == (set(), [encode("Bob")], -1)
    assert not sent(api, dry_multiplier=1, dry_penalty_last_n=0).sampling.dry


def test_flags_are_the_defaults(folder):
    flags = {"repetition_penalty": 1.2, "repeat_last_n": 5, "dry_multiplier": 1, "seed": 7}
    with scripted_server(folder, dry_sequence_breakers=(), **flags) as api:
        sampling = sent(api, n=2).sampling
        assert (sampling.repetition_penalty, sampling.penalty_window, sampling.seed) == (1.2, 5, 8)
        assert not sampling.dry.breakers
        sampling = sent(api, repeat_penalty=1, dry_multiplier=0).sampling
        assert not (sampling.has_penalties or sampling.dry)


@pytest.mark.parametrize(
    "fields",
    [
        {"n_predict": -3},
        {"logit_bias": [[1]]},
        {"logit_bias": [[10**6, 1]]},
        {"logit_bias": {"1": 101}},
        {"repeat_last_n": -2},
        {"xtc_probability": 2},
        {"dry_sequence_breakers": ["a"] * 65},
    ],
    ids=str,
)
def test_bad_values_are_named(api, fields):
    reply = api.http.post(CHAT, json={"messages": HI} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)


def test_a_known_field_that_is_not_obeyed_is_logged_once(api, caplog):
    unused_fields._log_once.cache_clear()
    for _ in range(2):
        sent(api, mirostat=2, typical_p=1.0, top_n_sigma=-1, cache_prompt=False, mine=1, min_p=0.1)
        sent(
            api, "/v1/messages", xtc_probability=1, thinking={"type": "enabled", "budget_tokens": 9}
        )
    named = re.findall(r"A request set (\w+)", caplog.text)
    assert sorted(named) == ["budget_tokens", "cache_prompt", "mirostat", "xtc_probability"]


def test_progress_on_a_prompt(api, monkeypatch):
    def submit(request, outputs, answer=api.engine.submit):
        if request.report_progress:
            outputs.put_nowait(Output(request.id, prefilled=5, cached_tokens=2))
        answer(request, outputs)

    monkeypatch.setattr(api.engine, "submit", submit)
    fields = {"model": "any", "messages": HI, "extra_body": {"return_progress": True}}
    first, *rest = api.openai.chat.completions.create(stream=True, **fields)
    expected = {"total": len(api.engine.requests[-1].prompt), "cache": 2, "processed": 5}
    assert first.prompt_progress.items() > expected.items()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in rest) == "Hello"
    assert api.openai.chat.completions.create(**fields).usage.completion_tokens == 6


def test_tokenize_takes_llama_servers_fields(api):
    def tokens(**fields):
        return api.http.post("/tokenize", json={"content": "a<eos>"} | fields).json()["tokens"]

    assert [each["piece"] for each in tokens(with_pieces=True)] == ["a", "<eos>"]
    assert [each["piece"] for each in tokens(with_pieces=True, parse_special=False)] == [*"a<eos>"]
    assert [each["id"] for each in tokens(with_pieces=True)] == tokens()


def test_a_call_that_a_limit_ends_is_valid_json_and_is_not_announced_as_done(api, monkeypatch):
    start = '<tool_call>{"name": "run", "arguments": {"path": "/tmp/a'
    monkeypatch.setattr(api.engine, "script", start + 'bc"}}</tool_call>')
    tools = [{"type": "function", "function": {"name": "run", "parameters": {}}}]
    body = {"messages": HI, "tools": tools, "max_tokens": len(start)}
    for route in ROUTES[:3]:
        for stream in (False, True):
            assert ask(api, route, body, stream).calls == [["run", '{"path": "/tmp/a"}']]
    *events, last = api.openai.responses.create(
        model="any", stream=True, **translate(ROUTES[2], body)
    )
    assert not any(event.type.endswith(".done") for event in events)
    assert (last.response.status, last.response.output[0].status) == ("incomplete", "incomplete")


def test_too_long_says_when_its_count_is_a_lower_bound(api):
    def count(characters):
        reply = api.http.post(COMPLETIONS, json={"prompt": "x" * characters})
        return re.search(r"too long: (at least )?(\d+) tokens > 4095 maximum", reply.text).groups()

    assert count(100_000) == (None, "100000")
    bound, tokens = count(4_000_000)
    assert bound
    assert 4096 <= int(tokens) < 100_000


@pytest.mark.parametrize(
    ("schema", "fields"),
    [
        (CompletionBody, {"prompt": [1.0] * 1000}),
        (CompletionBody, {"prompt": [[1.5] * 100] * 100}),
        (CompletionBody, {"prompt": "a", "stop": [1] * 1000, "stop_token_ids": ["x"] * 1000}),
        (CompletionBody, {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(1000)), "x")}),
        (
            ChatBody,
            {"messages": [{"role": "user", "content": [1] * 100, "tool_calls": [1] * 100}] * 9},
        ),
        (ChatBody, {"messages": HI, "tools": [{}] * 1000}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_list_of_bad_items_makes_few_errors(schema, fields):
    with pytest.raises(pydantic.ValidationError) as error:
        schema.model_validate(fields)
    assert error.value.error_count() < 10


def test_bodies_with_too_many_values_are_refused_unread(api):
    for items, status in [
        ("1.0," * 100_000, 400),
        ("1," * 2_000_001, 413),
        ("{}," * 100_001, 413),
        ("[]," * 250_001, 413),
    ]:
        assert api.http.post(COMPLETIONS, content=f'{{"prompt": [{items}1]}}').status_code == status


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_with_logprobs_is_written_off_the_event_loop(api, monkeypatch, stream):
    loop_threads, spelling_threads, spell = set(), set(), Tokenizer.spell

    def submit(request, outputs):
        assert asyncio.get_running_loop()
        loop_threads.add(threading.current_thread())
        scores = [Logprobs(-1.0, [(5, -0.5)])] * (len(request.prompt) - 1)
        outputs.put_nowait(Output(request.id, 5, "length", prompt_logprobs=scores))

    def spy(*given):
        spelling_threads.add(threading.current_thread())
        return spell(*given)

    monkeypatch.setattr(api.engine, "submit", submit)
    monkeypatch.setattr(Tokenizer, "spell", spy)
    body = {"prompt": ["abc", "de"], "echo": True, "logprobs": 1, "max_tokens": 0, "stream": stream}
    first = api.http.post(COMPLETIONS, json=body).text.removeprefix("data: ").splitlines()[0]
    assert json.loads(first)["choices"][0]["logprobs"]["token_logprobs"] == [None, -1.0, -1.0]
    assert spelling_threads
    assert not spelling_threads & loop_threads


def test_the_texts_in_logit_bias_have_a_limit(api):
    body = {"prompt": "a", "logit_bias": [["ab" * 5000, 1]]}
    assert api.http.post("/v1/completions", json=body).status_code == 200
    refusal = api.http.post("/v1/completions", json=body | {"logit_bias": body["logit_bias"] * 2})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "logit_bias")


def test_a_temperature_below_zero_is_greedy_on_llama_servers_route(api):
    assert api.http.post("/completion", json={"prompt": "a", "temperature": -1}).status_code == 200
    assert api.engine.requests[-1].sampling.temperature == 0


def test_tokenize_takes_a_list_and_gives_the_bytes_of_part_of_a_character(api):
    def tokenize(content, **fields):
        return api.http.post("/tokenize", json={"content": content} | fields)

    a, b, c = tokenize("abc").json()["tokens"]
    assert tokenize(["a", b, "c"]).json()["tokens"] == [a, b, c]
    assert tokenize([10**6]).status_code == 400
    pieces = [each["piece"] for each in tokenize("a😀í", with_pieces=True).json()["tokens"]]
    assert pieces == ["a", *([byte] for byte in "😀í".encode())]


def test_a_batch_of_token_ids_is_bounded_only_in_bytes(api, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_VALUES", 100)
    batch = [[5] * 200, [6] * 200]
    assert sent(api, COMPLETIONS, prompt=batch).prompt == batch[1]
    for fields in [
        {"prompt": [[1.5] * 200]},
        {"prompt": [[True] * 200]},
        {"prompt": batch, "stop_token_ids": [5] * 200},
    ]:
        assert api.http.post(COMPLETIONS, json=fields).status_code == 413
    assert api.http.post(COMPLETIONS, json={"prompt": [[5, True]]}).status_code == 400


RUN = {"type": "function", "function": {"name": "run"}}
PATCH = {"type": "custom", "custom": {"name": "patch"}}


def test_a_custom_tool_is_called_in_its_own_shape(api, monkeypatch):
    call = '<tool_call>{"name": "%s", "arguments": {"input": "-y"}}</tool_call>'
    monkeypatch.setattr(api.engine, "script", call % "patch" + call % "run" + call % "patch")
    body = {"model": "any", "messages": HI, "tools": [RUN, PATCH]}
    first, second, third = api.openai.chat.completions.create(**body).choices[0].message.tool_calls
    assert (first.custom.name, first.custom.input, third.custom.input) == ("patch", "-y", "-y")
    streamed = ["", "", ""]
    for chunk in api.openai.chat.completions.create(stream=True, **body):
        for each in chunk.choices[0].delta.tool_calls or []:
            streamed[each.index] += (
                each.function.arguments if each.function else each.custom["input"]
            )
    assert streamed == ["-y", second.function.arguments, "-y"]


def test_allowed_tools_are_the_only_ones_offered(api):
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [PATCH]}}
        request = sent(api, tools=[RUN, PATCH], tool_choice=choice)
        assert ('"patch"' in api.engine.prompt, '"run"' in api.engine.prompt) == (True, False)
        assert bool(request.grammar) == (mode == "required")


@pytest.mark.parametrize("route", ROUTES)
def test_a_hosted_tool_is_left_out_and_logged_once(api, route, caplog):
    name = f"hosted_{ROUTES.index(route)}"
    choices = ["required", {"type": name}]
    if route == "/v1/messages":
        choices = [{"type": "any"}, {"type": "tool", "name": name}]
    for choice in choices:
        tools = [{"type": name, "name": name}]
        assert not sent(api, route, input="Hi", tools=tools, tool_choice=choice).grammar
        assert name not in api.engine.prompt
    assert caplog.text.count(f"hosted tool '{name}'") == 1
