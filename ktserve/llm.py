"""The engine inside the caller's process, for scripts."""

import os
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from pydantic import Field

from ktserve.chat.events import Event, Reasoning, Text
from ktserve.chat.fields import validated
from ktserve.chat.generation import Completion, Generation
from ktserve.chat.messages import AnswerFields, ChatFields, ChatMessage
from ktserve.chat.options import Options
from ktserve.chat.prompts import Prompt, Prompts
from ktserve.chat.tokenizer import Tokenizer
from ktserve.engine.engine import Engine
from ktserve.errors import RequestError
from ktserve.loading.sources import locate
from ktserve.logs import Progress
from ktserve.scheduler.requests import Output
from ktserve.settings import Settings

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Delta:
    """What one token adds to the choice `index`. Its last has the `completion`, with any calls."""

    index: int
    text: str
    reasoning: str
    completion: Completion | None


class _Message(ChatMessage):
    role: Any = Field()  # A template may have roles of its own.


class _Chat(ChatFields):
    messages: list[_Message]  # type: ignore[assignment]


class LLM:
    """Takes the server's flags as keywords. Use it from one thread at a time."""

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        flags["model_path"] = model_path
        flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
        settings = Settings(**flags)
        settings, folder = locate(settings)
        self._engine = Engine(settings, folder, progress := Progress())
        progress.finish()
        tokenizer = Tokenizer(folder, settings.trust_remote_code)
        self._prompts = Prompts(tokenizer, self._engine.limits, settings)
        # For each open request, its caller's outputs: another caller may be the one that steps.
        self._outputs: dict[int, deque[Output]] = {}

    def generate(
        self, prompts: Sequence[str | Sequence[int]], *, n: int = 1, **options: Any
    ) -> list[Completion]:
        """Continues each prompt, given as text or as token ids, `n` times. All run as one batch."""
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts")
        return self._finish(self._start_texts(prompts, n, options))

    @overload
    def chat(self, messages: Messages, *, n: int, **options: Any) -> list[Completion]: ...

    @overload
    def chat(self, messages: Messages, *, n: None = None, **options: Any) -> Completion: ...

    def chat(
        self, messages: Messages, *, n: int | None = None, **options: Any
    ) -> Completion | list[Completion]:
        """The assistant's next turn after messages in OpenAI's shape; with `n`, a list of such."""
        completions = self._finish(self._start_turns(messages, 1 if n is None else n, options))
        return completions[0] if n is None else completions

    def stream(
        self, prompt: str | Sequence[int] | Messages, *, n: int = 1, **options: Any
    ) -> Generator[Delta, None, None]:
        """As `chat` for messages, and as `generate` for one prompt. Closing it cancels the rest."""
        given: Any = prompt
        is_chat = len(given) > 0 and isinstance(given[0], Mapping)
        if is_chat:
            return self._deltas(self._start_turns(given, n, options))
        return self._deltas(self._start_texts([given], n, options))

    def _start_texts(
        self, prompts: Sequence[str | Sequence[int]], n: int, options: dict[str, Any]
    ) -> list[Generation]:
        answer = validated(AnswerFields, _taken(options, AnswerFields))
        grammar = self._prompts.grammar(answer.answer_schema(), answer.grammar)
        encoded = (self._prompts.encode(p) if isinstance(p, str) else list(p) for p in prompts)
        return self._start([Prompt(tokens, grammar) for tokens in encoded], n, options)

    def _start_turns(self, messages: Messages, n: int, options: dict[str, Any]) -> list[Generation]:
        fields = validated(_Chat, _taken(options, _Chat) | {"messages": list(map(dict, messages))})
        conversation = fields.conversation(self._prompts.attachments())
        return self._start([self._prompts.from_conversation(conversation)], n, options)

    def _start(self, prompts: list[Prompt], n: int, options: dict[str, Any]) -> list[Generation]:
        if n < 1:
            raise RequestError("n must be at least 1", "n")
        chosen = Options(**options)
        return [self._prompts.start(each, chosen, at) for each in prompts for at in range(n)]

    def _finish(self, generations: list[Generation]) -> list[Completion]:
        for _ in self._deltas(generations):
            pass
        return [generation.completion for generation in generations]

    def _deltas(self, generations: list[Generation]) -> Generator[Delta, None, None]:
        engine, outputs = self._engine, deque[Output]()
        unfinished = {each.request.id: at for at, each in enumerate(generations)}
        try:
            for generation in generations:
                self._outputs[generation.request.id] = outputs
                engine.add(generation.request)
            while unfinished:
                while not outputs:
                    self._step()
                if (index := unfinished.get((output := outputs.popleft()).id)) is None:
                    continue
                if output.finish == "error":
                    raise output.failure()
                events, done = generations[index].push(output), generations[index].completion
                if done.finish_reason:
                    engine.cancel(output.id)
                    del unfinished[output.id]
                text, reasoning = _joined(events, Text), _joined(events, Reasoning)
                if text or reasoning or done.finish_reason:
                    yield Delta(index, text, reasoning, done if done.finish_reason else None)
        finally:
            for generation in generations:
                self._outputs.pop(generation.request.id, None)
                engine.cancel(generation.request.id)
        # A step that was launched ahead may still be running.
        while not self._outputs and not engine.idle:
            self._step()
        engine.save_prefixes(lambda: engine.idle)

    def _step(self) -> None:
        for output in self._engine.step():
            if output.id in self._outputs:
                self._outputs[output.id].append(output)


def _taken(options: dict[str, Any], fields: type[AnswerFields]) -> dict[str, Any]:
    return {name: options.pop(name) for name in fields.model_fields if name in options}


def _joined(events: list[Event], kind: type[Text | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))
