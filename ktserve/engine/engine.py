"""The scheduler and the runner, joined. It works in any process and owns no thread."""

from pathlib import Path

from ktserve.engine.messages import Output, Ready
from ktserve.engine.runner import Result, Runner
from ktserve.engine.scheduler import Scheduler
from ktserve.engine.sequence import Step
from ktserve.logs import Progress
from ktserve.planning.blueprint import draw_blueprint
from ktserve.planning.loader import load_model
from ktserve.planning.machine import probe
from ktserve.planning.plan import log_plan, make_plan
from ktserve.settings import Settings


class Engine:
    def __init__(
        self, settings: Settings, folder: Path, progress: Progress, owns_thread: bool = False
    ) -> None:
        progress.begin("planning")
        machine = probe()
        plan = make_plan(settings, machine, draw_blueprint(settings, folder, len(machine.gpus)))
        log_plan(plan)
        self.model = load_model(plan, progress, owns_thread)
        self.limits = Ready(plan.context_tokens, plan.blueprint.config.vocab_size)
        self.scheduler = Scheduler(plan.kv_pages, plan.chunk_tokens, settings.max_batch_size)
        self._runner = Runner(self.model)
        self._runner.prepare(progress)
        self._running: tuple[Step, Result] | None = None

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._running is None

    def step(self) -> list[Output]:
        """Finishes one step. Where it can, it first launches the next, so the GPU never waits."""
        current = self._running or self._launch()
        run_ahead = self._runner.runs_ahead and self.scheduler.can_run_ahead
        self._running = self._launch() if current and run_ahead else None
        outputs = self.scheduler.finish(current[0], current[1]()) if current else []
        if self.idle:
            self._runner.rest()
        return outputs

    def _launch(self) -> tuple[Step, Result] | None:
        step = self.scheduler.schedule()
        return (step, self._runner.launch(step)) if step.chunks else None
