"""What every protocol is a view of: the model's state, and generations as streams."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ktserve.chat.generation import Generation, Generations
from ktserve.chat.tokenizer import Tokenizer
from ktserve.engine.client import EngineClient
from ktserve.engine.messages import Loading, Ready
from ktserve.errors import KtserveError
from ktserve.settings import Settings
from ktserve.weights.sources import model_folder

Value = TypeVar("Value")


class NotReadyError(KtserveError):
    """The model is still loading."""


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_name = settings.model_name or Path(settings.model_path).absolute().name
        self.started_at = int(time.time())
        self.loading: Loading | None = Loading("finding the model", 0.0)
        self._client = EngineClient(settings, self._note_status)
        self._limits: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()

    @property
    def generations(self) -> Generations:
        if self.loading:
            raise NotReadyError(f"the model is not ready: {self.loading.phase}")
        return self._generations

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Loads the model and serves until cancelled. Raises KtserveError if it cannot."""
        folder = await _in_daemon_thread(lambda: model_folder(self.settings))
        engine = asyncio.create_task(self._client.run(folder))
        tokenizer = _in_daemon_thread(lambda: Tokenizer(folder))
        try:
            # The engine's verdict comes first, as it knows best what is wrong with a folder.
            first: list[asyncio.Future[Any]] = [engine, self._limits]
            await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)
            if not engine.done():
                self._generations = Generations(
                    await tokenizer, self._limits.result(), self.settings.max_new_tokens
                )
                self.loading = None
                on_ready()
            await engine
        finally:
            engine.cancel()
            tokenizer.cancel()
            await asyncio.gather(engine, tokenizer, return_exceptions=True)

    async def stream(self, generation: Generation) -> AsyncGenerator[str, None]:
        """The text that each token adds, which may be none."""
        async with contextlib.aclosing(self._client.generate(generation.request)) as outputs:
            async for output in outputs:
                yield generation.push(output)
                if generation.completion.finish_reason:
                    return

    def _note_status(self, status: Loading | Ready) -> None:
        if isinstance(status, Loading):
            self.loading = status
        else:
            self._limits.set_result(status)


def _in_daemon_thread(work: Callable[[], Value]) -> asyncio.Future[Value]:
    """Unlike asyncio's own threads, this one does not hold up the exit, even in a long download."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
