"""The steps that are replayed: decode, and short prompts."""

from collections.abc import Callable
from functools import partial

import torch

from ktserve.errors import one_line
from ktserve.kernels.batch import Batch
from ktserve.kernels.sizes import MOST_CAPTURED_TOKENS
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.logs import Progress, log
from ktserve.runner.feed import Feed
from ktserve.runner.graphs import DecodeGraphs, bucket_sizes
from ktserve.runner.images import has_image_tokens
from ktserve.runner.mtp import rows_for_logits
from ktserve.runner.prompt_graphs import PromptGraphs
from ktserve.runner.stages import Stages
from ktserve.runner.trials import blank_step
from ktserve.scheduler.sequence import Chunk, Step
from ktserve.scheduler.short_steps import ShortSteps

# A step captured on the CPU keeps all its activations, and larger batches hide Python's cost.
_MOST_CAPTURED_ON_CPU = 8


class CapturedSteps:
    def __init__(self, model: LoadedModel, feed: Feed, stages: Stages) -> None:
        self._model, self._feed, self._stages = model, feed, stages
        self.graphs: DecodeGraphs | None = None
        # These end before the head, as few of their rows need logits.
        self._short_graphs: DecodeGraphs | None = None
        self.short_steps: ShortSteps | None = None
        self.prompt_graphs: PromptGraphs | None = None
        self._has_outgrown_graphs = False
        # Where each graph leaves the MTP head's, by whether it only decodes and by its size.
        self._final_states: dict[tuple[bool, int], torch.Tensor] = {}

    def capture(self, short_sizes: range, progress: Progress) -> None:
        most = MOST_CAPTURED_TOKENS if self._model.runtime.gpus else _MOST_CAPTURED_ON_CPU
        sizes = bucket_sizes(min(most, self._model.plan.rows))
        progress.begin("capturing decode steps", len(short_sizes) + len(sizes))
        if short_sizes:
            self._short_graphs = self._capture(list(short_sizes), False, progress)
            self.short_steps = ShortSteps(short_sizes[-1]) if self._short_graphs else None
        self.graphs = self._capture(sizes, True, progress)

    def capture_prompts(self, sizes: list[int]) -> PromptGraphs | None:
        model, feed = self._model, self._feed
        [gpu] = (gpu for gpu in model.runtime.gpus.values() if gpu is model.kernels)
        trial = feed.batch(feed.begin(blank_step(model.plan, [2]).chunks, 0, replayed=False))
        try:
            self.prompt_graphs = PromptGraphs(model, gpu, sizes, trial)
        # A rule's own operator may read what only a real batch has.
        except (RuntimeError, AttributeError, TypeError) as error:
            log.warning("Prompts run eagerly, as capturing them failed: %s", one_line(error))
        return self.prompt_graphs

    def run_trunk(self, batch: Batch) -> torch.Tensor:
        """For a step that no whole graph holds."""
        graphs = self.prompt_graphs
        if graphs and batch.tokens <= graphs.most_tokens and not batch.images:
            return graphs.run(batch)
        return self._model.trunk(batch)

    def _capture(
        self, sizes: list[int], is_decode: bool, progress: Progress
    ) -> DecodeGraphs | None:
        feed, config = self._feed, self._model.plan.meta_model.config
        run = partial(self._run_captured, is_decode=is_decode)
        width = config.vocab_size if is_decode else config.hidden_size
        graphs = DecodeGraphs(self._model, self._stages, sizes, run, width)
        # Largest first, so that the others reuse its memory.
        for size in reversed(sizes):
            # Padding needs no state slots, and few experts.
            chunks = blank_step(self._model.plan, [1]).chunks
            # Eagerly first, as every kernel must be loaded before one of them spins.
            if any(hybrid.handoff for hybrid in feed.hybrids.values()):
                self._run_padded(chunks, size, is_decode)
            packed = feed.begin(chunks, size - 1, replayed=True)
            try:
                graphs.capture([feed.batch(packed, stage.kernels) for stage in self._stages.cut])
            except RuntimeError as error:
                kind = "Decode" if is_decode else "A short prompt"
                log.warning("%s runs eagerly, as capturing it failed: %s", kind, one_line(error))
                return None
            progress.advance()
        return graphs

    def _run_padded(self, chunks: list[Chunk], size: int, with_head: bool) -> None:
        packed = self._feed.begin(chunks, size - len(chunks), replayed=False)
        hidden = self._model.trunk(self._feed.batch(packed))
        (self._model.head(hidden) if with_head else hidden)[0, 0].item()

    def _run_captured(
        self, stage: Stage, batch: Batch, x: torch.Tensor, is_decode: bool
    ) -> torch.Tensor:
        if 0 in stage.units:
            self._feed.fill_awaited_tokens(batch)
        x = self._stages.run(stage, batch, x)
        if not self._stages.is_last(stage):
            return x
        if mtp := self._feed.mtp:
            self._final_states[is_decode, len(x)] = mtp.model_states(x)
        return self._model.head(x) if is_decode else x

    def bucket_for(self, step: Step) -> int | None:
        """The size of the graph that holds the step, if one does."""
        if not self.graphs or has_image_tokens(step.chunks):
            return None
        if not step.is_decode:
            spans = (range(chunk.start, chunk.end) for chunk in step.chunks)
            if self._short_graphs and self.short_steps and self.short_steps.holds(spans):
                return self._short_graphs.bucket_for(step.tokens)
            return None
        size = self.graphs.bucket_for(len(step.chunks))
        if size is None and self._model.runtime.gpus and not self._has_outgrown_graphs:
            self._has_outgrown_graphs = True
            log.warning(
                "A step of %d streams is too large for a CUDA graph, which holds %d: such steps "
                "run eagerly, which is slower",
                *(len(step.chunks), MOST_CAPTURED_TOKENS),
            )
        return size

    def start(self, step: Step, size: int) -> Callable[[], torch.Tensor]:
        """Replays the layers that need no n-gram rows, and returns what replays the rest.

        That gives a decode step's logits, or else the trunk's rows that the step wants logits of.
        """
        graphs = self.graphs if step.is_decode else self._short_graphs
        assert graphs
        self._feed.begin(step.chunks, size - step.tokens, replayed=True)
        return partial(self._finish, step, size, graphs.start(size))

    def _finish(self, step: Step, size: int, replay: Callable[[], torch.Tensor]) -> torch.Tensor:
        out, feed = replay()[: step.tokens], self._feed
        if not feed.mtp:
            return out if step.is_decode else rows_for_logits(step, out)
        states = self._final_states[step.is_decode, size]
        if step.is_decode:
            feed.mtp.keep(step.chunks, states)
            return out
        feed.inputs[self._model.kernels].upload(packed := feed.pack(step.chunks))
        return feed.mtp.follow(step, feed.batch(packed), out, states[: step.tokens])
