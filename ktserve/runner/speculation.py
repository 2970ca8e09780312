"""Sets up the drafting that the plan has chosen."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ktserve.loading.loader import LoadedModel
from ktserve.logs import log
from ktserve.planning.speculation import why_head_waits
from ktserve.runner.inputs import InputBuffer, Packed
from ktserve.runner.mtp import HeadRunner
from ktserve.scheduler.sequence import Chunk
from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.lookup import Lookup
from ktserve.scheduler.speculation.overlapped import OverlappedSpeculator
from ktserve.scheduler.speculation.speculator import Speculator

if TYPE_CHECKING:
    from ktserve.runner.queued_head import QueuedHead


def make_head_runner(
    model: LoadedModel,
    pack: Callable[[list[Chunk]], Packed],
    step_inputs: InputBuffer,
    sampled: torch.Tensor,
) -> "HeadRunner | QueuedHead | None":
    if not (head := model.plan.meta_model.speculation.head):
        return None
    if not model.runtime.gpus:
        return HeadRunner(model, head, pack)
    if reason := why_head_waits(model.plan.settings, model.plan.meta_model.all_placements):
        log.warning("The GPU waits for the host around each pass of the MTP head, as %s", reason)
        return HeadRunner(model, head, pack)
    from ktserve.runner.queued_head import QueuedHead  # Triton is not needed without a GPU.

    return QueuedHead(model, head, pack, step_inputs, sampled)


def make_speculator(
    model: LoadedModel, head: "HeadRunner | QueuedHead | None"
) -> Speculator | None:
    plan, speculation = model.plan, model.plan.meta_model.speculation
    is_refused = not speculation.is_on and plan.settings.speculation not in ("auto", "off")
    (log.warning if is_refused else log.info)("%s", speculation.describe(plan.sequences))
    if not speculation.is_on:
        return None
    make_drafter = Lookup if speculation.looks_up else None
    if isinstance(head, HeadRunner):
        return Speculator(make_drafter, plan.draft_rows, HeadDrafter(head))
    if model.runtime.gpus:
        return OverlappedSpeculator(make_drafter, plan.draft_rows, head)
    return Speculator(make_drafter, plan.draft_rows)
