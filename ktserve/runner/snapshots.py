"""Lets a step outlast the snapshots of recurrent state that it starts from."""

from collections.abc import Sequence

from ktserve.operators.base import Mixer
from ktserve.planning.plan import Plan
from ktserve.scheduler.sequence import Chunk


def detach_from_snapshots(plan: Plan, chunks: Sequence[Chunk]) -> list[Chunk]:
    """Copies each into its sequence's own slot, from which the chunk then starts."""
    detached = []
    for chunk in chunks:
        read, write, *_ = chunk.states
        if read not in (-1, write):
            for mixer in plan.meta_model.operators(Mixer):
                for tensor in mixer.state_tensors():
                    tensor[write] = tensor[read]
            chunk = chunk._replace(states=chunk.states._replace(read=write))
        detached.append(chunk)
    return detached
