"""An engine whose logits can be compared with transformers'."""

from unittest import mock

import torch

from ktserve import LLM
from ktserve.kernels.references import relative_error
from ktserve.runner import draws, stages, start
from ktserve.runner.captured import CapturedSteps
from tests.devices import HAS_GPU, use_device

# Few graphs and no long warm-up: the interpreter is slow.
SMALL = {"cache_lens": 512, "chunk_size": 64, "cpu_infer": 2}
_capture = CapturedSteps.capture


def _capture_without_trials(self, *args):
    """Each size's first run is there to compile its kernels."""
    with mock.patch.object(self, "_run_padded"):
        _capture(self, *args)


class Watched:
    """An engine that keeps the logits of every draw, by the request's seed."""

    def __init__(self, monkeypatch, model, device, **flags):
        use_device(monkeypatch, device)
        # A GPU's step is then cut into several graphs, as that of a model of real depth is.
        monkeypatch.setattr(stages, "_LEADING_SHARE", 2)
        if device == "gpu" and not HAS_GPU:
            flags = {"chunk_size": 20, "max_batch_size": 2} | flags
            monkeypatch.setattr(start, "_warm_up", lambda *_: None)
            monkeypatch.setattr(start, "_try_largest_step", lambda *_: None)
            monkeypatch.setattr(CapturedSteps, "capture", _capture_without_trials)
        self.llm = LLM(**SMALL | {"model_path": model.folder} | model.flags | flags)
        self.logits = {}
        sample = draws.sample

        def watch(logits, settings, positions):
            for row, each, position in zip(logits, settings, positions, strict=True):
                self.logits[each.seed, position] = row.cpu().clone()
            return sample(logits, settings, positions)

        monkeypatch.setattr(draws, "sample", watch)

    def run(self, prompt, count, seed=0):
        """The completion, and the logits that each of its tokens was drawn from."""
        [done] = self.llm.generate([prompt], max_tokens=count, ignore_eos=True, seed=seed)
        return done, self._drawn_from(prompt, done, seed)

    def run_together(self, prompts, **options):
        """As `run`, for each prompt of one batch."""
        llm, seeded = self.llm, list(enumerate(prompts))
        started = [llm._start_texts([each], 1, options | {"seed": n})[0] for n, each in seeded]
        return [
            (done, self._drawn_from(prompt, done, seed))
            for (seed, prompt), done in zip(seeded, llm._finish(started), strict=True)
        ]

    def _drawn_from(self, prompt, done, seed):
        return torch.stack([self.logits[seed, len(prompt) + n] for n in range(len(done.tokens))])


def errors_against_transformers(model, prompt, done, logits):
    with torch.no_grad():
        expected = model.reference(torch.tensor([prompt + done.tokens[:-1]])).logits[0]
    return [relative_error(*pair) for pair in zip(logits, expected[len(prompt) - 1 :], strict=True)]
