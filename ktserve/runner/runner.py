"""Runs steps on the loaded model."""

import timeit
from collections.abc import Generator
from functools import partial
from typing import Any

import torch

from ktserve.errors import one_line
from ktserve.kernels.batch import Batch
from ktserve.kernels.sizes import HEAD_ROWS, MOST_CAPTURED_TOKENS, short_step_sizes
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.logs import Progress, log
from ktserve.operators import MoEBlock, NgramMixer
from ktserve.operators.base import Mixer
from ktserve.runner.draws import Result, draw_step, score_prompt
from ktserve.runner.graphs import DecodeGraphs, bucket_sizes
from ktserve.runner.images import ImageInputs, has_image_tokens, start_images
from ktserve.runner.inputs import InputBuffer, Packed, pack, single_token_rows
from ktserve.runner.launched import Launched, LaunchedByLayers
from ktserve.runner.mtp import rows_for_logits
from ktserve.runner.ngrams import fetch_ngrams
from ktserve.runner.pipeline import Pipeline
from ktserve.runner.selftest import check_kernels
from ktserve.runner.shared_selections import SharedSelections
from ktserve.runner.snapshots import detach_from_snapshots
from ktserve.runner.speculation import make_head_runner
from ktserve.runner.trials import blank_step, largest_step
from ktserve.scheduler.requests import Sampling
from ktserve.scheduler.sequence import Chunk, Sample, Step
from ktserve.scheduler.short_steps import ShortSteps

# A step captured on the CPU keeps all its activations, and larger batches hide Python's cost.
MOST_CAPTURED_ON_CPU = 8
# Between them these reach every tile size.
_WARM_UP_LENGTHS = (8, 12, 24, 100, 600)
# Open streams ride in a step this short. N-gram layers need it to exceed MOST_CAPTURED_TOKENS.
_MOST_UNPAUSED_TOKENS = 2048


class Runner:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        plan, runtime = model.plan, model.runtime
        self._gpus = list(runtime.gpus.values())
        self._hybrids = {runtime.kernels(name): each for name, each in runtime.hybrids.items()}
        self._windows = sorted(plan.pool_pages)
        self._ngrams = plan.meta_model.operators(NgramMixer)
        # Only the first device learns a token that the step before is still sampling.
        self._routes_by_ids_later = any(
            getattr(block, "is_hash", False) and block.kernels is not model.kernels
            for block in plan.meta_model.operators(MoEBlock)
        )
        self._on_gpus = all(stage.kernels in self._gpus for stage in model.stages)
        takes_rows = all(mixer.verifies_drafts for mixer in plan.meta_model.operators(Mixer))
        self._short_sizes = short_step_sizes(plan.chunk_tokens * (self._on_gpus and takes_rows))
        rows = max([plan.rows, *self._short_sizes])
        sizes = (self._windows, plan.chunk_tokens, rows, plan.context_tokens)
        devices = {model.kernels, *(stage.kernels for stage in model.stages)}
        self._inputs = {kernels: InputBuffer(kernels.device, *sizes) for kernels in devices}
        # The last step's tokens, and then an MTP head's guesses.
        self._sampled = model.kernels.zeros((plan.rows + plan.draft_rows**2,), torch.int32)
        self.images: ImageInputs | None = None  # Until `prepare` has started a tower.
        self._selections = SharedSelections(model)
        self._graphs: DecodeGraphs | None = None
        # These end before the head, as few of their rows need logits.
        self._short_graphs: DecodeGraphs | None = None
        self.short_steps: ShortSteps | None = None
        self._has_outgrown_graphs = False
        self._uploaded: Packed | None = None
        self.mtp = make_head_runner(model, self._pack, self._inputs[model.kernels], self._sampled)
        # Where each graph leaves the MTP head's, by whether it only decodes and by its size.
        self._final_states: dict[tuple[bool, int], torch.Tensor] = {}
        last_layer = plan.meta_model.config.num_hidden_layers
        with_layers = (s for s in model.stages if s.units[0] <= last_layer and s.units[-1] > 0)
        # How many steps of prompts can run at once.
        self.depth = max(1, len({stage.kernels for stage in with_layers}))
        self._pipeline = Pipeline(model.stages) if self.depth > 1 else None

    @property
    def overlaps(self) -> bool:
        """Whether launching a decode step returns before the step is done."""
        return bool(self._graphs) and self._on_gpus and not self._routes_by_ids_later

    @property
    def streams_experts(self) -> bool:
        """Whether each step of a prompt brings experts over PCIe or from disk."""
        homes = self._model.plan.homes.items()
        return any(h.uses_disk if name == "cpu" else not h.all_in_vram for name, h in homes)

    @property
    def most_unpaused_tokens(self) -> int | None:
        """A longer step may pause between layers. None if none needs to, or can."""
        pauses = self.streams_experts and len(self._model.stages) == 1
        return _MOST_UNPAUSED_TOKENS if pauses else None

    @torch.inference_mode()
    def prepare(self, progress: Progress) -> None:
        """Runs each kind of step once, so that no request waits for a compiler, and captures."""
        # First, so that what its libraries keep in VRAM is there when the largest step is tried.
        self.images = start_images(self._model, progress)
        self._warm_up(progress)
        if self._routes_by_ids_later and self._gpus:
            log.info("Overlap scheduling is off, as a later device's layers route by token id")
        if self._gpus and not self._model.plan.settings.use_cuda_graph:
            log.info("CUDA graphs are off: decode runs eagerly, which is slower")
        elif self._model.stages:
            self._capture_decode_steps(progress)
        if self.mtp:
            self.mtp.prepare(self._graphs.sizes if self._graphs else [])
        if self._gpus:
            self._try_largest_step(progress)
        for hybrid in self._hybrids.values():
            hybrid.spare.is_usable = True
        self.rest()

    def _warm_up(self, progress: Progress) -> None:
        plan = self._model.plan
        longest = min(plan.chunk_tokens, plan.context_tokens)
        lengths = [1, min(2, longest)]
        if self._gpus:
            lengths += [length for length in _WARM_UP_LENGTHS if length <= longest]
        steps = [blank_step(plan, [length]) for length in lengths]
        with_extras = Sampling(logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
        scored = min(HEAD_ROWS if self._gpus else 2, longest)
        steps.append(blank_step(plan, [scored], with_extras))
        # An image's tokens may have an attention kernel of their own.
        if self.images and plan.images and plan.images.gpu_tokens and longest > 1:
            steps.append(blank_step(plan, [2], images=[self.images.blank_image()]))
        progress.begin("compiling kernels" if self._gpus else "warming up", len(steps))
        for step in steps:
            self._try(step)
            progress.advance()
        check_kernels(self._model, progress)

    def _capture_decode_steps(self, progress: Progress) -> None:
        plan, config = self._model.plan, self._model.plan.meta_model.config
        most = min(MOST_CAPTURED_TOKENS if self._gpus else MOST_CAPTURED_ON_CPU, plan.rows)
        sizes, short = bucket_sizes(most), self._short_sizes
        progress.begin("capturing decode steps", len(short) + len(sizes))
        # Largest first, so that the others reuse its memory.
        run = partial(self._run_captured, is_decode=False)
        graphs = DecodeGraphs(self._model, self._selections, short, run, config.hidden_size)
        short_graphs = graphs if short and self._capture(graphs, False, progress) else None
        run = partial(self._run_captured, is_decode=True)
        graphs = DecodeGraphs(self._model, self._selections, sizes, run, config.vocab_size)
        self._graphs = graphs if self._capture(graphs, True, progress) else None
        if short_graphs:
            self._short_graphs, self.short_steps = short_graphs, ShortSteps(short[-1])
            self._time_short_steps(short[-1])

    def _capture(self, graphs: DecodeGraphs, is_decode: bool, progress: Progress) -> bool:
        plan, stages = self._model.plan, self._model.stages
        for size in reversed(graphs.sizes):
            # Padding needs no state slots, and few experts.
            chunks = blank_step(plan, [1]).chunks
            # Eagerly first, as every kernel must be loaded before one of them spins.
            if any(hybrid.handoff for hybrid in self._hybrids.values()):
                self._run_padded(chunks, size, is_decode)
            packed = self._begin(chunks, size - 1, replayed=True)
            try:
                graphs.capture([self._inputs[stage.kernels].batch(packed) for stage in stages])
            except RuntimeError as error:
                kind = "Decode" if is_decode else "A short prompt"
                log.warning("%s runs eagerly, as capturing it failed: %s", kind, one_line(error))
                return False
            progress.advance()
        return True

    def _run_padded(self, chunks: list[Chunk], size: int, with_head: bool) -> None:
        packed = self._begin(chunks, size - len(chunks), replayed=False)
        hidden = self._model.trunk(self._inputs[self._model.kernels].batch(packed))
        (self._model.head(hidden) if with_head else hidden)[0, 0].item()

    def _time_short_steps(self, most: int) -> None:
        """Where each step pays for its experts, a prompt is better off whole."""
        plan = self._model.plan
        if self.streams_experts or most >= plan.context_tokens:
            return
        replayed, eager = (
            min(timeit.repeat(partial(self._try, blank_step(plan, [tokens])), number=1, repeat=2))
            for tokens in (most, most + 1)
        )
        self.short_steps = ShortSteps(most, max(1, int(eager / replayed)))
        log.debug("%d tokens take %.1f ms replayed, %.1f eager", most, 1e3 * replayed, 1e3 * eager)

    def _try_largest_step(self, progress: Progress) -> None:
        """Once graphs have taken their memory, so that a GPU with too little runs out now."""
        progress.begin("trying the largest step")
        step = largest_step(self._model.plan)
        self._try(step, self.pipelines(step))

    def _try(self, step: Step, pipelined: bool = False) -> None:
        """Its result is not wanted, so a GPU leaves out the experts that are on disk."""
        streamers = [hybrid.streamer for hybrid in self._hybrids.values() if hybrid.streamer]
        for streamer in streamers:
            streamer.reads_disk = False
        if self.images:
            self.images.encode(step.chunks, make_room=lambda: None)
        self.launch(step, pipelined)()
        for streamer in streamers:
            streamer.reads_disk = True

    def pipelines(self, step: Step) -> bool:
        """Whether the step should start a pipeline, so that others can follow it."""
        return self._pipeline is not None and not (step.is_decode or self._bucket_for(step))

    @torch.inference_mode()
    def launch(self, step: Step, pipelined: bool = False) -> Launched:
        """Starts the step. Steps that run together must all be pipelined, or none of them."""
        if pipelined and self._pipeline:
            packed = self._pack(step.chunks)
            done = self._pipeline.submit(partial(self._run_pipelined, step, packed))
            return Launched(lambda: done.result)
        if step.may_pause:
            chunks = detach_from_snapshots(self._model.plan, step.chunks)
            return LaunchedByLayers(self._run_by_layers(step, self._pack(chunks)))
        size = self._bucket_for(step)
        padding = size - step.tokens if size else 0
        packed = self._begin(step.chunks, padding, replayed=size is not None)
        forward = partial(self._forward, step, packed, size)
        if not self._ngrams:
            return Launched(partial(self._draw, step, forward()))

        def resume() -> Result:
            for layer in self._ngrams:
                fetch_ngrams(layer, step.chunks, padding)
            return self._draw(step, forward())

        return Launched(resume)

    def _run_by_layers(self, step: Step, packed: Packed) -> Generator[None, None, Result]:
        [stage], trunk = self._model.stages, self._model.trunk
        *early, last_layer, norm, _ = stage.units
        for layer in self._ngrams:
            fetch_ngrams(layer, step.chunks)
        batch = self._inputs[stage.kernels].batch(packed)
        x = batch.token_ids
        for units in (*(range(unit, unit + 1) for unit in early), range(last_layer, norm + 1)):
            if units.start > 1:
                yield
            if self._uploaded is not packed:
                self._upload(packed, replayed=False)
            x = trunk.run(units, batch, x)
        return self._draw(step, self._logits(step, batch, x))

    def _forward(self, step: Step, packed: Packed, size: int | None) -> torch.Tensor:
        """The logits of the chunks that sample."""
        if self._graphs and size and step.is_decode:
            logits = self._graphs.replay(size)[: len(step.chunks)]
            if self.mtp:
                self.mtp.keep(step.chunks, self._final_states[True, size])
            return logits
        inputs = self._inputs[self._model.kernels]
        if self._short_graphs and size:
            hidden = self._short_graphs.replay(size)[: step.tokens]
            if not self.mtp:
                return self._head(step, rows_for_logits(step, hidden))
            inputs.upload(packed := self._pack(step.chunks))
            states = self._final_states[False, size][: step.tokens]
            return self._head(step, self.mtp.follow(step, inputs.batch(packed), hidden, states))
        batch = inputs.batch(packed)
        self._fill_awaited_tokens(batch)
        return self._logits(step, batch, self._model.trunk(batch))

    def _draw(self, step: Step, logits: torch.Tensor) -> Result:
        tokens, read = draw_step(step, logits, self._model.kernels)
        self._sampled[: len(tokens)].copy_(tokens)
        if self.mtp:
            self.mtp.draft(step)
        return lambda: self._checked(read())

    def rest(self) -> None:
        """Lets the threads that serve the GPU sleep until the next step."""
        if self.mtp:
            self.mtp.wait()
        for hybrid in self._hybrids.values():
            hybrid.rest()

    def _bucket_for(self, step: Step) -> int | None:
        if not self._graphs or has_image_tokens(step.chunks):
            return None
        if not step.is_decode:
            spans = (range(chunk.start, chunk.end) for chunk in step.chunks)
            if self._short_graphs and self.short_steps and self.short_steps.holds(spans):
                return self._short_graphs.bucket_for(step.tokens)
            return None
        size = self._graphs.bucket_for(len(step.chunks))
        if size is None and self._gpus and not self._has_outgrown_graphs:
            self._has_outgrown_graphs = True
            log.warning(
                "A step of %d streams is too large for a CUDA graph, which holds %d: such steps "
                "run eagerly, which is slower",
                *(len(step.chunks), MOST_CAPTURED_TOKENS),
            )
        return size

    def _pack(self, chunks: list[Chunk], padding: int = 0, as_rows: bool = False) -> Packed:
        if self.mtp:  # It needs every token's final state.
            chunks = [chunk._replace(logits=chunk.end - chunk.start) for chunk in chunks]
        packed = pack(single_token_rows(chunks) if as_rows else chunks, self._windows, padding)
        return self.images.add_to(packed, chunks) if self.images else packed

    def _begin(self, chunks: list[Chunk], padding: int, replayed: bool) -> Packed:
        self._upload(packed := self._pack(chunks, padding, as_rows=replayed), replayed)
        return packed

    def _upload(self, packed: Packed, replayed: bool) -> None:
        self._uploaded = packed
        if self.mtp and not replayed:
            self.mtp.wait()
        for inputs in self._inputs.values():
            inputs.upload(packed)
        for hybrid in self._hybrids.values():
            hybrid.begin_step(replayed, sum(map(len, packed.spans)))

    def _run_stage(self, stage: Stage, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """All of it but the head."""
        units = stage.units[:-1] if stage is self._model.stages[-1] else stage.units
        # Nothing is left after the last layer if no logits are wanted.
        if not len(x):
            return x
        x = self._model.trunk.run(units, batch, self._selections.unpack(stage, batch, x))
        return self._selections.pack(stage, batch, x)

    def _run_captured(
        self, stage: Stage, batch: Batch, x: torch.Tensor, is_decode: bool
    ) -> torch.Tensor:
        if stage is self._model.stages[0]:
            self._fill_awaited_tokens(batch)
        x = self._run_stage(stage, batch, x)
        if stage is not self._model.stages[-1]:
            return x
        if self.mtp:
            self._final_states[is_decode, len(x)] = self.mtp.model_states(x)
        return self._model.head(x) if is_decode else x

    def _run_pipelined(self, step: Step, packed: Packed, stage: Stage, x: Any) -> Any:
        """The input of the next stage or, from the last, the samples."""
        inputs = self._inputs[stage.kernels]
        inputs.upload(packed)
        batch = inputs.batch(packed)
        for layer in self._ngrams:
            if layer.layer_idx + 1 in stage.units:
                fetch_ngrams(layer, step.chunks)
        if hybrid := self._hybrids.get(stage.kernels):
            hybrid.begin_step(replayed=False, tokens=step.tokens)
        x = self._run_stage(stage, batch, batch.token_ids if x is None else x)
        if stage is not self._model.stages[-1]:
            return x
        _, read = draw_step(step, self._logits(step, batch, x), stage.kernels)
        return self._checked(read())

    def _fill_awaited_tokens(self, batch: Batch) -> None:
        for gpu in self._gpus:
            if gpu is self._model.kernels:
                gpu.fill_awaited_tokens(batch.token_ids, self._sampled)

    def _logits(self, step: Step, batch: Batch, hidden: torch.Tensor) -> torch.Tensor:
        if self.mtp:
            hidden = self.mtp.follow(step, batch, hidden, self.mtp.model_states(hidden))
        return self._head(step, hidden)

    def _head(self, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of the chunks that sample, from the rows of all that want any."""
        parts = hidden.split([chunk.logits for chunk in step.chunks])
        for chunk, rows in zip(step.chunks, parts, strict=True):
            if chunk.logits > chunk.samples:
                score_prompt(self._model.head, chunk, rows[: chunk.logits - chunk.samples])
        last = [rows[-1:] for chunk, rows in zip(step.chunks, parts, strict=True) if chunk.samples]
        return self._model.head(torch.cat(last)) if last else hidden[:0]

    def _checked(self, samples: list[Sample]) -> list[Sample]:
        for hybrid in self._hybrids.values():
            hybrid.check()
        return samples
