"""The tokens of one step, packed sequence after sequence."""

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

    tokens: int
    sequences: int
    single_token_sequences: int
    longest_run: int
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # page * PAGE_TOKENS + place within the page
    token_starts: torch.Tensor
    page_starts: torch.Tensor
    pages: torch.Tensor
    states: torch.Tensor
    logit_rows: torch.Tensor | None  # The tokens whose logits are wanted; None means all.
    _copies: dict[torch.device, "Batch"] = field(default_factory=dict, init=False)

    def to(self, device: torch.device) -> "Batch":
        if self.token_ids.device == device:
            return self
        if device not in self._copies:
            copy = self._copies[device] = replace(self)
            for name, value in vars(self).items():
                if isinstance(value, torch.Tensor):
                    setattr(copy, name, value.to(device))
        return self._copies[device]
