"""The real front end over an engine that says what the test tells it to."""

import asyncio
import contextlib
import json
import socket
import threading

import anthropic
import httpx
import ollama
import openai
import tokenizers
import uvicorn

from ktserve.api.app import create_app
from ktserve.api.service import Service
from ktserve.chat.prompts import Prompts
from ktserve.chat.template import ChatTemplate
from ktserve.chat.tokenizer import Tokenizer
from ktserve.engine.messages import Ready, Status
from ktserve.scheduler.requests import Output
from ktserve.settings import Settings

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}"
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}[assistant]{% if enable_thinking %}<think>{% endif %}"
)


def write_vocabulary(folder, special=(), added=()):
    """A tokenizer with a token for each byte, then the added tokens, and last the end token."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    letters = {letter: n for n, letter in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(list(added))
    backend.add_special_tokens([*special, "<eos>"])
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class ScriptedEngine:
    """Its tokens are the bytes of `script`. With no script it never answers."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.script = "Hello"
        self.open_requests = self.restarts = 0
        self.state = Status()
        self.requests, self.cancelled = [], []

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt, keep_special=True)

    async def status(self):
        return self.state

    def submit(self, request, outputs):
        self.requests.append(request)
        if self.script is not None:
            self._answer(request, outputs)

    def _answer(self, request, outputs):
        if isinstance(self.script, Exception):
            outputs.put_nowait(Output(request.id, finish="error", error=str(self.script)))
            return
        tokens = [*self.tokenizer.encode(self.script), max(self.tokenizer.end_tokens)]
        for count, token in enumerate(tokens[: request.max_tokens], start=1):
            finish = (
                "stop"
                if count == len(tokens)
                else "length"
                if count == request.max_tokens
                else None
            )
            outputs.put_nowait(Output(request.id, token, finish))

    def cancel(self, request_id):
        self.cancelled.append(request_id)


class Clients:
    def __init__(self, url, key="none"):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
        self.ollama = ollama.Client(url)


@contextlib.contextmanager
def scripted_server(folder, context=4096, sight=None, **flags):
    settings, tokenizer = Settings(model_path=str(folder), **flags), Tokenizer(folder)
    tokenizer.template = ChatTemplate(TEMPLATE, {})
    engine, servers, made = ScriptedEngine(tokenizer), [], threading.Event()

    async def serve(listener):
        service = Service(settings)
        ready = Ready(context, max(tokenizer.end_tokens) + 1, "tiny", 1, sight)
        service.prompts = Prompts(tokenizer, ready, settings)
        service.loading, service._client = None, engine
        config = uvicorn.Config(
            create_app(service), http="h11", log_level="warning", lifespan="off"
        )
        engine.service = service
        servers.append(uvicorn.Server(config))
        made.set()
        await servers[0].serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[serve(listener)], daemon=True)
        thread.start()
        assert made.wait(60)
        clients = Clients(f"http://127.0.0.1:{listener.getsockname()[1]}")
        clients.engine = engine
        try:
            yield clients
        finally:
            servers[0].should_exit = True
            thread.join(10)
