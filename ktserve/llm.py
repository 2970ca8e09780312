"""The engine inside the caller's process, for scripts."""

import os
from collections.abc import Sequence
from typing import Any

from ktserve.chat.generation import Completion, Generations, Options
from ktserve.chat.tokenizer import Tokenizer
from ktserve.engine.engine import Engine
from ktserve.errors import EngineError
from ktserve.logs import Progress
from ktserve.settings import Settings
from ktserve.weights.sources import model_folder


class LLM:
    """Takes the server's flags as keywords. Use it from one thread at a time."""

    def __init__(self, model_path: str | os.PathLike[str], **flags: Any) -> None:
        flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
        settings = Settings(model_path=os.fspath(model_path), **flags)
        folder = model_folder(settings)
        self._engine = Engine(settings, folder, Progress())
        self._tokenizer = Tokenizer(folder)
        self._generations = Generations(
            self._tokenizer, self._engine.limits, settings.max_new_tokens
        )

    def generate(self, prompts: Sequence[str | Sequence[int]], **options: Any) -> list[Completion]:
        """Continues each prompt, given as text or as token ids. They run as one batch."""
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts")
        chosen = Options(**options)
        encoded = (self._tokenizer.encode(p) if isinstance(p, str) else list(p) for p in prompts)
        generations = [self._generations.start(prompt, chosen) for prompt in encoded]
        by_id = {generation.request.id: generation for generation in generations}
        scheduler = self._engine.scheduler
        try:
            for generation in generations:
                scheduler.add(generation.request)
            while not self._engine.idle:
                for output in self._engine.step():
                    if output.finish == "error":
                        raise EngineError(output.error)
                    by_id[output.id].push(output)
                    if by_id[output.id].completion.finish_reason:
                        scheduler.cancel(output.id)
        finally:
            for request_id in by_id:
                scheduler.cancel(request_id)
        return [generation.completion for generation in generations]

    def chat(self, messages: list[dict[str, Any]], **options: Any) -> Completion:
        """The assistant's next turn."""
        prompt = self._tokenizer.encode(self._tokenizer.render(messages), add_special_tokens=False)
        return self.generate([prompt], **options)[0]
