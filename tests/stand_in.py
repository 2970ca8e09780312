"""The scheduler over a stand-in model, which checks what the KV cache really holds."""

import zlib
from array import array
from collections import defaultdict, deque

from ktserve.kvcache.keys import STATES
from ktserve.kvcache.manager import KvCacheManager
from ktserve.kvcache.persist import moves_to_disk
from ktserve.kvcache.sizes import SCRATCH, pool_pages
from ktserve.scheduler.requests import Generate, Sampling
from ktserve.scheduler.scheduler import Scheduler
from ktserve.scheduler.sequence import Sample
from ktserve.scheduler.speculation.drafter import Guess

VOCABULARY, ENTRY_BYTES = 50, 64
LAYERS = 20


def request(number, prompt, max_tokens=1, stops=(), **fields):
    stop_tokens, sampling = frozenset(stops), fields.pop("sampling", Sampling())
    return Generate(
        id=number,
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=sampling,
        stop_tokens=stop_tokens,
        **fields,
    )


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) - len(request.prompt) < request.max_tokens:
        tokens.append(zlib.crc32(bytes(tokens)) % VOCABULARY)
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class Oracle:
    """A drafter that knows the next token and is sure of itself, but gets a share of them wrong."""

    def __init__(self, next_token, rng, mistakes=0.25):
        self._next_token, self._rng, self._mistakes = next_token, rng, mistakes

    def guesses(self, tokens):
        tokens = list(tokens)
        while True:
            tokens.append(self._next_token(tokens))
            # Those after a wrong one are what would have been right, and must not count either.
            yield Guess(tokens[-1] ^ (self._rng.random() < self._mistakes), 1.0)


class StandIn:
    """What it caches for a position is a checksum of all the tokens up to there.

    `ahead` is "overlap" or "pipeline". `cost` gives a step's seconds from its tokens, and `draw`
    the token at a position.
    """

    def __init__(
        self,
        tokens,
        chunk,
        batch,
        windows=(0,),
        slots=0,
        store=None,
        ahead=None,
        cost=float,
        costly=False,
        speculator=None,
        least_stored_state=0,
        unpaused=None,
        draw=lambda checksum, position: checksum % VOCABULARY,
    ):
        in_flight = 3 * chunk if ahead == "pipeline" else chunk
        pools = {window: pool_pages(window, tokens, batch, in_flight) for window in windows}
        self.cache = KvCacheManager(pools, slots, store, True, least_stored_state)
        self.scheduler = Scheduler(
            self.cache,
            chunk,
            batch,
            costly,
            lambda: self.now,
            speculator,
            most_unpaused_tokens=unpaused,
        )
        self.add, self.store = self.scheduler.add, store
        self._windows, self._ahead, self._cost = windows, ahead, cost
        self._rows = defaultdict(lambda: array("I", [0] * 16))
        self._checksums, self._sampled, self._is_recurrent = defaultdict(lambda: [0]), [], slots
        self.running, self._draw = deque(), draw
        self.now = self.computed = self.saved = self.most_running = 0
        self.steps, self.outputs, self.ended_at = [], defaultdict(list), {}
        self.times = defaultdict(list)

    @property
    def idle(self):
        return self.scheduler.idle and not self.running

    def step(self):
        if self.running or self._launch():
            if self._pause():
                return
            if self._ahead == "overlap" and self.scheduler.can_overlap:
                self._launch()
            while self._ahead == "pipeline" and len(self.running) < 3 and self._launch(True):
                pass
            self.most_running = max(self.most_running, len(self.running))
            step, samples = self.running.popleft()
            self.now += self._cost(step.tokens) / (LAYERS if step.may_pause else 1)
            self._finish(step, samples)

    def cancel(self, number):
        self._end_pauses()
        self.scheduler.cancel(number)

    def _finish(self, step, samples):
        for output in self.scheduler.finish(step, samples):
            assert output.id not in self.ended_at
            self.outputs[output.id].append(output)
            self.times[output.id].append(self.now)
            if output.finish:
                self.ended_at[output.id] = self.now

    def _pause(self):
        """A step that pauses is computed after them all, as its last layer is."""
        step, samples = self.running[0]
        while samples is None and self._layers_left:
            self._layers_left -= 1
            self.now += self._cost(step.tokens) / LAYERS
            if pause := self.scheduler.pause(step):
                self._move(pause.moves)
                self.now += self._cost(pause.tokens)
                self._finish(pause, self._compute(pause))
                return True
        self._end_pauses()
        return False

    def _end_pauses(self):
        if self.running and self.running[0][1] is None:
            [(step, _)] = self.running
            self.running[0] = step, self._compute(step)

    def run(self, *requests):
        """Until it is idle. Returns how many tokens of each prompt were cached."""
        for each in requests:
            self.add(each)
        for _ in range(10_000):
            if self.idle:
                break
            self.step()
        assert self.idle
        for each in requests:
            assert self.tokens(each.id) == alone(each)
        return [self.outputs.pop(each.id)[0].cached_tokens for each in requests]

    def tokens(self, number):
        return [output.token for output in self.outputs[number] if output.token >= 0]

    def save(self, is_wanted=lambda: True):
        sizes = defaultdict(lambda: ENTRY_BYTES)
        for moves in moves_to_disk(self.cache, self.store.disk, sizes, is_wanted):
            self._move(moves)
        self.store.disk.flush()

    def _move(self, moves_by_group):
        for group, moves in moves_by_group.items():
            for key, row in moves.saves:
                self.store.put(key, self._rows[group, row].tobytes())
                self.saved += 1
            if self.store:
                self.store.renew(moves.renewals)
            for key, row in moves.spares:
                self.store.put(key, self._rows[group, row].tobytes(), is_spare=True)
            for row, data in moves.restores:
                self._rows[group, row] = array("I", data)

    def _launch(self, pipelined=False):
        step = self.scheduler.schedule(pipelined)
        self._move(step.moves)
        if not step.chunks:
            return False
        if step.may_pause:
            self._layers_left, step.chunks = LAYERS - 1, list(map(self._detached, step.chunks))
        self.running.append((step, None if step.may_pause else self._compute(step, pipelined)))
        return True

    def _detached(self, chunk):
        read, write, *_ = chunk.states
        if read < 0:
            return chunk
        self._rows[STATES, write] = array("I", self._rows[STATES, read])
        return chunk._replace(states=chunk.states._replace(read=write))

    def _compute(self, step, pipelined=False):
        # A device runs a step's sequences in any order, but for a draft after its own text's rows.
        written = [slot for c in step.chunks for slot in (c.states.write, c.states.snapshot)]
        sampled = []
        for sequence, start, end, _, samples, source_row, slots, drafts in step.chunks:
            assert not pipelined or end <= len(sequence.tokens)
            assert end < sequence.prompt_length + sequence.request.max_tokens
            # The checksum at n covers n tokens.
            checksums = self._checksums[sequence]
            for token in sequence.tokens[len(checksums) - 1 :]:
                checksums.append(zlib.crc32(bytes([token]), checksums[-1]))
            checksums = list(checksums) if drafts else checksums
            for token in drafts:
                checksums.append(zlib.crc32(bytes([token]), checksums[-1]))
            if len(checksums) <= end:
                checksums.append(zlib.crc32(bytes([self._sampled[source_row]]), checksums[-1]))
            for window in self._windows:
                self._attend(window, sequence.tables[window].pages, start, end, checksums)
            if self._is_recurrent:
                assert slots.read in (-1, slots.write) or written.count(slots.read) == bool(drafts)
                self._recur(slots, start, end, checksums)
            sampled += [self._draw(checksums[end], end)] * samples
        self._sampled = sampled
        self.computed += step.tokens
        self.steps.append(step)
        return [Sample(token) for token in sampled]

    def _attend(self, window, pages, start, end, checksums):
        for at in range(start, end):
            assert pages[at // 16] != SCRATCH
            self._rows[window, pages[at // 16]][at % 16] = checksums[at + 1]
        # As the CPU's kernel does, it reads from the start of a block of 32.
        first = max(0, start + 1 - window) // 32 * 32 if window else 0
        held = [value for page in pages[first // 16 :] for value in self._rows[window, page]]
        assert held[: end - first] == checksums[first + 1 : end + 1]

    def _recur(self, slots, start, end, checksums):
        assert SCRATCH not in slots[:3]
        assert (self._rows[STATES, slots.read][0] if slots.read >= 0 else 0) == checksums[start]
        self._rows[STATES, slots.write][0] = checksums[end]
        if slots.snapshot >= 0:
            self._rows[STATES, slots.snapshot][0] = checksums[start + slots.snapshot_after]
