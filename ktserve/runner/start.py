"""Runs each kind of step once, so that no request waits for a compiler or runs out of memory."""

import itertools
import timeit
from functools import partial

import torch

from ktserve.kernels.sizes import HEAD_ROWS, MOST_CAPTURED_TOKENS
from ktserve.logs import Progress, log
from ktserve.runner.images import start_images
from ktserve.runner.prompt_graphs import possible_sizes
from ktserve.runner.runner import Runner
from ktserve.runner.selftest import check_kernels
from ktserve.runner.trials import blank_step, largest_step
from ktserve.scheduler.requests import Sampling
from ktserve.scheduler.sequence import Step
from ktserve.scheduler.short_steps import ShortSteps

# Between them these reach every tile size.
_WARM_UP_LENGTHS = (8, 12, 24, 100, 600)


@torch.inference_mode()
def prepare(runner: Runner, progress: Progress) -> None:
    model, feed, captured = runner.model, runner.feed, runner.captured
    has_gpus = bool(model.runtime.gpus)
    # First, so that what its libraries keep in VRAM is there when the largest step is tried.
    feed.images = start_images(model, progress)
    _warm_up(runner, progress)
    if runner.routes_by_ids_later and has_gpus:
        log.info("Overlap scheduling is off, as a later device's layers route by token id")
    if has_gpus and not model.plan.settings.use_cuda_graph:
        log.info("CUDA graphs are off: decode runs eagerly, which is slower")
    elif model.stages:
        captured.capture(runner.short_sizes, progress)
        _capture_prompts(runner)
        _time_short_steps(runner)
    if feed.mtp:
        feed.mtp.prepare(captured.graphs.sizes if captured.graphs else [])
    if has_gpus:
        _try_largest_step(runner, progress)
    for hybrid in feed.hybrids.values():
        hybrid.spare.is_usable = True
    runner.rest()


def _warm_up(runner: Runner, progress: Progress) -> None:
    plan, images, has_gpus = runner.model.plan, runner.feed.images, bool(runner.model.runtime.gpus)
    longest = min(plan.chunk_tokens, plan.context_tokens)
    lengths = [1, min(2, longest)]
    if has_gpus:
        lengths += [length for length in _WARM_UP_LENGTHS if length <= longest]
    steps = [blank_step(plan, [length]) for length in lengths]
    with_extras = Sampling(logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
    scored = min(HEAD_ROWS if has_gpus else 2, longest)
    steps.append(blank_step(plan, [scored], with_extras))
    # An image's tokens may have an attention kernel of their own.
    if images and plan.images and plan.images.gpu_tokens and longest > 1:
        steps.append(blank_step(plan, [2], images=[images.blank_image()]))
    progress.begin("compiling kernels" if has_gpus else "warming up", len(steps))
    for step in steps:
        _try(runner, step)
        progress.advance()
    check_kernels(runner.model, progress)


def _seconds(runner: Runner, tokens: int) -> float:
    step = blank_step(runner.model.plan, [tokens])
    return min(timeit.repeat(partial(_try, runner, step), number=1, repeat=2))


def _capture_prompts(runner: Runner) -> None:
    """On a slower GPU, padding may cost more than Python does. Then only short sizes are kept."""
    if runner.streams_experts or not (sizes := possible_sizes(runner.model)):
        return
    if not (graphs := runner.captured.capture_prompts(sizes)):
        return
    for size, shorter in itertools.pairwise([*reversed(sizes), MOST_CAPTURED_TOKENS]):
        replayed, graphs.most_tokens = _seconds(runner, size), shorter
        if replayed < _seconds(runner, shorter + 1):
            graphs.most_tokens = size
            log.debug("Steps of up to %d tokens replay piecewise graphs", size)
            return
    runner.captured.prompt_graphs = None


def _time_short_steps(runner: Runner) -> None:
    """Where each step pays for its experts, a prompt is better off whole."""
    plan, most = runner.model.plan, max(runner.short_sizes, default=0)
    if not runner.captured.short_steps or runner.streams_experts or most >= plan.context_tokens:
        return
    replayed, eager = _seconds(runner, most), _seconds(runner, most + 1)
    runner.captured.short_steps = ShortSteps(most, max(1, int(eager / replayed)))
    log.debug("%d tokens take %.1f ms replayed, %.1f eager", most, 1e3 * replayed, 1e3 * eager)


def _try_largest_step(runner: Runner, progress: Progress) -> None:
    """Once graphs have taken their memory, so that a GPU with too little runs out now."""
    progress.begin("trying the largest step")
    step = largest_step(runner.model.plan)
    _try(runner, step, runner.pipelines(step))


def _try(runner: Runner, step: Step, pipelined: bool = False) -> None:
    """Its result is not wanted, so a GPU leaves out the experts that are on disk."""
    streamers = [hybrid.streamer for hybrid in runner.feed.hybrids.values() if hybrid.streamer]
    for streamer in streamers:
        streamer.reads_disk = False
    if runner.feed.images:
        runner.feed.images.encode(step.chunks, make_room=lambda: None)
    runner.launch(step, pipelined)()
    for streamer in streamers:
        streamer.reads_disk = True
