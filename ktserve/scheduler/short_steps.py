"""Steps of a few prompt tokens, which a GPU replays from a graph instead of running Python."""

from collections.abc import Iterable
from dataclasses import dataclass

# Each token of such a step reads its whole context. Past about this many positions in all, that
# takes a layer longer than launching its kernels one by one.
_MOST_POSITIONS = 1 << 19


@dataclass(frozen=True)
class ShortSteps:
    """They hold up to `tokens`. An eager step takes at least as long as `per_eager_step` such."""

    tokens: int = 0
    per_eager_step: int = 1

    def holds(self, spans: Iterable[range]) -> bool:
        """Whether these positions are one such step."""
        return self._fit(spans, self.tokens)

    def budget(self, streams: int, prompts: Iterable[range]) -> int | None:
        """The prompt tokens for one step, if a few such finish `prompts` before an eager one."""
        room = self.tokens - streams
        return room if room > 0 and self._fit(prompts, room * self.per_eager_step) else None

    def _fit(self, spans: Iterable[range], most: int) -> bool:
        tokens = positions = 0
        for span in spans:
            tokens += len(span)
            positions += len(span) * span.stop * (len(span) > 1)
            if tokens > most or positions > _MOST_POSITIONS:
                return False
        return True
