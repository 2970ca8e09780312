"""Each protocol through its official client, with the model's words scripted."""

import json
import re

import anthropic
import openai
import pytest

from ktserve.api import exchange
from tests.hosting import posted, until
from tests.scripted import scripted_server

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(name="weather", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


BUSY_REPLY = f"<think>Hmm</think>Looking.{call(city='Oslo')}\n{call(city='Rome')}"
CITIES = [{"city": "Oslo"}, {"city": "Rome"}]
STREAMS = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/messages": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/api/chat": {"messages": HI},
}


@pytest.fixture(scope="module")
def shared(tiny_granite):
    with scripted_server(tiny_granite.folder) as clients:
        yield clients


@pytest.fixture
def api(shared):
    shared.engine.__init__(shared.engine.tokenizer)
    return shared


def chat_both_ways(api, **fields):
    """The whole choice, once the stream has been seen to add up to the same."""
    whole = api.openai.chat.completions.create(model="any", **{"messages": HI} | fields).choices[0]
    chunks = api.openai.chat.completions.create(
        model="any", stream=True, **{"messages": HI} | fields
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(c.delta.content or "" for c in choices) == (whole.message.content or "")
    reasoning = "".join(getattr(c.delta, "reasoning_content", "") for c in choices)
    assert reasoning == getattr(whole.message, "reasoning_content", "")
    pieces = [piece for c in choices for piece in c.delta.tool_calls or []]
    for index, made in enumerate(whole.message.tool_calls or []):
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.function.arguments for piece in own) == made.function.arguments
    assert len({piece.id for piece in pieces if piece.id}) == len(whole.message.tool_calls or [])
    assert choices[-1].finish_reason == whole.finish_reason
    return whole


def test_reasoning_and_parallel_calls(api):
    api.engine.script = BUSY_REPLY
    choice = chat_both_ways(api, tools=TOOLS)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm", "Looking.")
    assert [json.loads(c.function.arguments) for c in choice.message.tool_calls] == CITIES
    assert choice.finish_reason == "tool_calls"
    assert len(chat_both_ways(api, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1
    assert not chat_both_ways(api, tools=TOOLS, tool_choice="none").message.tool_calls
    assert chat_both_ways(api, tools=TOOLS, max_completion_tokens=75).finish_reason == "length"


@pytest.mark.parametrize(
    ("script", "fields", "content"),
    [
        ("ABCDEFGHIJK", {"stop": ["DEFGHIJ"]}, "ABC"),
        ("ABCDEF", {"stop": ["DEFGHIJ"]}, "ABCDEF"),
        ("Why?\nSo", {"stop": "\n"}, "Why?"),
        ("<think>END</think>Yes END no", {"stop": "END"}, "Yes "),
        ("a漢", {"max_tokens": 3}, "a\ufffd"),
        ("a\u2028b\x85c", {}, "a\u2028b\x85c"),
        (
            "so</think>Yes",
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
            "Yes",
        ),
    ],
)
def test_where_text_ends(api, script, fields, content):
    api.engine.script = script
    assert chat_both_ways(api, **fields).message.content == content
    assert api.http.post(
        "/v1/chat/completions", json={"messages": HI, "stream": True}
    ).text.isascii()


def test_force_think(tiny_granite):
    with scripted_server(tiny_granite.folder, force_think=True) as api:
        api.engine.script = "so</think>Yes"
        assert chat_both_ways(api).message.reasoning_content == "so"
        assert api.engine.prompt.endswith("<think>\n")


def test_history_in_every_spelling(api):
    parts = [{"type": "text", "text": "PART"}]
    made = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": parts},
        *HI,
        {"role": "assistant", "content": None, "reasoning": "WHY", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": "\ud83d"},
    ]
    reply = api.http.post(
        "/v1/chat/completions", content=json.dumps({"messages": messages, "x": 1})
    )
    assert reply.status_code == 200
    assert f"[system]PART[user]Hi[assistant]WHY{call(a=1)}[tool]\ufffd" in api.engine.prompt


def test_no_schema_fails_a_request_unless_it_has_to_be_enforced(api):
    odd = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(?=x)("}}}
    tools = [{"type": "function", "function": {"name": "odd", "parameters": odd}}]
    assert chat_both_ways(api, tools=tools).message.content == "Hello"
    schema = {"type": "json_schema", "json_schema": {"name": "odd", "schema": odd}}
    for fields in ({"tools": tools, "tool_choice": "required"}, {"response_format": schema}):
        with pytest.raises(openai.BadRequestError, match=r"cannot be enforced.*regex"):
            chat_both_ways(api, **fields)


def test_anthropic(api):
    api.engine.script = BUSY_REPLY
    request = {
        "model": "any",
        "max_tokens": 500,
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    }
    whole = api.anthropic.messages.create(messages=HI, **request)
    with api.anthropic.messages.stream(messages=HI, **request) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, *uses = message.content
        assert (thinking.thinking, text.text, [use.input for use in uses]) == (
            "Hmm",
            "Looking.",
            CITIES,
        )
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens == len(api.engine.requests[-1].prompt)
    counted = api.anthropic.messages.count_tokens(model="any", messages=HI, tools=request["tools"])
    assert counted.input_tokens == whole.usage.input_tokens

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Cold"} for use in uses]
    history = [
        *HI,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": results},
    ]
    prompts = set()
    for number in range(2):
        system = [
            {"type": "text", "text": t}
            for t in (f"x-anthropic-billing-header: cch={number}", "Be brief")
        ]
        stopped = api.anthropic.messages.create(
            messages=history, system=system, stop_sequences=["ing"], **request
        )
        prompts.add(api.engine.prompt)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ing")
    [prompt] = prompts
    assert f"[system]Be brief[user]Hi[assistant]HmmLooking.{call(city='Oslo')}" in prompt
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095"):
        api.anthropic.messages.create(messages=[{"role": "user", "content": "x" * 5000}], **request)


def test_responses_as_codex_uses_them(api):
    api.engine.script = (
        f"<think>Hmm</think>Looking.{call('maps__weather', city='Oslo')}{call('patch', input='+x')}"
    )
    tools = [
        {
            "type": "namespace",
            "name": "maps",
            "description": "",
            "tools": [{"type": "function", **FUNCTION}],
        },
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    history = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it"}]},
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "-y"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
    ]
    request = {"model": "any", "input": history, "tools": tools, "instructions": "Be brief"}
    events = list(api.openai.responses.create(stream=True, **request))
    assert (
        f"[assistant]On it{call('patch', input='-y')}[tool][input_image left out"
        in api.engine.prompt
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.completed"
    announced = [event.item for event in events if event.type == "response.output_item.done"]
    for output in (
        announced,
        events[-1].response.output,
        api.openai.responses.create(**request).output,
    ):
        reasoning, message, function, custom = output
        assert (reasoning.content[0].text, message.content[0].text) == ("Hmm", "Looking.")
        assert (function.namespace, function.name, json.loads(function.arguments)) == (
            "maps",
            "weather",
            CITIES[0],
        )
        assert (custom.type, custom.input) == ("custom_tool_call", "+x")
    *_, failed = api.openai.responses.create(model="any", input="x" * 5000, stream=True)
    assert (failed.type, failed.response.error.code) == (
        "response.failed",
        "context_length_exceeded",
    )


def test_ollama(api):
    api.engine.script = BUSY_REPLY
    whole = api.ollama.chat("any", HI, tools=TOOLS)
    pieces = list(api.ollama.chat("any", HI, tools=TOOLS, stream=True))
    assert (whole.message.thinking, whole.message.content) == ("Hmm", "Looking.")
    assert "".join(piece.message.content for piece in pieces) == "Looking."
    for calls in (whole.message.tool_calls, pieces[-2].message.tool_calls):
        assert [made.function.arguments for made in calls] == CITIES
    assert (pieces[-1].done, pieces[-1].eval_count) == (True, whole.eval_count)
    cut = api.ollama.generate("any", "Hi", raw=True, options={"num_predict": 3})
    assert (api.engine.prompt, cut.response, cut.done_reason) == ("Hi", "<th", "length")
    [model] = api.ollama.list().models
    assert api.ollama.show(model.model).modelinfo["tiny.context_length"] == 4096


def test_tokenize_and_back(api):
    tokens = api.http.post("/tokenize", json={"prompt": "Hé"}).json()["tokens"]
    assert api.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "Hé"


@pytest.mark.parametrize(
    ("route", "sign"),
    list(
        zip(
            STREAMS,
            [": waiting", "event: ping", "event: response.in_progress", '"content":""'],
            strict=True,
        )
    ),
)
def test_long_waits_send_keep_alives(api, monkeypatch, route, sign):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    api.engine.script, seen = None, 0
    with api.http.stream("POST", route, json=STREAMS[route] | {"stream": True}) as reply:
        for line in reply.iter_lines():
            if (seen := seen + (sign in line)) == 3:
                break
    assert seen == 3


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("route", STREAMS)
def test_a_client_that_leaves_cancels_and_a_failure_is_reported(api, route, stream):
    api.engine.script, body = None, STREAMS[route] | {"stream": stream}
    with posted(api, route, body):
        until(lambda: api.engine.requests)
        assert api.engine.requests[0].id not in api.engine.cancelled
    until(lambda: api.engine.requests[0].id in api.engine.cancelled)
    api.engine.script = RuntimeError("it broke")
    reply = api.http.post(route, json=body)
    assert (reply.status_code, "it broke" in reply.text) == (200 if stream else 500, True)


@pytest.mark.parametrize("route", STREAMS)
def test_limits_are_refused_in_the_protocols_own_shape(api, route):
    def refused(**request):
        reply = api.http.post(route, **request)
        body = reply.json()
        assert isinstance(body["error"], str) == route.startswith("/api")
        assert (body.get("type") == "error") == (route == "/v1/messages")
        return reply

    assert "nested" in refused(content='{"a":' * 150 + "1" + "}" * 150).text
    assert refused(content=b" " * (33 << 20)).status_code == 413
    api.engine.open_requests = 1024
    full = refused(json=STREAMS[route])
    assert (full.status_code, full.headers["retry-after"]) == (429, "5")
    assert not api.engine.requests


def test_every_reference_in_the_openapi_document_resolves(api):
    document = api.http.get("/openapi.json")
    references = set(re.findall(r'"\$ref":"([^"]*)"', document.text))
    defined = {f"#/components/schemas/{name}" for name in document.json()["components"]["schemas"]}
    assert len(references) > 10
    assert references <= defined


def test_the_key_guards_everything_but_health(tiny_granite):
    with scripted_server(tiny_granite.folder, api_key="sécret") as api:
        key, site = "sécret".encode(), {"origin": "https://example.org"}
        assert api.http.get("/health").status_code == 200
        for path in [
            *api.http.get("/openapi.json", headers={"x-api-key": key}).json()["paths"],
            "/x",
        ]:
            wrong = api.http.post(path, headers={"authorization": "Bearer secret"})
            assert (wrong.status_code == 401) == (path != "/health")
        allowed = api.http.get("/v1/models", headers={"authorization": b"Bearer " + key, **site})
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (
            200,
            site["origin"],
        )
        preflight = api.http.options(
            "/v1/messages", headers=site | {"access-control-request-method": "POST"}
        )
        assert preflight.status_code == 200


@pytest.mark.parametrize(
    ("origin", "open_to_all", "status"),
    [
        ("https://example.org", False, 403),
        ("http://localhost.example.org", False, 403),
        ("http://localhost:3000", False, 200),
        ("https://example.org", True, 200),
    ],
)
def test_other_sites_need_permission(tiny_granite, origin, open_to_all, status):
    with scripted_server(tiny_granite.folder, web_cross_domain=open_to_all) as api:
        reply = api.http.post("/tokenize", content="{}", headers={"origin": origin})
        assert reply.status_code == status
