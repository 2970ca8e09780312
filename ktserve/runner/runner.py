"""Runs steps on the loaded model, once start.py has prepared it."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.sizes import short_step_sizes
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.operators import MoEBlock, NgramMixer
from ktserve.operators.base import Mixer
from ktserve.runner.captured import CapturedSteps
from ktserve.runner.draws import Result, draw_step, score_prompt
from ktserve.runner.feed import Feed
from ktserve.runner.inputs import Packed
from ktserve.runner.launched import Launched, LaunchedByLayers
from ktserve.runner.ngrams import fetch_ngrams
from ktserve.runner.pipeline import Pipeline
from ktserve.runner.snapshots import detach_from_snapshots
from ktserve.runner.stages import Stages, decode_starts
from ktserve.scheduler.sequence import Sample, Step

# Open streams ride in a step this short. N-gram layers need it to exceed MOST_CAPTURED_TOKENS.
_MOST_UNPAUSED_TOKENS = 2048


class Runner:
    def __init__(self, model: LoadedModel) -> None:
        self.model, plan = model, model.plan
        self._ngrams = plan.meta_model.operators(NgramMixer)
        for gpu in model.runtime.gpus.values():
            # An n-gram layer waits until the host has seen the last step's tokens.
            gpu.sleeps = not self._ngrams
        # Only the first device learns a token that the step before is still sampling.
        self.routes_by_ids_later = any(
            getattr(block, "is_hash", False) and block.kernels is not model.kernels
            for block in plan.meta_model.operators(MoEBlock)
        )
        self._on_gpus = all(stage.kernels in model.runtime.gpus.values() for stage in model.stages)
        takes_rows = all(mixer.verifies_drafts for mixer in plan.meta_model.operators(Mixer))
        self.short_sizes = short_step_sizes(plan.chunk_tokens * (self._on_gpus and takes_rows))
        self.feed = Feed(model, max([plan.rows, *self.short_sizes]))
        self._stages = Stages(model, decode_starts(model))
        self.captured = CapturedSteps(model, self.feed, self._stages)
        last_layer = plan.meta_model.config.num_hidden_layers
        with_layers = (s for s in model.stages if s.units[0] <= last_layer and s.units[-1] > 0)
        # How many steps of prompts can run at once.
        self.depth = max(1, len({stage.kernels for stage in with_layers}))
        self._pipeline = Pipeline(model.stages) if self.depth > 1 else None

    @property
    def overlaps(self) -> bool:
        """Whether launching a decode step returns before the step is done."""
        return bool(self.captured.graphs) and self._on_gpus and not self.routes_by_ids_later

    @property
    def streams_experts(self) -> bool:
        """Whether each step of a prompt brings experts over PCIe or from disk."""
        homes = self.model.plan.homes.items()
        return any(h.uses_disk if name == "cpu" else not h.all_in_vram for name, h in homes)

    @property
    def most_unpaused_tokens(self) -> int | None:
        """A longer step may pause between layers. None if none needs to, or can."""
        pauses = self.streams_experts and len(self.model.stages) == 1
        return _MOST_UNPAUSED_TOKENS if pauses else None

    def pipelines(self, step: Step) -> bool:
        """Whether the step should start a pipeline, so that others can follow it."""
        return bool(self._pipeline) and not (step.is_decode or self.captured.bucket_for(step))

    @torch.inference_mode()
    def launch(self, step: Step, pipelined: bool = False) -> Launched:
        """Starts the step. Steps that run together must all be pipelined, or none of them."""
        if pipelined and self._pipeline:
            packed = self.feed.pack(step.chunks)
            done = self._pipeline.submit(partial(self._run_pipelined, step, packed))
            return Launched(lambda: done.result)
        if step.may_pause:
            chunks = detach_from_snapshots(self.model.plan, step.chunks)
            return LaunchedByLayers(self._run_by_layers(step, self.feed.pack(chunks)))
        if size := self.captured.bucket_for(step):
            forward = partial(self._replay, step, self.captured.start(step, size))
        else:
            forward = partial(self._run_eagerly, step, self.feed.begin(step.chunks, 0, False))
        if not self._ngrams:
            return Launched(partial(self._draw, step, forward()))

        def resume() -> Result:
            for layer in self._ngrams:
                fetch_ngrams(layer, step.chunks, size - step.tokens if size else 0)
            return self._draw(step, forward())

        return Launched(resume)

    def rest(self) -> None:
        """Lets the threads that serve the GPU sleep until the next step."""
        if self.feed.mtp:
            self.feed.mtp.wait()
        for hybrid in self.feed.hybrids.values():
            hybrid.rest()

    def _replay(self, step: Step, finish: Callable[[], torch.Tensor]) -> torch.Tensor:
        return finish() if step.is_decode else self._head(step, finish())

    def _run_eagerly(self, step: Step, packed: Packed) -> torch.Tensor:
        batch = self.feed.batch(packed)
        self.feed.fill_awaited_tokens(batch)
        return self._logits(step, batch, self.captured.run_trunk(batch))

    def _run_by_layers(self, step: Step, packed: Packed) -> Generator[None, None, Result]:
        [stage], trunk = self.model.stages, self.model.trunk
        *early, last_layer, norm, _ = stage.units
        self.feed.upload(packed, replayed=False)
        for layer in self._ngrams:
            fetch_ngrams(layer, step.chunks)
        batch = self.feed.batch(packed)
        x = batch.token_ids
        for units in (*(range(unit, unit + 1) for unit in early), range(last_layer, norm + 1)):
            if units.start > 1:
                # A step that runs during the pause needs the pool.
                with self.model.runtime.cpu.long_job:
                    pass
                yield
            if self.feed.uploaded is not packed:
                self.feed.upload(packed, replayed=False, resumed=True)
            x = trunk.run(units, batch, x)
        return self._draw(step, self._logits(step, batch, x))

    def _run_pipelined(self, step: Step, packed: Packed, stage: Stage, x: Any) -> Any:
        """The input of the next stage or, from the last, the samples."""
        self.feed.inputs[stage.kernels].upload(packed)
        batch = self.feed.batch(packed, stage.kernels)
        for layer in self._ngrams:
            if layer.layer_idx + 1 in stage.units:
                fetch_ngrams(layer, step.chunks)
        if hybrid := self.feed.hybrids.get(stage.kernels):
            hybrid.begin_step(replayed=False, tokens=step.tokens)
        x = self._stages.run(stage, batch, batch.token_ids if x is None else x)
        if not self._stages.is_last(stage):
            return x
        _, read = draw_step(step, self._logits(step, batch, x), stage.kernels)
        return self._checked(read())

    def _logits(self, step: Step, batch: Batch, hidden: torch.Tensor) -> torch.Tensor:
        if mtp := self.feed.mtp:
            hidden = mtp.follow(step, batch, hidden, mtp.model_states(hidden))
        return self._head(step, hidden)

    def _head(self, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of the chunks that sample, from the rows of all that want any."""
        parts = hidden.split([chunk.logits for chunk in step.chunks])
        for chunk, rows in zip(step.chunks, parts, strict=True):
            if chunk.logits > chunk.samples:
                score_prompt(self.model.head, chunk, rows[: chunk.logits - chunk.samples])
        last = [rows[-1:] for chunk, rows in zip(step.chunks, parts, strict=True) if chunk.samples]
        return self.model.head(torch.cat(last)) if last else hidden[:0]

    def _draw(self, step: Step, logits: torch.Tensor) -> Result:
        tokens, read = draw_step(step, logits, self.model.kernels)
        self.feed.sampled[: len(tokens)].copy_(tokens)
        if self.feed.mtp:
            self.feed.mtp.draft(step)
        return lambda: self._checked(read())

    def _checked(self, samples: list[Sample]) -> list[Sample]:
        for hybrid in self.feed.hybrids.values():
            hybrid.check()
        return samples
