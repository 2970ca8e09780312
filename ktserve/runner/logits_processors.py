"""What a request does to its logits before the draw: biases, penalties and grammars."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import llguidance
import numpy as np
import torch

from ktserve.kernels.logit_edits import RowEdits, edit_on_cpu
from ktserve.runner.penalties import Penalties
from ktserve.scheduler.grammars import LIMITS, reason_of
from ktserve.scheduler.requests import UNENFORCEABLE, Generate
from ktserve.scheduler.sequence import Chunk, Sequence
from ktserve.weights.vocabulary import tokenizer_json

_NO_CHANGES = np.zeros((0, 3), np.float32)


def process_logits(logits: torch.Tensor, chunks: list[Chunk]) -> None:
    """Changes each chunk's row in place. Every token before its drafts must be known."""
    edits = []
    drafting: dict[Sequence, llguidance.LLMatcher | None] = {}
    for row, chunk in enumerate(chunks):
        # An earlier step has ended it, and this draw will be dropped.
        if chunk.sequence.ended:
            continue
        changes, mask = _changes(chunk), _mask(chunk, drafting, logits.shape[1])
        if len(changes) or mask:
            edits.append(RowEdits(row, changes, mask))
    if logits.is_cpu:
        edit_on_cpu(logits, edits)
    elif edits:
        # Imported late, as torch's CPU builds come without Triton.
        from ktserve.kernels.gpu.logits import edit_logits

        edit_logits(logits, edits)


def _changes(chunk: Chunk) -> np.ndarray:
    sequence, request = chunk.sequence, chunk.sequence.request
    settings = request.sampling
    # A grammar decides for itself when the text may end.
    is_short = chunk.end - sequence.prompt_length < settings.min_tokens and not sequence.matcher
    if not (is_short or settings.logit_bias or settings.dry or settings.has_penalties):
        return _NO_CHANGES
    sequence.penalties = sequence.penalties or Penalties(request)
    banned = request.stop_tokens if is_short else ()
    return sequence.penalties.changes(sequence.tokens, chunk.drafts, banned)


def _mask(
    chunk: Chunk, drafting: dict[Sequence, llguidance.LLMatcher | None], vocabulary: int
) -> bytes | None:
    """A sequence's drafts come in order, and go to a copy of its matcher in `drafting`."""
    sequence, matcher = chunk.sequence, chunk.sequence.matcher
    if not matcher:
        return None
    if chunk.drafts:
        matcher = drafting[sequence] if sequence in drafting else matcher.deep_copy()
        # A draft that the grammar forbids is never drawn, so the rows from here on are dropped.
        is_allowed = matcher and matcher.try_consume_tokens([chunk.drafts[-1]])
        drafting[sequence] = matcher if is_allowed else None
        if not is_allowed:
            return None
    else:
        matcher.consume_tokens(sequence.tokens[sequence.prompt_length + sequence.matched :])
        sequence.matched = sequence.generated
    mask: bytes = matcher.compute_bitmask()
    if not matcher.is_error():
        return mask
    sequence.failure = f"{UNENFORCEABLE}: {reason_of(matcher)}"
    return bytes(4 * math.ceil(vocabulary / 32))


class Matchers:
    """Builds grammars' matchers on another thread, so that a large one stalls no stream."""

    def __init__(self, folder: Path, vocabulary: int, trust_remote_code: bool) -> None:
        self._vocabulary = vocabulary
        self._thread = ThreadPoolExecutor(1)
        # Read now, as the files may have been replaced by the time of the first grammar.
        self._source = self._thread.submit(tokenizer_json, folder, trust_remote_code)
        self._tokenizers: dict[tuple[int, ...], llguidance.LLTokenizer] = {}

    def start(self, request: Generate) -> Future[llguidance.LLMatcher]:
        return self._thread.submit(self._build, request)

    def _build(self, request: Generate) -> llguidance.LLMatcher:
        ends = tuple(request.grammar_ends)
        if ends not in self._tokenizers:
            text, size = self._source.result()
            size = max(size, self._vocabulary)
            self._tokenizers[ends] = llguidance.LLTokenizer(text, size, list(ends))
        tokenizer = self._tokenizers[ends]
        matcher = llguidance.LLMatcher(tokenizer, request.grammar or "", log_level=0, limits=LIMITS)
        matcher.consume_tokens(tokenizer.greedy_tokenize(request.grammar_prefix))
        if matcher.is_error():
            raise ValueError(reason_of(matcher))
        return matcher
