"""The tokens of one step, packed sequence after sequence."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch


@dataclass(eq=False)
class Batch:
    """Tensors are int32. Sequence s owns tokens token_starts[s] to token_starts[s + 1], and its
    KV pages are listed from pages[page_starts[s]]. Sequences with a single token come first.

    Recurrent layers keep each sequence's state in a slot. A row of `states` has the slot to start
    from (-1 for zeros), the slot to end in, a slot for a snapshot (or -1), and after how many of
    the sequence's tokens to take that.
    """

    spans: list[range]  # Each sequence's positions. Replays change all but their lengths.
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # page * PAGE_TOKENS + place within the page
    token_starts: torch.Tensor
    page_starts: torch.Tensor
    pages: torch.Tensor
    states: torch.Tensor
    logit_rows: torch.Tensor | None  # The tokens whose logits are wanted; None means all.
    _copies: dict[torch.device, "Batch"] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        lengths = list(map(len, self.spans))
        self.tokens, self.sequences, self.longest_run = sum(lengths), len(lengths), max(lengths)
        self.single_token_sequences = next(
            (s for s, n in enumerate(lengths) if n > 1), len(lengths)
        )

    def pieces(self, size: int) -> Iterator[tuple[slice, "Batch"]]:
        """Steps of at most `size` tokens that do the same in turn, for layers without states."""
        starts = list(itertools.accumulate(map(len, self.spans), initial=0))
        for first in range(0, self.tokens, size):
            rows = slice(first, first + size)
            cut = [
                span[max(0, first - start) : max(0, rows.stop - start)]
                for span, start in zip(self.spans, starts, strict=False)
            ]
            kept = [sequence for sequence, span in enumerate(cut) if span]
            bounds = slice(kept[0], kept[-1] + 2)
            # Copies, as Triton would compile kernels again for a pointer that is less aligned.
            piece = replace(
                self,
                spans=[span for span in cut if span],
                **{n: getattr(self, n)[rows].clone() for n in ("token_ids", "positions", "slots")},
                token_starts=(self.token_starts[bounds] - first).clamp(0, size),
                page_starts=self.page_starts[bounds].clone(),
                logit_rows=None,
            )
            yield rows, piece

    def to(self, device: torch.device) -> "Batch":
        if self.token_ids.device == device:
            return self
        if device not in self._copies:
            copy = self._copies[device] = replace(self)
            for name, value in vars(self).items():
                if isinstance(value, torch.Tensor):
                    setattr(copy, name, value.to(device))
        return self._copies[device]
