"""Runs a multi-token prediction head beside the model's steps."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch

from ktserve.errors import one_line
from ktserve.kernels.batch import Batch
from ktserve.loading.loader import LoadedModel
from ktserve.logs import log
from ktserve.planning.mtp import Head
from ktserve.planning.speculation import is_replayable
from ktserve.runner.inputs import InputBuffer, Packed
from ktserve.runner.sampler import sample
from ktserve.runner.trials import blank_step
from ktserve.scheduler.sequence import Chunk, Step
from ktserve.scheduler.sequence import Sequence as Stream
from ktserve.settings import PAGE_TOKENS

# Streams that decode only inside prompts' steps keep no more states than this.
_LONGEST_BACKLOG = 3 * PAGE_TOKENS


class _Backlog:
    """The model's states at consecutive positions, up to `end`, that the head has yet to see."""

    def __init__(self) -> None:
        self.states: deque[torch.Tensor] = deque(maxlen=_LONGEST_BACKLOG)
        self.end = 0

    @property
    def start(self) -> int:
        return self.end - len(self.states)

    def cut(self, end: int) -> None:
        """Drops the states of rejected drafts. If they do not reach `end`, all are of no use."""
        if self.end < end:
            self.states.clear()
        for _ in range(min(len(self.states), self.end - end)):
            self.states.pop()
        self.end = end

    def take(self, count: int) -> torch.Tensor:
        return torch.stack([self.states.popleft() for _ in range(count)])


def _following_tokens(chunk: Chunk) -> list[int]:
    """0 stands in for one that is about to be drawn. The backlog computes its row again."""
    known = chunk.sequence.tokens[chunk.start + 1 : chunk.end + 1]
    return known + [0] * (chunk.end - chunk.start - len(known))


def rows_for_logits(step: Step, hidden: torch.Tensor) -> torch.Tensor:
    """A head needs the trunk's output for every token. These are the rows that the step wanted."""
    ends = itertools.accumulate(chunk.end - chunk.start for chunk in step.chunks)
    pairs = zip(step.chunks, ends, strict=True)
    return torch.cat([hidden[end - chunk.logits : end] for chunk, end in pairs])


class HeadRunner:
    """The head sees a prompt's tokens in the prompt's own steps. It sees generated ones when it is
    next asked for a guess, or else a page at a time, so a head that is not used costs little.
    """

    def __init__(
        self, model: LoadedModel, head: Head, pack: Callable[[list[Chunk]], Packed]
    ) -> None:
        self._model, self._head, self._pack, plan = model, head, pack, model.plan
        self._kernels, self.model_states = head.module.kernels, head.module.watch(model.trunk)
        self._hybrids, self._most_rows = model.runtime.hybrids.values(), plan.draft_rows
        sizes = (_LONGEST_BACKLOG, self._most_rows, plan.context_tokens)
        self._inputs = InputBuffer(self._kernels.device, sorted(plan.pool_pages), *sizes)
        self._embedded, self._states = (
            torch.zeros(self._most_rows, width, device=self._kernels.device)
            for width in (plan.meta_model.config.hidden_size, head.module.state_width)
        )
        self._replays: dict[int, Callable[[], torch.Tensor]] = {}
        self._backlogs: WeakKeyDictionary[Stream, _Backlog] = WeakKeyDictionary()
        self._latest: dict[Stream, torch.Tensor] = {}  # The states behind the last guesses.

    def prepare(self, sizes: list[int]) -> None:
        """Runs a pass of each size, and captures them if any size of the model's own steps is."""
        captures = bool(sizes)
        called = [placement for placement in self._head.placements if placement.is_called]
        if captures and not (is_replayable(called) and len({p.step_device for p in called}) == 1):
            log.warning("The MTP head runs eagerly, which is slower: the rules split it up")
            captures = False
        replays, module = {}, self._head.module
        for size in range(self._most_rows, 0, -1):
            chunks = blank_step(self._model.plan, [1] * size).chunks
            inputs = (self._upload(chunks), self._embedded[:size], self._states[:size])
            # Eagerly first, as every kernel must be loaded before one of them spins.
            self._begin(replayed=False)
            module.read_out(module.predict(*inputs)).tolist()
            if captures:
                self._begin(replayed=True)
                try:
                    replays[size] = self._kernels.capture(partial(module.predict, *inputs))
                except RuntimeError as error:
                    log.warning("The MTP head runs eagerly, uncaptured: %s", one_line(error))
                    return
        self._replays = replays

    def follow(
        self, step: Step, batch: Batch, hidden: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        """Takes the trunk's output for every token of a step. Returns the rows that need logits."""
        if not step.is_decode:
            ids = [token for chunk in step.chunks for token in _following_tokens(chunk)]
            self._store_keys(batch.to(self._kernels.device), ids, states)
        ends = itertools.accumulate(chunk.end - chunk.start for chunk in step.chunks)
        pairs = zip(step.chunks, ends, strict=True)
        last_rows = [end - 1 for chunk, end in pairs if chunk.samples]
        self.keep([chunk for chunk in step.chunks if chunk.samples], states[last_rows])
        return rows_for_logits(step, hidden)

    def keep(self, chunks: Sequence[Chunk], states: torch.Tensor) -> None:
        """Takes the model's state at the last token of each chunk."""
        for chunk, state in zip(chunks, states.to(self._kernels.device, copy=True), strict=False):
            backlog = self._backlogs.setdefault(chunk.sequence, _Backlog())
            backlog.cut(chunk.end - 1)
            backlog.states.append(state)
            backlog.end = chunk.end

    def draft(self, step: Step) -> None:
        """Nothing follows a step's draw, as guesses are asked for between steps."""

    def wait(self) -> None:
        """Nothing is ever left running."""

    def can_guess(self, stream: Stream) -> bool:
        return bool(self._backlog(stream).states)

    @torch.inference_mode()
    def guess(self, drafts: Mapping[Stream, Sequence[int]]) -> list[tuple[int, float]]:
        streams = list(drafts)
        if is_first := not any(drafts.values()):
            runs = self._first_rows(streams)
        else:
            runs = [
                (len(s.tokens) + len(d) - 2, d[-1:], self._latest[s]) for s, d in drafts.items()
            ]
        chunks = [
            Chunk(stream, at, at + 1, logits=1, samples=True, drafts=(token,))
            for stream, (start, tokens, _) in zip(streams, runs, strict=True)
            for at, token in enumerate(tokens, start)
        ]
        if is_first:
            self._begin(replayed=bool(self._replays))
        out = self._predict(chunks, [states for _, _, states in runs])
        last = torch.cat([rows[-1:] for rows in out.split([len(run[1]) for run in runs])])
        self._latest = dict(zip(streams, last.split(1), strict=True))
        # With the draw's own random number, a head that agrees with the model draws its token.
        logits = self._model.head(self._head.module.read_out(last))
        settings = [stream.request.sampling for stream in streams]
        positions = [len(stream.tokens) + len(drafts[stream]) for stream in streams]
        tokens = sample(logits, settings, positions).clamp(min=0)
        shares = logits.softmax(dim=1).gather(1, tokens[:, None].long())
        return list(zip(tokens.tolist(), shares[:, 0].tolist(), strict=True))

    @torch.inference_mode()
    def keep_up(self, streams: Iterable[Stream]) -> None:
        self._latest = {}
        for stream in streams:
            backlog = self._backlog(stream)
            if backlog.start // PAGE_TOKENS < backlog.end // PAGE_TOKENS:
                self._catch_up(stream, len(backlog.states))

    def _backlog(self, stream: Stream) -> _Backlog:
        """Once the token after each of its states is known."""
        backlog = self._backlogs.setdefault(stream, _Backlog())
        backlog.cut(len(stream.tokens) - 1)
        return backlog

    def _first_rows(self, streams: list[Stream]) -> list[tuple[int, Sequence[int], torch.Tensor]]:
        """For each: a position, and the tokens and states of the rows from there on."""
        runs: list[tuple[int, Sequence[int], torch.Tensor]] = []
        spare = self._most_rows - len(streams)
        for stream in streams:
            backlog = self._backlog(stream)
            if (earlier := len(backlog.states) - 1) > spare:
                self._catch_up(stream, earlier)
            start, count = backlog.start, len(backlog.states)
            runs.append((start, stream.tokens[start + 1 :], backlog.take(count)))
            spare -= count - 1
        return runs

    def _catch_up(self, stream: Stream, count: int) -> None:
        backlog = self._backlogs[stream]
        start, end = backlog.start, backlog.start + count
        batch = self._upload([Chunk(stream, start, end, logits=0, samples=False)])
        self._store_keys(batch, stream.tokens[start + 1 : end + 1], backlog.take(count))

    def _store_keys(self, batch: Batch, ids: list[int], states: torch.Tensor) -> None:
        batch = replace(batch, logit_rows=batch.positions[:0], keys_only=True)
        self._head.module.predict(batch, self._embed(ids), states.to(self._kernels.device))

    def _predict(self, chunks: list[Chunk], states: list[torch.Tensor]) -> torch.Tensor:
        rows, batch = len(chunks), self._upload(chunks)
        embedded = self._embedded[:rows].copy_(self._embed([c.drafts[0] for c in chunks]))
        joined = torch.cat(states, out=self._states[:rows])
        if replay := self._replays.get(rows):
            return replay()
        return self._head.module.predict(batch, embedded, joined)

    def _embed(self, ids: list[int]) -> torch.Tensor:
        on_device = torch.tensor(ids, dtype=torch.int32, device=self._model.kernels.device)
        return self._model.trunk.embed_tokens(on_device).to(self._kernels.device)

    def _upload(self, chunks: list[Chunk]) -> Batch:
        packed = self._pack(chunks)
        self._inputs.upload(packed)
        return self._inputs.batch(packed)

    def _begin(self, replayed: bool) -> None:
        for hybrid in self._hybrids:
            hybrid.begin_step(replayed=replayed)
