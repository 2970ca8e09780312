"""Decides which tokens each step computes, under one token budget."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ktserve.kvcache.manager import KvCacheManager
from ktserve.scheduler.allowance import Allowance, seconds_between_pauses
from ktserve.scheduler.requests import Generate, Output
from ktserve.scheduler.sequence import Chunk, Sample, Sequence, Step
from ktserve.scheduler.short_steps import ShortSteps
from ktserve.scheduler.speculation.speculator import Speculator
from ktserve.scheduler.waiting import WaitingQueue


@dataclass
class _Outline:
    """A step being put together."""

    is_pipelined: bool
    budget: int = 0  # Prompt tokens that it still has room for.
    ends: dict[Sequence, int] = field(default_factory=dict)


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.uncomputed == 1 and sequence.generated > 0


class Scheduler:
    """Requests are served in order of arrival, but short ones pass a long prompt.

    Each must fit in the cache by itself. `steps_are_costly` says that a step of prompt tokens has
    a large fixed cost, as it does where experts cross PCIe or come from disk. Its chunks then
    stay whole, and one of over `most_unpaused_tokens` pauses for open streams.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        chunk_tokens: int,
        max_sequences: int,
        steps_are_costly: bool = False,
        clock: Callable[[], float] = time.perf_counter,
        speculator: Speculator | None = None,
        short_steps: ShortSteps | None = None,
        most_unpaused_tokens: int | None = None,
    ) -> None:
        self.cache, self.speculator = cache, speculator
        self._queue = WaitingQueue(cache, max_sequences, steps_are_costly)
        self.waiting = self._queue.sequences
        self.running: list[Sequence] = []
        self._chunk_tokens, self._max_sequences = chunk_tokens, max_sequences
        self._steps_are_costly, self._short_steps = steps_are_costly, short_steps
        # Open streams get a token each step, so cheap steps are kept shorter while there are any.
        shorter = min(chunk_tokens, max(128, chunk_tokens // 4))
        self._shared_chunk_tokens = chunk_tokens if steps_are_costly else shorter
        self._allowance: Allowance | None = None
        self._clock, self._step_began = clock, 0.0
        self._most_unpaused_tokens = most_unpaused_tokens
        self._paused_at = self._next_pause = 0.0
        self._by_id: dict[int, Sequence] = {}

    @property
    def idle(self) -> bool:
        return not self._by_id

    @property
    def can_overlap(self) -> bool:
        """Whether the next step only decodes, and can be set up before this one's tokens are in."""
        return (
            (not self.waiting or self._is_full)
            and self.cache.free_pages >= len(self.running)
            and all(s.awaited or not s.uncomputed for s in self.running)
            and (not self.speculator or self.speculator.lets_overlap(self.running))
        )

    @property
    def _is_full(self) -> bool:
        return len(self.running) >= self._max_sequences

    def add(self, request: Generate, matcher: object = None) -> None:
        self._by_id[request.id] = Sequence(request, matcher)
        self.waiting.append(self._by_id[request.id])

    def cancel(self, request_id: int) -> None:
        if sequence := self._by_id.get(request_id):
            self._end(sequence)

    def schedule(self, pipelined: bool = False) -> Step:
        """A `pipelined` step follows others that are still running, and needs none of their tokens.

        It is empty unless it has prompt tokens.
        """
        outline = _Outline(pipelined)
        if not pipelined:
            self._step_began = self._clock()
            self._grow_running()
        for sequence in self.running:
            if sequence.uncomputed == 1 and not (pipelined and sequence.awaited):
                self._add_chunk(outline, sequence, 1)
        decoding, allowance = len(outline.ends), self._renew_allowance()
        # Streams that passed a long prompt have their allowance, and do not shorten its steps too.
        is_shared = outline.ends.keys() - (allowance.passing if allowance else ())
        outline.budget = self._shared_chunk_tokens if is_shared else self._chunk_tokens
        if self._short_steps and not pipelined:
            outline.budget = self._short_steps.budget(decoding, self._prompts()) or outline.budget
        if not (allowance and self._serve_short_requests(outline, allowance)):
            self._add_prompts(outline)
        if pipelined and len(outline.ends) == decoding:
            outline.ends.clear()
        may_pause = not pipelined and self._leave_out_streams(outline)
        return replace(self._close(outline), may_pause=may_pause)

    def pause(self, step: Step) -> Step | None:
        """Between two layers of a step that may pause: one for the streams, if it is their turn.

        It must be finished before the other goes on. Meanwhile, none of that one's sequences may
        be cancelled, and the snapshots that they started from may be overwritten.
        """
        if self._clock() < self._next_pause:
            return None
        outline, taken = _Outline(False), {chunk.sequence for chunk in step.chunks}
        for sequence in self.running:
            if _is_decoding(sequence) and sequence not in taken:
                self._add_chunk(outline, sequence, 1)
        if not outline.ends:
            return None
        self._paused_at = self._clock()
        if self.speculator:
            self.speculator.note(step, 0)
        return replace(self._close(outline), is_pause=True)

    def _leave_out_streams(self, outline: _Outline) -> bool:
        """Whether the step is long enough for that, and there were any."""
        streams, most = list(filter(_is_decoding, outline.ends)), self._most_unpaused_tokens
        tokens = sum(end - sequence.computed for sequence, end in outline.ends.items())
        if most is None or tokens - len(streams) <= most:
            return False
        for sequence in streams:
            del outline.ends[sequence]
        return bool(streams)

    def _close(self, outline: _Outline) -> Step:
        chunks = [self._advance(sequence, end) for sequence, end in outline.ends.items()]
        chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.samples):
            chunk.sequence.awaited += 1
            chunk.sequence.sample_row = row
        self._renew_allowance()
        if self.speculator and chunks and Step(chunks).is_decode:
            drafts = self.speculator.choose(list(outline.ends), self.cache.reserve)
            chunks += self._with_room(drafts)
        return Step(chunks, self.cache.take_moves())

    def finish(self, step: Step, samples: list[Sample]) -> list[Output]:
        self._note_time(step)
        outputs = []
        remaining = iter(samples)
        for chunk in step.chunks:
            sequence, sample = chunk.sequence, next(remaining) if chunk.samples else None
            if chunk.drafts and not self._confirm(chunk):
                continue
            if sequence.ended or (sample and sample.token < 0):
                self.cache.discard(chunk.states)
            else:
                self.cache.finish(sequence, chunk.start, chunk.end, chunk.states)
            if sequence.ended:
                continue
            if sample is not None:
                outputs.append(sequence.accept(sample))
                if outputs[-1].finish:
                    self._end(sequence)
            elif sequence.request.report_progress and not sequence.generated:
                progress = Output(sequence.request.id, prefilled=chunk.end)
                progress.cached_tokens = sequence.cached_tokens
                outputs.append(progress)
        return outputs

    def _note_time(self, step: Step) -> None:
        now = self._clock()
        seconds = now - (self._paused_at if step.is_pause else self._step_began)
        self._step_began += seconds
        if step.is_pause:
            self._next_pause = now + seconds_between_pauses(seconds)
        elif self._allowance:
            self._allowance.note(step, seconds)
        if self.speculator:
            self.speculator.note(step, seconds)

    def _prompts(self) -> Iterator[range]:
        """The positions still to compute, of the prompts that the batch has room for."""
        yield from (range(s.computed, len(s.tokens)) for s in self.running if s.uncomputed > 1)
        for each in itertools.islice(self.waiting, self._max_sequences - len(self.running)):
            yield range(len(each.tokens) - self._queue.uncached(each), len(each.tokens))

    def _with_room(self, drafts: list[Chunk]) -> Iterator[Chunk]:
        """Nobody is preempted for a draft."""
        latest_slots: dict[Sequence, int] = {}
        for chunk in drafts:
            read = latest_slots.get(chunk.sequence, chunk.sequence.state_slot)
            if states := self.cache.add_draft(chunk.sequence, chunk.end, read):
                latest_slots[chunk.sequence] = states.write
                yield chunk._replace(states=states)

    def _confirm(self, draft: Chunk) -> bool:
        """Counts a draft's row as computed if its token is the one that was just drawn."""
        sequence = draft.sequence
        if sequence.ended or sequence.tokens[draft.start :] != [draft.drafts[-1]]:
            self.cache.reject_draft(draft.states)
            return False
        assert self.speculator
        self.speculator.accepted += 1
        self.cache.accept_draft(sequence, draft.end, draft.states)
        sequence.awaited += 1
        return True

    def _grow_running(self) -> None:
        """Gives each sequence a page for its next token, taking them from the newest if need be."""
        for sequence in self.running:
            end = sequence.computed + min(1, sequence.uncomputed)
            while sequence.tables and self.cache.reach(sequence) < end:
                newest = self.running.pop()
                assert not newest.awaited
                self.cache.release(newest)
                self.waiting.appendleft(newest)
            if sequence.tables:
                self.cache.extend(sequence, end)

    def _add_chunk(self, outline: _Outline, sequence: Sequence, most: int) -> int:
        """Returns what it takes of `most`. The pages that are free may cut it short."""
        wanted = self.cache.chunk_end(sequence, sequence.computed + min(most, sequence.uncomputed))
        end = min(wanted, self.cache.reach(sequence))
        if most and (image := sequence.request.image_cut_at(end)):
            wanted = end = (
                image.end if self._has_room(outline, sequence, image.end) else image.offset
            )
        # Its steps that are running will free the pages for a whole chunk.
        if end <= sequence.computed or (end < wanted and sequence.finished < sequence.computed):
            return 0
        self.cache.extend(sequence, end)
        outline.ends[sequence] = end
        return min(most, end - sequence.computed)

    def _has_room(self, outline: _Outline, sequence: Sequence, end: int) -> bool:
        """For a chunk that goes past the budget, which may be less than a step can hold."""
        lengths = (other_end - other.computed for other, other_end in outline.ends.items())
        taken = sum(length for length in lengths if length > 1)
        return end <= min(
            self.cache.reach(sequence), sequence.computed + self._chunk_tokens - taken
        )

    def _serve_short_requests(self, outline: _Outline, allowance: Allowance) -> bool:
        """Puts them before a long prompt. Returns whether they get the step to themselves."""
        budget = outline.budget
        for sequence in allowance.passing:
            if sequence.tables and sequence.uncomputed > 1:
                outline.budget -= self._add_chunk(outline, sequence, outline.budget)
        for sequence in self._queue.candidates(self.running):
            if self._is_full or not outline.budget:
                break
            if not allowance.covers(self._queue.uncached(sequence)):
                continue
            # Asked again, as its prefix may have been evicted since it was looked up.
            if self._admit(outline, sequence) and allowance.covers(sequence.uncomputed):
                allowance.let_pass(sequence)
        has_prompts = outline.budget < budget
        if allowance.is_exclusive:
            outline.budget = min(outline.budget, allowance.sequence.uncomputed)
        if outline.is_pipelined:
            return False
        if has_prompts:
            return not self._steps_are_costly
        return bool(outline.ends) and allowance.has_time

    def _renew_allowance(self) -> Allowance | None:
        """It belongs to the oldest prompt that needs another step."""
        oldest = next((sequence for sequence in self.running if sequence.uncomputed > 1), None)
        if oldest is None:
            self._allowance = None
        elif self._allowance is None or self._allowance.sequence is not oldest:
            self._allowance = Allowance(oldest, self._chunk_tokens, self._steps_are_costly)
        return self._allowance

    def _add_prompts(self, outline: _Outline) -> None:
        for sequence in self.running:
            if sequence.uncomputed > 1 and sequence not in outline.ends:
                outline.budget -= self._add_chunk(outline, sequence, outline.budget)
        # Those that cannot start yet still tell a running prompt where they will part from it.
        is_blocked = False
        for sequence in self._queue.candidates(self.running):
            is_blocked = is_blocked or not (outline.budget and self._admit(outline, sequence))

    def _admit(self, outline: _Outline, sequence: Sequence) -> bool:
        if self._is_full or not self.cache.admit(sequence):
            return False
        if not sequence.generated:
            sequence.cached_tokens = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        outline.budget -= self._add_chunk(outline, sequence, outline.budget)
        return True

    def _advance(self, sequence: Sequence, end: int) -> Chunk:
        # Again, as a sequence that waits for this one may have asked for a snapshot since.
        start, end = sequence.computed, self.cache.chunk_end(sequence, end)
        samples = end - start == sequence.uncomputed
        logits = max(0, end - max(start, sequence.first_needed_logits))
        states = self.cache.advance(sequence, end)
        return Chunk(sequence, start, end, logits, samples, sequence.sample_row, states)

    def _end(self, sequence: Sequence) -> None:
        if sequence.tables:
            # A step that is still running may write to its pages. Later steps run after that one.
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.ended = True
        del self._by_id[sequence.request.id]
