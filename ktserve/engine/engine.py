"""The scheduler and the runner, joined. It works in any process, and its caller drives it."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from ktserve.engine.messages import LayerUse, Ready, Status
from ktserve.errors import one_line
from ktserve.kvcache.manager import KvCacheManager
from ktserve.kvcache.offload import Mover
from ktserve.kvcache.persist import moves_to_disk
from ktserve.kvcache.sizes import SCRATCH
from ktserve.loading.loader import load_model
from ktserve.loading.prefix_store import StoredPrefixes
from ktserve.logs import Progress
from ktserve.operators import Experts
from ktserve.operators.base import Mixer
from ktserve.planning.machine import probe
from ktserve.planning.plan import log_plan
from ktserve.planning.split_search import plan_model
from ktserve.runner.launched import Launched
from ktserve.runner.logits_processors import Matchers
from ktserve.runner.runner import Runner
from ktserve.runner.speculation import make_speculator
from ktserve.runner.start import prepare
from ktserve.runner.trials import first_page_steps
from ktserve.scheduler.requests import UNENFORCEABLE, Generate, Output
from ktserve.scheduler.scheduler import Scheduler
from ktserve.scheduler.sequence import Step
from ktserve.settings import PAGE_TOKENS, Settings


class Engine:
    def __init__(
        self, settings: Settings, folder: Path, progress: Progress, owns_thread: bool = False
    ) -> None:
        progress.begin("planning")
        machine = probe(with_gpus=settings.device != "cpu")
        plan = plan_model(settings, folder, machine)
        log_plan(plan)
        stored = StoredPrefixes(plan)
        self.store = stored.store
        self.model = load_model(plan, progress, owns_thread)
        mixers, cpu = plan.meta_model.operators(Mixer), self.model.runtime.cpu
        of_head = plan.meta_model.operators(Mixer, with_head=True)[len(mixers) :]
        self._mover = Mover(mixers, self.store, cpu, optional=of_head) if self.store else None
        self._migration = stored.migration()
        self._runner = Runner(self.model)
        prepare(self._runner, progress)
        self._images = self._runner.feed.images
        self.limits = self._find_limits()
        pools = plan.pool_pages, plan.state_slots
        least_stored_state = self._mover.least_stored_state if self._mover else 0
        self.scheduler = Scheduler(
            KvCacheManager(*pools, self.store, settings.prefix_caching, least_stored_state),
            plan.chunk_tokens,
            plan.sequences,
            steps_are_costly=self._runner.streams_experts,
            speculator=make_speculator(self.model, self._runner.feed.mtp),
            short_steps=self._runner.captured.short_steps,
            most_unpaused_tokens=self._runner.most_unpaused_tokens,
        )
        self._running: deque[tuple[Step, Launched]] = deque()  # Oldest first.
        self._is_pipelining = False
        self._matchers = Matchers(folder, self.limits.vocabulary, settings.trust_remote_code)
        self._preparing: dict[int, tuple[Generate, Future[Any]]] = {}
        self._failures: list[Output] = []  # Of images, for the next step to report.

    def _find_limits(self) -> Ready:
        plan = self.model.plan
        config, size = plan.meta_model.config, sum(b.matrices for b in plan.budgets.values())
        sizes = plan.context_tokens, config.vocab_size, config.model_type, size
        if plan.images and not self._images:
            return Ready(*sizes, None, "the vision tower failed at start-up; see the server's log")
        return Ready(*sizes, plan.images.sight if plan.images else None, plan.why_blind)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not (self._running or self._preparing or self._failures)

    def watch_towers(self, on_progress: Callable[[], object]) -> None:
        """An image can take minutes on the CPU. This is called many times meanwhile."""
        if self._images:
            self._images.tower.encoder.on_block = on_progress

    def add(self, request: Generate) -> None:
        try:
            if request.images and not self._images:
                raise ValueError(self.limits.why_blind)
            request = self._images.admit(request) if self._images else request
        except ValueError as error:
            self._failures.append(Output(request.id, finish="error", error=str(error)))
            return
        if self._migration:
            self._migration.adopt(request.prompt, self._compute_first_page)
        if request.grammar:
            self._preparing[request.id] = request, self._matchers.start(request)
        else:
            self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        if prepared := self._preparing.pop(request_id, None):
            prepared[1].cancel()
        self._cancel_scheduled(request_id)

    def step(self) -> list[Output]:
        """Finishes one step. Where it can, it first launches the next, so no GPU waits."""
        errors = self._admit_prepared()
        outputs = []
        if self._running or self._launch():
            self._settle_saves()
            pause = self._run_until_a_pause()
            outputs = self._run_pause(pause) if pause else self._finish_oldest()
        if self.idle:
            self._runner.rest()
        failures, self._failures = self._failures, []
        return errors + outputs + failures

    def status(self) -> Status:
        plan, scheduler = self.model.plan, self.scheduler
        pool, speculator = scheduler.cache.paged[0].pool, scheduler.speculator
        tallies = [[0, 0, 0], *(hybrid.tally() for hybrid in self.model.runtime.hybrids.values())]
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._preparing),
            kv_tokens=pool.capacity * PAGE_TOKENS,
            kv_tokens_used=(pool.capacity - pool.available) * PAGE_TOKENS,
            expert_tally=tuple(map(sum, zip(*tallies, strict=True))),
            drafted=speculator.drafted if speculator else 0,
            drafts_accepted=speculator.accepted if speculator else 0,
            memory={device: plan.sizes(device) for device in plan.budgets},
            layers=[LayerUse(*layer.usage()) for layer in plan.meta_model.operators(Experts)],
        )

    def save_prefixes(self, is_wanted: Callable[[], bool]) -> None:
        """While idle, copies to disk what a restart would lose, for as long as `is_wanted()`."""
        if self._mover and self.store and (disk := self.store.disk):
            self._mover.settle()
            sizes = self._mover.entry_bytes
            for moves in moves_to_disk(self.scheduler.cache, disk, sizes, is_wanted):
                self._mover.move(moves)
                self._mover.settle()

    def _admit_prepared(self) -> list[Output]:
        if self._preparing and self.scheduler.idle:
            wait([matcher for _, matcher in self._preparing.values()], 0.005, FIRST_COMPLETED)
        errors = []
        for request, matcher in [pair for pair in self._preparing.values() if pair[1].done()]:
            del self._preparing[request.id]
            if error := matcher.exception():
                reason = f"{UNENFORCEABLE}: {one_line(error)}"
                errors.append(Output(request.id, finish="error", error=reason))
            else:
                self.scheduler.add(request, matcher.result())
        return errors

    def _run_until_a_pause(self) -> Step | None:
        step, launched = self._running[0]
        while launched.advance():
            if pause := self.scheduler.pause(step):
                return pause
        return None

    def _run_pause(self, pause: Step) -> list[Output]:
        if self._mover:
            self._mover.move(pause.moves)
        return self.scheduler.finish(pause, self._runner.launch(pause)())

    def _finish_oldest(self) -> list[Output]:
        self._launch_ahead()
        step, launched = self._running.popleft()
        outputs = self.scheduler.finish(step, launched())
        if self._running:
            self._running[0][1].resume()
        return outputs

    def _cancel_scheduled(self, request_id: int) -> None:
        """A pause could take the request's pages, so a step that writes to them pauses no more."""
        for step, launched in self._running:
            if step.may_pause and any(c.sequence.request.id == request_id for c in step.chunks):
                launched.resume()
        self.scheduler.cancel(request_id)

    def _launch_ahead(self) -> None:
        if self._is_pipelining:
            while len(self._running) < self._runner.depth and self._launch():
                pass
        elif self._runner.overlaps and self.scheduler.can_overlap:
            self._launch()

    def _launch(self) -> bool:
        """Whether there was a step to launch."""
        self._settle_saves()
        step = self.scheduler.schedule(pipelined=bool(self._running) and self._is_pipelining)
        if not self._running:
            self._is_pipelining = self._runner.pipelines(step)
        # A pipelined step may still use rows that are free again. Saves read only finished ones.
        if any(moves.restores for moves in step.moves.values()):
            self._wait_for_steps()
        if self._mover:
            self._mover.move(step.moves)
        failures = self._images.encode(step.chunks, self._wait_for_steps) if self._images else []
        if step.chunks:
            launched = self._runner.launch(step, self._is_pipelining)
            if not (self._running or step.may_pause):
                launched.resume()
            self._running.append((step, launched))
        for failure in failures:
            self._cancel_scheduled(failure.id)
        self._failures += failures
        return bool(step.chunks)

    def _settle_saves(self) -> None:
        """While the step that they made room for runs, and before the store is asked again."""
        if self._mover:
            self._mover.settle()

    def _wait_for_steps(self) -> None:
        for _, launched in self._running:
            launched()

    def _compute_first_page(self, tokens: list[int]) -> bytes:
        """Every layer's part of it, one after another."""
        self._wait_for_steps()
        for step in first_page_steps(self.model.plan, tokens):
            self._runner.launch(step)()
        mixers = self.model.plan.meta_model.operators(Mixer)
        rows = (tensor[SCRATCH] for mixer in mixers for tensor in mixer.paged_tensors())
        return b"".join(row.cpu().numpy().tobytes() for row in rows)
