"""What images add to a step: features in place of embeddings, and positions on three axes."""

import gc
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace

from ktserve.errors import one_line
from ktserve.kernels.image_rows import ImageRows
from ktserve.loading.loader import LoadedModel
from ktserve.logs import Progress, log
from ktserve.runner.inputs import Packed
from ktserve.runner.towers import TowerRunner
from ktserve.scheduler.requests import Generate, Image, Output
from ktserve.scheduler.sequence import Chunk
from ktserve.settings import PAGE_TOKENS
from ktserve.vision.plan import VisionPlan
from ktserve.vision.positions import axis_of_each_angle, shift_of, three_axes


def _images_in(chunk: Chunk, before: int = 0) -> list[Image]:
    """Or in this many tokens before it."""
    start = chunk.start - before
    return [i for i in chunk.sequence.request.images if i.offset < chunk.end and start < i.end]


def has_image_tokens(chunks: Sequence[Chunk]) -> bool:
    return any(map(_images_in, chunks))


def _with_first_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, int]]:
    """Those of requests with images, and where each one's tokens start among the step's."""
    starts = itertools.accumulate((chunk.end - chunk.start for chunk in chunks), initial=0)
    return (pair for pair in zip(chunks, starts, strict=False) if pair[0].sequence.request.images)


class ImageInputs:
    """For each step, `encode` comes before `add_to`.

    An image is encoded by the first step that computes one of its tokens, so never for a hit.
    """

    def __init__(self, model: LoadedModel, plan: VisionPlan) -> None:
        self._plan = plan
        self.tower = TowerRunner(model, plan)
        self._identity = plan.vision.tower.identity()
        self._rows: ImageRows | None = None
        if sections := plan.vision.sections:
            tables = (model.runtime.angles_on(device) for device in model.plan.budgets)
            self._tables = list({table.data_ptr(): table for table in tables}.values())
            self._axes = axis_of_each_angle(sections, self._tables[0].shape[1])
            self._scratch = deque(model.plan.scratch_angles)
        # A GPU loads the libraries that the tower calls.
        if plan.gpu_tokens:
            self.tower.features(self.blank_image(), make_room=lambda: None)

    def blank_image(self) -> Image:
        """Of one token, at the start of a prompt."""
        pixels = zlib.compress(bytes(3 * self._plan.sight.token_side**2))
        return Image(offset=0, rows=1, columns=1, digest=b"", pixels=pixels)

    def admit(self, request: Generate) -> Generate:
        """Its images as this model takes them, with digests that also stand for the tower.

        Raises ValueError for an image that is too large or misplaced.
        """
        vision, images, end = self._plan.vision, [], 0
        for image in request.images:
            if not (min(image.rows, image.columns) > 0 and image.length <= self._plan.most_tokens):
                raise ValueError(f"an image must have from 1 to {self._plan.most_tokens} tokens")
            if image.offset < end or (end := image.end) > len(request.prompt):
                raise ValueError("images must follow one another, within the prompt")
            digest = self._identity.copy()
            digest.update(image.digest)
            shift, is_whole = shift_of(image) if vision.sections else 0, vision.is_bidirectional
            images.append(
                replace(image, digest=digest.digest(), shift=shift, is_bidirectional=is_whole)
            )
        return replace(request, images=images)

    def encode(self, chunks: Sequence[Chunk], make_room: Callable[[], object]) -> list[Output]:
        """Returns the failures. The step still runs, and must keep nothing of those requests."""
        rows, parts, failures = [], [], {}
        for chunk, first in _with_first_rows(chunks):
            request = chunk.sequence.request
            for image in _images_in(chunk):
                features = self._features(image, make_room)
                if isinstance(features, str):
                    failures[request.id] = features
                    break
                start, end = max(image.offset, chunk.start), min(image.end, chunk.end)
                rows.append(torch.arange(start, end) + (first - chunk.start))
                parts.append(features[:, start - image.offset : end - image.offset])
        self._rows = None
        if rows:
            features = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            self._rows = ImageRows(torch.cat(rows), features, self._last_seen(chunks))
        return [Output(id, finish="error", error=reason) for id, reason in failures.items()]

    def add_to(self, packed: Packed, chunks: Sequence[Chunk]) -> Packed:
        if self._plan.vision.sections:
            self._make_angle_rows(packed, chunks)
        rows, self._rows = self._rows, None
        return packed._replace(images=rows) if rows else packed

    def _features(self, image: Image, make_room: Callable[[], object]) -> torch.Tensor | str:
        """Or why there are none."""
        try:
            return self.tower.features(image, make_room)
        # transformers' code and torch's allocator may raise anything.
        except Exception as error:
            log.error("The vision tower failed", exc_info=error)
            return f"the vision tower failed on an image: {one_line(error)}"

    def _last_seen(self, chunks: Sequence[Chunk]) -> torch.Tensor | None:
        if not self._plan.vision.is_bidirectional:
            return None
        last = torch.cat([torch.arange(c.start, c.end, dtype=torch.int32) for c in chunks])
        for chunk, first in _with_first_rows(chunks):
            for image in _images_in(chunk):
                assert image.end <= chunk.end
                start = first + max(0, image.offset - chunk.start)
                last[start : first + image.end - chunk.start] = image.end - 1
        return last

    def _make_angle_rows(self, packed: Packed, chunks: Sequence[Chunk]) -> None:
        """Text only takes an earlier row of the table. Near an image, this step gets new ones."""
        made: list[np.ndarray] = []
        scratch = free = self._scratch[0]
        for chunk, first in _with_first_rows(chunks):
            if _images_in(chunk, before := chunk.start % PAGE_TOKENS):
                made.append(three_axes(chunk.sequence.request, chunk.start - before, chunk.end))
                row, free = free + before, free + made[-1].shape[1]
                packed.set_angle_rows(first, range(row, free))
        if made:
            self._scratch.rotate()
            # Each angle is copied from the row of its axis, and so text gets the same bits here.
            index = torch.from_numpy(np.concatenate(made, axis=1)[self._axes].T)
            for table in self._tables:
                table[scratch:free] = table.gather(0, index.to(table.device))


def start_images(model: LoadedModel, progress: Progress) -> ImageInputs | None:
    """None for a model without a tower, or with one that fails: text is still served."""
    if not (plan := model.plan.images):
        return None
    progress.begin("starting the vision tower")
    try:
        return ImageInputs(model, plan)
    # transformers' code and torch's allocator may raise anything.
    except Exception as error:
        log.warning("Images are not served, as the vision tower failed: %s", one_line(error))
    # So that the largest step is not tried beside what is left of it.
    gc.collect()
    return None
