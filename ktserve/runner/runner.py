"""Runs steps on the loaded model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ktserve.errors import one_line
from ktserve.kernels.batch import Batch
from ktserve.kernels.sizes import HEAD_ROWS, MOST_CAPTURED_TOKENS
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.logs import Progress, log
from ktserve.operators import MoEBlock, NgramMixer
from ktserve.runner.draws import Result, draw_step, score_prompt
from ktserve.runner.graphs import DecodeGraphs, bucket_sizes
from ktserve.runner.images import ImageInputs, has_image_tokens, start_images
from ktserve.runner.inputs import InputBuffer, Packed, pack
from ktserve.runner.ngrams import fetch_ngrams
from ktserve.runner.pipeline import Pipeline
from ktserve.runner.selftest import check_kernels
from ktserve.runner.shared_selections import SharedSelections
from ktserve.runner.speculation import make_head_runner
from ktserve.runner.trials import blank_step, largest_step
from ktserve.scheduler.requests import Sampling
from ktserve.scheduler.sequence import Chunk, Sample, Step

# A step captured on the CPU keeps all its activations, and larger batches hide Python's cost.
MOST_CAPTURED_ON_CPU = 8
# Between them these reach every tile size.
_WARM_UP_LENGTHS = (12, 24, 100, 600)


class Launched:
    """A step whose forward pass is queued, unless that needs the last step's tokens on the host.

    Its draw does need them, for penalties and grammars. So `resume` queues the rest once the
    scheduler has finished that step, and before the next one is launched.
    """

    def __init__(self, rest: Callable[[], Result]) -> None:
        self._rest = rest
        self._result: Result | None = None

    @torch.inference_mode()
    def resume(self) -> Result:
        self._result = self._result or self._rest()
        return self._result

    def __call__(self) -> list[Sample]:
        """Waits for its samples."""
        return (self._result or self.resume())()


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
        sizes = (self._windows, plan.chunk_tokens, plan.rows, plan.context_tokens)
        devices = {model.kernels, *(stage.kernels for stage in model.stages)}
        self._inputs = {kernels: InputBuffer(kernels.device, *sizes) for kernels in devices}
        # The last step's tokens, and then an MTP head's guesses.
        self._sampled = model.kernels.zeros((plan.rows + plan.draft_rows**2,), torch.int32)
        self.images: ImageInputs | None = None  # Until `prepare` has started a tower.
        self._selections = SharedSelections(model)
        self._graphs: DecodeGraphs | None = None
        self._has_outgrown_graphs = False
        self.mtp = make_head_runner(model, self._pack, self._inputs[model.kernels], self._sampled)
        self._final_states: dict[int, torch.Tensor] = {}  # Where each graph leaves the MTP head's.
        last_layer = plan.meta_model.config.num_hidden_layers
        with_layers = (s for s in model.stages if s.units[0] <= last_layer and s.units[-1] > 0)
        # How many steps of prompts can run at once.
        self.depth = max(1, len({stage.kernels for stage in with_layers}))
        self._pipeline = Pipeline(model.stages) if self.depth > 1 else None

    @property
    def overlaps(self) -> bool:
        """Whether launching a decode step returns before the step is done."""
        on_gpus = all(stage.kernels in self._gpus for stage in self._model.stages)
        return bool(self._graphs) and on_gpus and not self._routes_by_ids_later

    @property
    def streams_experts(self) -> bool:
        """Whether each step of a prompt brings experts over PCIe or from disk."""
        homes = self._model.plan.homes.items()
        return any(h.uses_disk if name == "cpu" else not h.all_in_vram for name, h in homes)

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
        self.rest()

    def _warm_up(self, progress: Progress) -> None:
        plan = self._model.plan
        longest = min(plan.chunk_tokens, plan.context_tokens)
        lengths = [1, min(2, longest)]
        if self._gpus:
            lengths += [length for length in _WARM_UP_LENGTHS if length <= longest]
        steps = [blank_step(plan, [length]) for length in lengths]
        with_extras = Sampling(logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
        steps.append(blank_step(plan, [min(HEAD_ROWS, longest)], with_extras))
        # An image's tokens may have an attention kernel of their own.
        if self.images and plan.images and plan.images.gpu_tokens and longest > 1:
            steps.append(blank_step(plan, [2], images=[self.images.blank_image()]))
        progress.begin("compiling kernels" if self._gpus else "warming up", len(steps))
        for step in steps:
            self._try(step)
            progress.advance()
        check_kernels(self._model, progress)

    def _capture_decode_steps(self, progress: Progress) -> None:
        plan = self._model.plan
        most = min(MOST_CAPTURED_TOKENS if self._gpus else MOST_CAPTURED_ON_CPU, plan.rows)
        graphs = DecodeGraphs(self._model, self._selections, most, self._decode)
        sizes = bucket_sizes(most)
        progress.begin("capturing decode steps", len(sizes))
        # Largest first, so that the others reuse its memory.
        for size in reversed(sizes):
            step = blank_step(plan, [1] * size)
            if self._gpus:
                self.launch(step)()
            packed = self._begin(step.chunks, padding=0, replayed=True)
            packed = packed._replace(has_drafts=1 < size <= plan.draft_rows)
            try:
                graphs.capture([self._inputs[s.kernels].batch(packed) for s in self._model.stages])
            except RuntimeError as error:
                log.warning("Decode runs eagerly, as capturing it failed: %s", one_line(error))
                return
            progress.advance()
        self._graphs = graphs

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
        return self._pipeline is not None and not step.is_decode

    @torch.inference_mode()
    def launch(self, step: Step, pipelined: bool = False) -> Launched:
        """Starts the step. Steps that run together must all be pipelined, or none of them."""
        if pipelined and self._pipeline:
            packed = self._pack(step.chunks)
            done = self._pipeline.submit(partial(self._run_pipelined, step, packed))
            return Launched(lambda: done.result)
        size = self._bucket_for(step)
        padding = size - len(step.chunks) if size else 0
        packed = self._begin(step.chunks, padding, replayed=size is not None)
        forward = partial(self._forward, step, packed, size)
        if not self._ngrams:
            return Launched(partial(self._draw, step, forward()))

        def resume() -> Result:
            for layer in self._ngrams:
                fetch_ngrams(layer, step.chunks, padding)
            return self._draw(step, forward())

        return Launched(resume)

    def _forward(self, step: Step, packed: Packed, size: int | None) -> torch.Tensor:
        """The logits of the chunks that sample."""
        if self._graphs and size:
            logits = self._graphs.replay(size)[: len(step.chunks)]
            if self.mtp:
                self.mtp.keep(step.chunks, self._final_states[size])
            return logits
        batch = self._inputs[self._model.kernels].batch(packed)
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
        if not (self._graphs and step.is_decode) or has_image_tokens(step.chunks):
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

    def _pack(self, chunks: list[Chunk], padding: int = 0) -> Packed:
        if self.mtp:  # It needs every token's final state.
            chunks = [chunk._replace(logits=chunk.end - chunk.start) for chunk in chunks]
        packed = pack(chunks, self._windows, padding)
        return self.images.add_to(packed, chunks) if self.images else packed

    def _begin(self, chunks: list[Chunk], padding: int, replayed: bool) -> Packed:
        packed = self._pack(chunks, padding)
        if self.mtp and not replayed:
            self.mtp.wait()
        for inputs in self._inputs.values():
            inputs.upload(packed)
        for hybrid in self._hybrids.values():
            hybrid.begin_step(replayed=replayed)
        return packed

    def _run_stage(self, stage: Stage, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """All of it but the head."""
        units = stage.units[:-1] if stage is self._model.stages[-1] else stage.units
        # Nothing is left after the last layer if no logits are wanted.
        if not len(x):
            return x
        x = self._model.trunk.run(units, batch, self._selections.unpack(stage, batch, x))
        return self._selections.pack(stage, batch, x)

    def _decode(self, stage: Stage, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        if stage is self._model.stages[0]:
            self._fill_awaited_tokens(batch)
        x = self._run_stage(stage, batch, x)
        if stage is not self._model.stages[-1]:
            return x
        if self.mtp:
            self._final_states[len(x)] = self.mtp.model_states(x)
        return self._model.head(x)

    def _run_pipelined(self, step: Step, packed: Packed, stage: Stage, x: Any) -> Any:
        """The input of the next stage or, from the last, the samples."""
        inputs = self._inputs[stage.kernels]
        inputs.upload(packed)
        batch = inputs.batch(packed)
        for layer in self._ngrams:
            if layer.layer_idx + 1 in stage.units:
                fetch_ngrams(layer, step.chunks)
        if hybrid := self._hybrids.get(stage.kernels):
            hybrid.begin_step(replayed=False)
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
        """Those of the chunks that sample."""
        if self.mtp:
            hidden = self.mtp.follow(step, batch, hidden, self.mtp.model_states(hidden))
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
