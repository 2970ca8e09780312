"""Real kernels over freed windows, padded graphs and a pipeline of stages."""

import copy
import threading
from functools import partial

import pytest
import torch

from ktserve.chat.options import Options
from ktserve.chat.prompts import Prompt
from ktserve.kernels.references import relative_error
from ktserve.kvcache.sizes import SCRATCH
from ktserve.loading import loader
from ktserve.logs import Progress
from ktserve.operators.base import Mixer
from ktserve.runner import captured, runner, start
from ktserve.runner.graphs import bucket_sizes
from ktserve.runner.trials import blank_step
from tests import models
from tests.devices import HAS_GPU, needs_gpu, on_a_gpu
from tests.models import random_tokens
from tests.test_several_gpus import rule
from tests.watching import Watched, errors_against_transformers

DEVICES = ["cpu", *on_a_gpu("gpu")]
GREEDY = {"ignore_eos": True, "temperature": 0, "logprobs": 0}


def tiny(folder, family, **changes):
    """Every token uses every expert, so that rounding tips no tie in the router."""
    return models.write_tiny_safetensors(folder, family, top_k=5, **changes)


def assert_right(model, prompts, completions):
    for prompt, done in zip(prompts, completions, strict=True):
        tokens = prompt + done.tokens
        expected = model.logprobs(tokens)[range(len(prompt) - 1, len(tokens) - 1), done.tokens]
        got = torch.tensor([each.chosen for each in done.logprobs])
        torch.testing.assert_close(got, expected, atol=3e-2 if HAS_GPU else 5e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt-oss", "mixtral"])
def test_windows_reuse_their_pages(monkeypatch, tmp_path, family, device):
    model, prompts = tiny(tmp_path, family, sliding_window=21), [random_tokens(0, 400), [1] * 50]
    flags = {"max_batch_size": 2, "chunk_size": 40, "cache_lens": 640, "gpu_experts": 1}
    llm = Watched(monkeypatch, model, device, **flags).llm
    mixer = llm._engine.model.plan.meta_model.operators(Mixer)[0]
    assert len(mixer.paged_tensors()[0]) < 400 // 16
    # Whatever is read outside a sequence's own pages then shows.
    for tensor in mixer.paged_tensors():
        tensor.data.fill_(255)
    completions = llm.generate(prompts, max_tokens=50, **GREEDY)
    assert_right(model, prompts, completions)
    next_turn = [prompts[0] + completions[0].tokens + [5, 6]]
    completions = llm.generate(next_turn, max_tokens=3, **GREEDY)
    assert completions[0].cached_tokens == 448
    assert_right(model, next_turn, completions)


@pytest.mark.parametrize("most", [1, 8, 9, 37, 64])
def test_buckets_cover_every_batch_with_little_padding(most):
    sizes = bucket_sizes(most)
    assert sizes[-1] == most
    assert len(sizes) <= 20
    for rows in range(1, most + 1):
        assert min(size for size in sizes if size >= rows) < 1.25 * rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_padding_touches_only_the_scratch_page_and_slot(monkeypatch, tmp_path, family, device):
    monkeypatch.setattr(captured, "bucket_sizes", lambda most: [most])
    model, prompts = tiny(tmp_path, family), [random_tokens(n, 20 + n) for n in range(2)]
    llm = Watched(monkeypatch, model, device, max_batch_size=6, gpu_experts=1).llm
    mixers = llm._engine.model.plan.meta_model.operators(Mixer)
    tensors = [t for mixer in mixers for t in (*mixer.paged_tensors(), *mixer.state_tensors())]
    for tensor in tensors:
        tensor.data.zero_()
    assert_right(model, prompts, llm.generate(prompts, max_tokens=5, **GREEDY))
    for tensor in tensors:
        written = tensor.flatten(1).any(dim=1).tolist()
        # Each request has two pages, or at most its state and a snapshot.
        assert written.pop(SCRATCH) or tensor.is_floating_point()
        assert 2 <= sum(written) <= 4


@needs_gpu
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_a_shrinking_batch_goes_through_every_bucket(monkeypatch, tmp_path, family, caplog):
    model, prompts = tiny(tmp_path, family), [random_tokens(n, 3 + n % 20) for n in range(66)]
    flags = {"max_batch_size": 66, "cache_lens": 8192, "chunk_size": 1024, "gpu_experts": 1}
    llm = Watched(monkeypatch, model, "gpu", **flags).llm
    generations = [
        llm._prompts.start(Prompt(prompt), Options(max_tokens=3 + n, **GREEDY))
        for n, prompt in enumerate(prompts)
    ]
    assert_right(model, prompts, llm._finish(generations))
    assert caplog.text.count("too large for a CUDA graph") == 1


@pytest.fixture
def dry_runner(monkeypatch, tiny_granite):
    """A GPU's runner that computes nothing, and the steps that it launched while it got ready."""
    launched, try_largest = [], start._try_largest_step

    def launch(self, step, pipelined=False):
        launched.append((self.captured.graphs is not None, len(step.chunks), step.tokens))
        return list

    def decode(self, stage, batch, x, is_decode):
        width = models.VOCABULARY if self._stages.is_last(stage) else 64
        return torch.full((len(x), width), float(len(x)), device=x.device)

    monkeypatch.setattr(captured, "MOST_CAPTURED_TOKENS", 12)
    monkeypatch.setattr(start, "check_kernels", lambda *_: None)
    monkeypatch.setattr(runner.Runner, "launch", launch)
    monkeypatch.setattr(captured.CapturedSteps, "_run_captured", decode)
    monkeypatch.setattr(captured.CapturedSteps, "_run_padded", lambda *_: None)
    flags = {"max_batch_size": 13, "chunk_size": 100, "max_model_len": 48}
    model = Watched(monkeypatch, tiny_granite, "gpu", **flags).llm._engine.model
    monkeypatch.setattr(start, "_try_largest_step", try_largest)
    ready = runner.Runner(model)
    start.prepare(ready, Progress())
    return ready, launched


@torch.inference_mode()
def test_graphs_share_one_output(dry_runner):
    graphs = dry_runner[0].captured.graphs
    large, small = graphs.start(12)(), graphs.start(graphs.bucket_for(9))()
    assert (large.data_ptr(), large[:, 0].tolist()) == (small.data_ptr(), [10] * 10 + [12] * 2)


def test_a_step_too_large_for_a_graph_is_logged_once(dry_runner, caplog):
    ready, _ = dry_runner
    steps = [blank_step(ready.model.plan, [1] * rows) for rows in (12, 13, 13)]
    assert list(map(ready.captured.bucket_for, steps)) == [12, None, None]
    assert caplog.text.count("A step of 13 streams is too large for a CUDA graph") == 1


def test_the_largest_step_is_tried_after_capture(dry_runner):
    # A chunk is longer than the context here, so three prompts fill it.
    assert dry_runner[1][-1] == (True, 13, 110)


def split_in_two(monkeypatch, model, **flags):
    """The first layer and the head are on the GPU, and the second layer on the CPU."""
    trunk = "ktransformers.operators.models.KDeepseekV2Model"
    rules = rule("^model$", "cuda", trunk, transfer_map={1: "cpu"}) + rule("lm_head", "cuda:0")
    (model.folder / "rules.yaml").write_text(rules)
    flags |= {"optimize_config_path": model.folder / "rules.yaml", "gpu_experts": 1}
    return Watched(monkeypatch, model, "gpu", **flags)


def test_a_gpu_and_the_cpu_work_on_consecutive_chunks_at_once(monkeypatch, tmp_path):
    model = models.write_tiny_safetensors(tmp_path, "gpt-oss", num_local_experts=2)
    flags = {"chunk_size": 17, "use_cuda_graph": False, "prefix_caching": False}
    engine, prompt = split_in_two(monkeypatch, model, **flags), random_tokens(0, 34)
    ready, meeting = engine.llm._engine._runner, threading.Barrier(2)
    stages, run_stage = ready.model.stages, ready._stages.run

    def meet(stage, batch, x):
        # The GPU's second chunk and the CPU's first each wait for the other to have begun.
        if (stages.index(stage), batch.spans[0].start) in ((0, 17), (1, 0)):
            meeting.wait(timeout=300)
            met.append(stage)
        return run_stage(stage, batch, x)

    met, ready._stages.run = [], meet
    done, logits = engine.run(prompt, 1)
    assert max(errors_against_transformers(model, prompt, done, logits)) < 5e-3
    ready._pipeline = None
    assert relative_error(logits, engine.run(prompt, 1)[1]) < 5e-3
    assert len(met) == 2
    assert ready.streams_experts


def split_the_cpu(monkeypatch):
    """Three stages that count as two devices, with real kernels that are quick."""

    def stages(called, runtime, layers):
        devices = [runtime.cpu, copy.copy(runtime.cpu), runtime.cpu]
        return list(map(loader.Stage, devices, [range(2), range(2, 3), range(3, 5)]))

    monkeypatch.setattr(loader, "_find_stages", stages)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_a_pipeline_works_with_streams_hits_and_preemption(monkeypatch, tmp_path, family, device):
    model = tiny(tmp_path, family)
    flags = {"chunk_size": 24, "max_batch_size": 3, "cache_lens": 256, "prefix_cache_ram_gb": 0.1}
    plain = Watched(monkeypatch, model, "cpu", prefix_caching=False).llm
    if device == "cpu":
        split_the_cpu(monkeypatch)
    split = partial(Watched, device="cpu") if device == "cpu" else split_in_two
    llm = split(monkeypatch, model, **flags).llm
    assert llm._engine._runner.depth == 2
    prompts = [random_tokens(n % 3, length) for n, length in enumerate([5, 120, 90, 150, 130])]
    for scores in ({}, {}, {"prompt_logprobs": 0}):
        options = GREEDY | scores | {"max_tokens": 25}
        completions = llm.generate(prompts, **options)
        assert_right(model, prompts, completions)
        if device == "cpu":
            for got, expected in zip(completions, plain.generate(prompts, **options), strict=True):
                assert got.logprobs == expected.logprobs
                assert got.prompt_logprobs == expected.prompt_logprobs
        assert any(done.cached_tokens for done in completions) != bool(scores)
