"""What other requests may cost a long prompt, so that they need not wait for all of it."""

from ktserve.scheduler.sequence import Sequence, Step

# The most that a long prompt is slowed by those that pass it.
_SHARE = 0.08
# A step of this many tokens needs few of the experts.
_CHEAP_STEP_TOKENS = 32


def seconds_between_pauses(pause_seconds: float) -> float:
    return pause_seconds / _SHARE


class Allowance:
    """It is counted in the long prompt's tokens. Time is converted at that prompt's own rate.

    A short prompt may draw on all of it at once. Steps that only decode get it as it is earned, so
    that open streams leave some for a short prompt that comes later.
    """

    def __init__(self, sequence: Sequence, chunk_tokens: int, steps_are_costly: bool) -> None:
        self.sequence = sequence
        self.passing: list[Sequence] = []
        self._start, total = sequence.finished, len(sequence.tokens) - sequence.finished
        self._whole = self._for_prompts = _SHARE * total
        if steps_are_costly:
            # Tokens that are pushed into one more step cost that whole step.
            steps = int((1 + _SHARE) * -(-total // chunk_tokens))
            self._for_prompts = max(steps * chunk_tokens - total, _CHEAP_STEP_TOKENS)
        # Whether its last step leaves out the prompts behind it, which would delay its first token.
        self.is_exclusive = total > chunk_tokens and not steps_are_costly
        self._spent = self._seconds_per_token = 0.0

    @property
    def has_time(self) -> bool:
        """Whether the next step may leave the long prompt out, to decode."""
        earned = _SHARE * (self.sequence.finished - self._start)
        return self._seconds_per_token > 0 and self._spent < earned

    def covers(self, tokens: int) -> bool:
        return tokens <= min(self._whole - self._spent, self._for_prompts)

    def let_pass(self, sequence: Sequence) -> None:
        self.passing.append(sequence)
        self._spent += sequence.uncomputed
        self._for_prompts -= sequence.uncomputed

    def note(self, step: Step, seconds: float) -> None:
        lengths = {chunk.sequence: chunk.end - chunk.start for chunk in step.chunks}
        if self.sequence in lengths:
            self._seconds_per_token = seconds / step.tokens
            self._spent += sum(length == 1 for length in lengths.values())
            self._spent += _SHARE * lengths[self.sequence] * step.may_pause
        elif self._seconds_per_token:
            paid = sum(length for length in lengths.values() if length > 1)
            self._spent += max(0.0, seconds / self._seconds_per_token - paid)
