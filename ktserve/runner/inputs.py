"""Turns a step into the tensors of a Batch, with one copy to each device."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.image_rows import ImageRows
from ktserve.kvcache.sizes import SCRATCH, pages_for
from ktserve.kvcache.tables import StateSlots
from ktserve.scheduler.sequence import Chunk
from ktserve.settings import PAGE_TOKENS

# Sections start at multiples of this, as Triton compiles again for a pointer that is less aligned.
_ALIGNMENT = 4


class Packed(NamedTuple):
    """A step's inputs, which no longer depend on its sequences."""

    values: "array[int]"
    sections: list[slice]
    spans: list[range]
    images: ImageRows | None = None

    def set_angle_rows(self, first_token: int, rows: range) -> None:
        start = self.sections[2].start + first_token
        self.values[start : start + len(rows)] = array("i", rows)


def single_token_rows(chunks: Sequence[Chunk]) -> list[Chunk]:
    """The same tokens, each as a sequence that continues the one before, as drafts do."""
    if all(chunk.end - chunk.start == 1 for chunk in chunks):
        return [chunk if chunk.logits else chunk._replace(logits=1) for chunk in chunks]
    rows = []
    for sequence, start, end, _, _, source_row, states, drafts in chunks:
        read, write, snapshot, snapshot_after = states
        for done, at in enumerate(range(start, end), 1):
            own = StateSlots(read, write, snapshot if done == snapshot_after else -1, 1)
            rows.append(Chunk(sequence, at, at + 1, 1, True, source_row, own, drafts))
            read = write
    return rows


def pack(chunks: Sequence[Chunk], windows: Sequence[int], padding: int = 0) -> Packed:
    """`windows` name the KV cache's groups.

    A token that the step before is still sampling is written as -1 - its row among those samples.
    Padding rows follow the chunks. They use only the scratch page and slot, and are all the same
    token, so that they add one token's experts between them.
    """
    ids, positions, angle_rows, rows, states, pages = (array("i") for _ in range(6))
    token_starts, spans = array("i", [0]), [range(chunk.start, chunk.end) for chunk in chunks]
    for sequence, start, end, logits, _, source_row, state_slots, drafts in chunks:
        ids.extend(drafts[-1:] or sequence.tokens[start:end] or [-1 - source_row])
        positions.extend(range(start, end))
        shift = sequence.request.shift_at(start)
        angle_rows.extend(range(start + shift, end + shift))
        rows.extend(range(len(ids) - logits, len(ids)))
        states.extend(state_slots)
        token_starts.append(len(ids))
    for _ in range(padding):
        rows.append(len(ids))
        ids.append(0)
        positions.append(0)
        angle_rows.append(0)
        states.extend(StateSlots())
        token_starts.append(len(ids))
    sections = [ids, positions, angle_rows, token_starts, rows, states]
    for window in windows:
        slots, page_starts = array("i"), array("i", [len(pages)])
        for chunk, span in zip(chunks, spans, strict=True):
            own = chunk.sequence.tables[window].pages
            slots.extend(own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span)
            pages.extend(own[: pages_for(chunk.end)])
            page_starts.append(len(pages))
        for _ in range(padding):
            slots.append(SCRATCH * PAGE_TOKENS)
            pages.append(SCRATCH)
            page_starts.append(len(pages))
        sections += [slots, page_starts]
    packed = Packed(array("i"), [], spans + [range(1)] * padding)
    # Pages come last because only their number varies between steps of one size.
    for section in (*sections, pages):
        packed.values.extend([0] * (-len(packed.values) % _ALIGNMENT))
        packed.sections.append(slice(len(packed.values), len(packed.values) + len(section)))
        packed.values.extend(section)
    return packed


class InputBuffer:
    """Every batch is a view of one buffer, so a graph always finds its inputs in place."""

    def __init__(
        self,
        device: torch.device,
        windows: Sequence[int],
        tokens: int,
        sequences: int,
        context: int,
    ) -> None:
        self._windows, tokens = windows, tokens + sequences
        for_group = tokens + sequences * (pages_for(context) + 1) + 3 * _ALIGNMENT
        size = 4 * tokens + 5 * sequences + 7 * _ALIGNMENT + len(windows) * for_group
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        # A step on the CPU leaves the caches cold, which makes each call of torch costly.
        self._on_host = self._buffer.numpy().data if self._buffer.is_cpu else None

    def upload(self, packed: Packed) -> None:
        count = len(packed.values)
        if self._on_host is not None:
            self._on_host[:count] = packed.values
            return
        # torch reuses pinned memory only once the copy from it is done.
        staged = torch.empty(count, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        staged.numpy()[:] = packed.values
        self._buffer[:count].copy_(staged, non_blocking=True)

    def batch(self, packed: Packed) -> Batch:
        """Its tensors hold whatever was uploaded last."""
        ids, positions, angle_rows, token_starts, rows, states, *by_group = (
            self._buffer[section] for section in packed.sections[:-1]
        )
        (slots, page_starts), *others = zip(by_group[::2], by_group[1::2], strict=True)
        return Batch(
            spans=packed.spans,
            token_ids=ids,
            positions=positions,
            slots=slots,
            token_starts=token_starts,
            page_starts=page_starts,
            pages=self._buffer[packed.sections[-1].start :],
            states=states.view(-1, 4),
            logit_rows=None if len(rows) == len(ids) else rows,
            other_groups=dict(zip(self._windows[1:], others, strict=True)),
            shifted_rows=angle_rows,
            images=packed.images,
        )
