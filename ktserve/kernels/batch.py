"""The tokens of one step, packed sequence after sequence."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from ktserve.kernels.image_rows import ImageRows
from ktserve.kernels.selection import Selection


@dataclass(eq=False)
class Batch:
    """Tensors are int32. Sequence s owns tokens token_starts[s] to token_starts[s + 1], and its
    KV pages are listed from pages[page_starts[s]]. Sequences with a single token come first.

    `slots` and `page_starts` are those of the KV cache's first group. `other_groups` has the same
    two for each of the rest, by its window. A window's list has a page for every position too, but
    those that it has left behind are no longer the sequence's own.

    Recurrent layers keep each sequence's state in a slot. A row of `states` has the slot to start
    from (-1 for zeros), the slot to end in, a slot for a snapshot (or -1), and after how many of
    the sequence's tokens to take that.

    A token is rotated by its row of the table of angles. Images can make that differ from its
    position, but a sequence's rows are always consecutive, back to the start of each token's page.

    A sequence of one token may continue an earlier one, whose pages it shares, by starting from the
    slot that that one ends in. Such a *chain* never forks, and no other row reads what it writes.
    A draft ends in a slot of its own; the rows of a short prompt all end in the same.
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
    other_groups: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    shifted_rows: torch.Tensor | None = None  # Of the table of angles; None means `positions`.
    images: ImageRows | None = None  # Never in a step that is replayed.
    keys_only: bool = False  # Nothing reads a mixer's output, so it need only fill its cache.
    _views: dict[int, "Batch"] = field(default_factory=dict, init=False)
    _copies: dict[torch.device, "Batch"] = field(default_factory=dict, init=False)
    _pieces: dict[int, list[tuple[slice, "Batch"]]] = field(default_factory=dict, init=False)
    # What the last indexer chose, for later layers that have none.
    selection: Selection | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        lengths = list(map(len, self.spans))
        self.tokens, self.sequences, self.longest_run = sum(lengths), len(lengths), max(lengths)
        self.single_token_sequences = next(
            (s for s, n in enumerate(lengths) if n > 1), len(lengths)
        )

    @property
    def angle_rows(self) -> torch.Tensor:
        return self.positions if self.shifted_rows is None else self.shifted_rows

    @property
    def last_seen(self) -> torch.Tensor | None:
        """As ImageRows has it, on the host."""
        return self.images.last_seen if self.images else None

    def for_group(self, window: int) -> "Batch":
        """With the pages of that window's group in place of the first's."""
        if window not in self.other_groups:
            return self
        if window not in self._views:
            slots, starts = self.other_groups[window]
            self._views[window] = replace(self, slots=slots, page_starts=starts, other_groups={})
        return self._views[window]

    def first_pages(self) -> torch.Tensor:
        """For each token, where its sequence's pages are listed."""
        lengths = self.token_starts.diff()
        return self.page_starts[:-1].repeat_interleave(lengths, output_size=self.tokens)

    def pieces(self, size: int) -> list[tuple[slice, "Batch"]]:
        """Steps of at most `size` tokens that do the same in turn."""
        if size not in self._pieces:
            self._pieces[size] = list(self._cut(size))
        return self._pieces[size]

    def in_pieces(
        self, size: int, mix: Callable[[torch.Tensor, "Batch"], torch.Tensor], x: torch.Tensor
    ) -> torch.Tensor:
        """mix(x, self), for a mixer that is to see at most `size` tokens at a time."""
        if self.tokens <= size:
            return mix(x, self)
        out = torch.empty_like(x)
        for rows, piece in self.pieces(size):
            out[rows] = mix(x[rows], piece)
        return out

    def _states_of(self, sequences: slice, done: int, token_starts: torch.Tensor) -> torch.Tensor:
        """For a piece. Its first sequence has had `done` tokens, and its last may have more."""
        states = self.states[sequences].clone()
        read, write, snapshot, after = states.unbind(1)
        if done:
            read[0], after[0] = write[0], after[0] - done
        snapshot.masked_fill_((after < 1) | (after > token_starts.diff()), -1)
        return states

    def _cut(self, size: int) -> Iterator[tuple[slice, "Batch"]]:
        starts = list(itertools.accumulate(map(len, self.spans), initial=0))
        for first in range(0, self.tokens, size):
            rows = slice(first, first + size)
            cut = [
                span[max(0, first - start) : max(0, rows.stop - start)]
                for span, start in zip(self.spans, starts, strict=False)
            ]
            kept = [sequence for sequence, span in enumerate(cut) if span]
            bounds = slice(kept[0], kept[-1] + 2)
            token_starts = (self.token_starts[bounds] - first).clamp(0, size)
            done = first - starts[kept[0]]
            # Copies, as Triton would compile kernels again for a pointer that is less aligned.
            piece = replace(
                self,
                spans=[span for span in cut if span],
                **{n: getattr(self, n)[rows].clone() for n in ("token_ids", "positions", "slots")},
                shifted_rows=self.angle_rows[rows].clone(),
                token_starts=token_starts,
                states=self._states_of(slice(kept[0], kept[-1] + 1), done, token_starts),
                page_starts=self.page_starts[bounds].clone(),
                logit_rows=None,
                other_groups={
                    window: (slots[rows].clone(), page_starts[bounds].clone())
                    for window, (slots, page_starts) in self.other_groups.items()
                },
            )
            yield rows, piece

    def to(self, device: torch.device) -> "Batch":
        if self.token_ids.device == device:
            return self
        if device not in self._copies:
            others = {w: (a.to(device), b.to(device)) for w, (a, b) in self.other_groups.items()}
            copy = self._copies[device] = replace(self, other_groups=others)
            for name, value in vars(self).items():
                if isinstance(value, torch.Tensor):
                    setattr(copy, name, value.to(device))
        return self._copies[device]
