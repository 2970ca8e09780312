"""The scheduler and the runner, joined. It works in any process and owns no thread."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from ktserve.engine.messages import Generate, LayerUse, Output, Ready, Status
from ktserve.engine.movers import Mover, open_store
from ktserve.engine.prefixes import Prefixes
from ktserve.engine.runner import Result, Runner
from ktserve.engine.scheduler import Scheduler
from ktserve.engine.sequence import Moves, Step
from ktserve.engine.shaping import Matchers
from ktserve.errors import one_line
from ktserve.logs import Progress
from ktserve.operators import Experts
from ktserve.planning.blueprint import draw_blueprint
from ktserve.planning.loader import load_model
from ktserve.planning.machine import probe
from ktserve.planning.plan import log_plan, make_plan
from ktserve.settings import PAGE_TOKENS, Settings


class Engine:
    def __init__(
        self, settings: Settings, folder: Path, progress: Progress, owns_thread: bool = False
    ) -> None:
        progress.begin("planning")
        machine = probe(with_gpus=settings.device != "cpu")
        plan = make_plan(settings, machine, draw_blueprint(settings, folder, machine))
        log_plan(plan)
        self.store = open_store(plan)
        self.model = load_model(plan, progress, owns_thread)
        config, size = plan.blueprint.config, sum(b.matrices for b in plan.budgets.values())
        self.limits = Ready(plan.context_tokens, config.vocab_size, config.model_type, size)
        prefixes = Prefixes(plan.kv_pages, plan.state_slots, self.store, settings.prefix_caching)
        self.scheduler = Scheduler(prefixes, plan.chunk_tokens, plan.sequences)
        self._mover = Mover(plan, self.store, self.model.runtime.cpu) if self.store else None
        self._runner = Runner(self.model)
        self._runner.prepare(progress)
        self._running: tuple[Step, Result] | None = None
        self._matchers = Matchers(folder, self.limits.vocabulary, settings.trust_remote_code)
        self._preparing: dict[int, tuple[Generate, Future[Any]]] = {}

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._running is None and not self._preparing

    def add(self, request: Generate) -> None:
        if request.grammar:
            self._preparing[request.id] = request, self._matchers.start(request)
        else:
            self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        if prepared := self._preparing.pop(request_id, None):
            prepared[1].cancel()
        self.scheduler.cancel(request_id)

    def step(self) -> list[Output]:
        """Finishes one step. Where it can, it first launches the next, so the GPU never waits."""
        refusals = self._admit_prepared()
        current = self._running or self._launch()
        run_ahead = self._runner.runs_ahead and self.scheduler.can_run_ahead
        self._running = self._launch() if current and run_ahead else None
        outputs = self.scheduler.finish(current[0], current[1]()) if current else []
        if self.idle:
            self._runner.rest()
        return refusals + outputs

    def status(self) -> Status:
        plan, scheduler = self.model.plan, self.scheduler
        tallies = [[0, 0, 0], *(gpu.hybrid.tally() for gpu in self.model.runtime.gpus.values())]
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._preparing),
            kv_tokens=plan.kv_pages * PAGE_TOKENS,
            kv_tokens_used=(plan.kv_pages - scheduler.pool.available) * PAGE_TOKENS,
            expert_tally=tuple(map(sum, zip(*tallies, strict=True))),
            memory={device: plan.sizes(device) for device in plan.budgets},
            layers=[LayerUse(*layer.usage()) for layer in plan.blueprint.operators(Experts)],
        )

    def save_prefixes(self, is_wanted: Callable[[], bool]) -> None:
        """While idle, copies to disk what a restart would lose, for as long as `is_wanted()`."""
        unsaved = self.scheduler.prefixes.unsaved()
        # Earlier pages went idle last. They are of use without the later, so they go first.
        pages = unsaved.page_moves.saves[::-1]
        steps = [Step(page_moves=Moves(pages[n : n + 16])) for n in range(0, len(pages), 16)]
        for step in steps + [Step(state_moves=Moves([s])) for s in unsaved.state_moves.saves]:
            if self._mover and is_wanted():
                self._mover.move(step)

    def _admit_prepared(self) -> list[Output]:
        if self._preparing and self.scheduler.idle:
            wait([matcher for _, matcher in self._preparing.values()], 0.005, FIRST_COMPLETED)
        refusals = []
        for request, matcher in [pair for pair in self._preparing.values() if pair[1].done()]:
            del self._preparing[request.id]
            if error := matcher.exception():
                reason = f"the schema cannot be enforced: {one_line(error)}"
                refusals.append(Output(request.id, finish="error", error=reason))
            else:
                self.scheduler.add(request, matcher.result())
        return refusals

    def _launch(self) -> tuple[Step, Result] | None:
        step = self.scheduler.schedule()
        if self._mover:
            self._mover.move(step)
        return (step, self._runner.launch(step)) if step.chunks else None
