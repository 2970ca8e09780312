"""Runs a multi-token prediction head on a GPU, queued behind each step, so that nothing waits.

    GPU    step, draw | the head's keys, acceptance, pass, pass, pass | next step, draw
    host    queues all this | reads the tokens, and launches the next step | reads the guesses

The next step names its drafts by where the passes leave them, as it does any token still to come.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ktserve.devices.cuda import CudaDevice
from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu import drafting
from ktserve.kernels.gpu.sampling import PARAMETERS, draw_tokens
from ktserve.loading.loader import LoadedModel
from ktserve.planning.mtp import Head
from ktserve.runner.common_tokens import common_logits, ends_in_common_tokens
from ktserve.runner.inputs import InputBuffer, Packed
from ktserve.runner.mtp import rows_for_logits
from ktserve.runner.sampler import draw_parameters
from ktserve.runner.trials import blank_step
from ktserve.scheduler.sequence import Chunk, Step
from ktserve.scheduler.sequence import Sequence as Stream
from ktserve.scheduler.speculation.overlapped import Guessed, Order
from ktserve.settings import PAGE_TOKENS

_Logits = Callable[[torch.Tensor], torch.Tensor]


class _Queued(NamedTuple):
    """The passes behind a step, which may be none."""

    step: Step
    starts: dict[Stream, int]  # Where each one's guesses begin if no draft is accepted.
    passes: int = 0
    read: Callable[[], list[Any]] = list  # A row of guesses for each stream.
    seconds: Callable[[], float] = float


class QueuedHead:
    """It stores its keys after every step. `sampled` ends in room for its guesses."""

    def __init__(
        self,
        model: LoadedModel,
        head: Head,
        pack: Callable[[list[Chunk]], Packed],
        step_inputs: InputBuffer,
        sampled: torch.Tensor,
    ) -> None:
        self._model, self._module, self._pack, plan = model, head.module, pack, model.plan
        self._step_inputs, self._sampled, most = step_inputs, sampled, plan.draft_rows
        assert isinstance(model.kernels, CudaDevice)
        self._gpu, self.model_states = model.kernels, head.module.watch(model.trunk)
        self.draft = self._gpu.as_current(self._draft)
        [self._window], zeros = plan.pool_pages, self._gpu.zeros
        self._inputs = InputBuffer(self._gpu.device, [self._window], 0, most, plan.context_tokens)
        self._step_states = zeros((plan.rows, head.module.state_width), torch.float32)
        self._states = zeros((most, head.module.state_width), torch.float32)
        self._parameters = zeros((most, PARAMETERS.value), torch.float32)
        self._places = zeros((most,), torch.int32)
        self._table = zeros((most, 2 * most, drafting.COLUMNS.value), torch.float64)
        self._first_guess = len(sampled) - most * most
        self._guesses = sampled[self._first_guess :].view(most, most)
        self._key_graphs: dict[int, Callable[[], object]] = {}
        # Each of these is by whether it guesses among common tokens alone.
        common = common_logits(model.head)
        self._logits: dict[bool, _Logits] = {False: model.head} | ({True: common} if common else {})
        self._pass_graphs: dict[tuple[int, bool], Callable[[], object]] = {}
        self._store_keys: Callable[[], object] = list  # Those of the step that was launched last.
        self._is_replayed = False
        self._decide: Callable[[], Order] | None = None
        self._queued: deque[_Queued] = deque(maxlen=4)

    def prepare(self, sizes: list[int]) -> None:
        """Captures its keys for each size of step that is captured, and then its passes."""
        plan, capture = self._model.plan, self._gpu.capture
        for size in sizes:
            packed = self._pack(blank_step(plan, [1] * size).chunks)
            self._step_inputs.upload(packed)
            batch = self._step_inputs.batch(packed)
            self._key_graphs[size] = capture(partial(self._store_step_keys, batch))
        most = min(plan.sequences, plan.draft_rows - 1) if sizes else 0
        for streams, is_common in itertools.product(range(most, 0, -1), self._logits):
            self._gpu.as_current(self._capture_pass)(blank_step(plan, [1] * streams), is_common)

    def _capture_pass(self, step: Step, is_common: bool) -> None:
        streams = [chunk.sequence for chunk in step.chunks]
        # Eagerly first, as every kernel must be loaded before one of them spins.
        for is_replayed in (False, True):
            for hybrid in self._model.runtime.hybrids.values():
                hybrid.begin_step(replayed=is_replayed)
            run = partial(self._run_pass, self._accept(step, streams, 1), self._logits[is_common])
            if is_replayed:
                self._pass_graphs[len(streams), is_common] = self._gpu.capture(run)
            else:
                run()
            self._gpu.read_later(self._places)()  # Before the CPU's experts change their mode.

    def keep(self, chunks: list[Chunk], states: torch.Tensor) -> None:
        """Takes the model's state for each row of a replayed decode step."""
        self._step_states[: len(states)].copy_(states)
        self._store_keys = self._key_graphs.get(len(states), list)
        self._is_replayed = True
        self._name_drafts(chunks)

    def follow(
        self, step: Step, batch: Batch, hidden: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        """Takes the trunk's output for every token of a step. Returns the rows that need logits."""
        ids, drawn = [], itertools.count(-1, -1)
        for chunk in step.chunks:
            ids += chunk.sequence.tokens[chunk.start + 1 : chunk.end + (not chunk.samples)]
            ids += [next(drawn)] if chunk.samples else []
        self._store_keys = partial(self._store_prompt_keys, batch, ids, states)
        self._is_replayed = False
        self._name_drafts(step.chunks)
        return rows_for_logits(step, hidden)

    def order(self, decide: Callable[[], Order]) -> None:
        self._decide = decide

    def _draft(self, step: Step) -> None:
        """Once the step's draw is queued."""
        store_keys, self._store_keys = self._store_keys, list
        store_keys()
        decide, self._decide = self._decide, None
        streams, passes = decide() if decide and self._is_replayed else ([], 0)
        if not passes:
            self._queued.append(_Queued(step, {}))
            return
        module = torch.get_device_module(self._gpu.device)
        began, ended = (module.Event(enable_timing=True) for _ in range(2))
        is_common = True in self._logits and all(ends_in_common_tokens(s.tokens) for s in streams)
        began.record()
        self._accept(step, streams, passes)
        for _ in range(passes):
            self._pass_graphs[len(streams), is_common]()
        ended.record()
        read = self._gpu.read_later(self._guesses[: len(streams)])
        ends = {chunk.sequence: chunk.end for chunk in step.chunks if not chunk.drafts}
        starts = {stream: ends[stream] + 1 for stream in streams}
        self._queued.append(
            _Queued(step, starts, passes, read, lambda: began.elapsed_time(ended) / 1e3)
        )

    def wait(self) -> None:
        """Until its passes are over, as they may need the CPU's experts to answer."""
        if self._queued:
            self._queued[-1].read()

    def coming(self) -> dict[Stream, list[int]]:
        if not self._queued:
            return {}
        latest, width = self._queued[-1], self._guesses.shape[1]
        firsts = zip(latest.starts, itertools.count(self._first_guess + 1, width), strict=False)
        return {stream: [-1 - at - n for n in range(latest.passes)] for stream, at in firsts}

    def made_before(self, step: Step) -> Iterator[Guessed]:
        while self._queued and self._queued[0].step is not step:
            if (done := self._queued.popleft()).passes:
                rows = zip(done.starts.items(), done.read(), strict=True)
                chains = {s: (at + row[0], row[1 : done.passes + 1]) for (s, at), row in rows}
                yield Guessed(chains, done.seconds() / done.passes, done.passes)

    def _name_drafts(self, chunks: list[Chunk]) -> None:
        """Puts the tokens in place of their whereabouts. The GPU has the step to go on with."""
        if all(token >= 0 for chunk in chunks for token in chunk.drafts):
            return
        guesses = list(itertools.chain.from_iterable(self._queued[-1].read()))
        for row, chunk in enumerate(chunks):
            drafts = (t if t >= 0 else guesses[-1 - t - self._first_guess] for t in chunk.drafts)
            chunks[row] = chunk._replace(drafts=tuple(drafts))

    def _store_step_keys(self, batch: Batch) -> torch.Tensor:
        ids = self._sampled[: batch.tokens].clamp(min=0)
        return self._predict_nothing(batch, ids, self._step_states[: batch.tokens])

    def _store_prompt_keys(self, batch: Batch, ids: list[int], states: torch.Tensor) -> None:
        on_host = torch.tensor(ids, dtype=torch.int32, pin_memory=states.is_cuda)
        following = on_host.to(states.device, non_blocking=True)
        self._gpu.fill_awaited_tokens(following, self._sampled)
        self._predict_nothing(batch, following, states)

    def _predict_nothing(
        self, batch: Batch, ids: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        batch = replace(batch, logit_rows=batch.positions[:0], keys_only=True)
        return self._module.predict(batch, self._model.trunk.embed_tokens(ids), states)

    def _accept(self, step: Step, streams: list[Stream], passes: int) -> Batch:
        """Queues the inputs of the first pass."""
        tables, furthest = [], []
        for stream in streams:
            rows = [(n, chunk) for n, chunk in enumerate(step.chunks) if chunk.sequence is stream]
            table, last = self._list_places(stream, rows, passes)
            tables.append(table)
            furthest.append(Chunk(stream, last, last + 1, logits=1, samples=True, drafts=(0,)))
        packed = self._pack(furthest)
        self._inputs.upload(packed)
        on_host = torch.tensor(tables, dtype=torch.float64, pin_memory=self._table.is_cuda)
        self._table[: len(streams)].copy_(on_host, non_blocking=True)
        batch = self._inputs.batch(packed)
        drafting.accept(
            self._pass_inputs(batch), self._table, self._sampled, self._step_states, self._guesses
        )
        return batch

    def _list_places(
        self, stream: Stream, rows: list[tuple[int, Chunk]], passes: int
    ) -> tuple[list[list[float]], int]:
        """A stream's table for kernels/gpu/drafting.py, and the last position in it."""
        request, pages, start = stream.request, stream.tables[self._window].pages, rows[0][1].start
        # A pass past the reply's end guesses what nothing will verify, so it may run anywhere.
        last = min(start + len(rows) + passes - 1, len(request.prompt) + request.max_tokens) - 1
        drafts, shift = [chunk.drafts[-1] for _, chunk in rows[1:]], request.shift_at(start)
        table: list[list[float]] = []
        for place in range(len(rows) + passes - 1):
            at = min(start + place, last)
            row = rows[min(place, len(drafts))][0]
            draft = drafts[place] if place < len(drafts) else drafting.NO_DRAFT
            slot = pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
            # With the draw's own random number, a head that agrees with the model draws its token.
            table.append(
                [row, draft, at, at + shift, slot, *draw_parameters(request.sampling, at + 2)]
            )
        return table + table[-1:] * (self._table.shape[1] - len(table)), last

    def _pass_inputs(self, batch: Batch) -> drafting.PassInputs:
        own = (each[: batch.tokens] for each in (self._states, self._parameters, self._places))
        return drafting.PassInputs(
            batch.token_ids, batch.positions, batch.angle_rows, batch.slots, *own
        )

    def _run_pass(self, batch: Batch, logits: _Logits) -> torch.Tensor:
        inputs = self._pass_inputs(batch)
        embedded = self._model.trunk.embed_tokens(batch.token_ids)
        states = self._module.predict(batch, embedded, inputs.states)
        drawn = draw_tokens(logits(self._module.read_out(states)), inputs.parameters)
        drafting.advance(inputs, self._table, drawn, states, self._guesses)
        return drawn
