"""Checks each kernel that the loaded model uses against its formula, on the model's own weights.

It is there to catch a compiler, driver or processor that computes something else, so its bounds
are far above rounding and far below a wrong result.
"""

from collections.abc import Callable
from typing import Any

import torch

from ktserve.errors import StartupError
from ktserve.kernels import (
    references,
)
from ktserve.kernels.matrices import ExpertShape
from ktserve.loading.loader import LoadedModel
from ktserve.logs import Progress
from ktserve.operators import (
    ChannelDeltaNet,
    CompressedAttention,
    Experts,
    GatedConnection,
    GatedDeltaNet,
    GroupedQueryAttention,
    HyperConnection,
    LatentAttention,
    Linear,
    NgramMixer,
    NormedRouter,
    RMSNorm,
    Router,
)
from ktserve.operators.delta import DeltaRule
from ktserve.operators.indexers import Indexer
from ktserve.runner.selftests import matrices, mixers, streams
from ktserve.runner.selftests.inputs import Comparisons

_BOUND = 0.1
# For weights that were quantised while loading, and for a cache of 4 bits.
_LOSSY_BOUND = 0.5
# Delta nets multiply no quantised weights, and round only to halves.
_DELTA_BOUND = 0.03


@torch.inference_mode()
def check_kernels(model: LoadedModel, progress: Progress) -> None:
    chosen: dict[object, tuple[Any, Callable[[Any], Comparisons]]] = {}
    for kind, (variant, check) in _CHECKS.items():
        for module in model.plan.meta_model.operators(kind, with_head=True):
            chosen.setdefault((kind, module.step_device, variant(module)), (module, check))
    progress.begin("checking kernels", len(chosen))
    for module, check in chosen.values():
        is_lossy = any(tensor.original for tensor in module.matrices()) or (
            model.runtime.kv_bits < 16 and getattr(module, "cached_widths", None)
        )
        bound = _DELTA_BOUND if isinstance(module, DeltaRule) else _BOUND
        for got, expected in check(module):
            error = references.relative_error(got, expected)
            if not expected.isfinite().all():
                raise StartupError(
                    f"{module.key} has weights that are not finite; download it again"
                )
            if not error < (_LOSSY_BOUND if is_lossy else bound):
                raise StartupError(
                    f"the kernels for {module.key} on {module.step_device} are {error:.0%} off "
                    "their reference; run `ktserve doctor`, and report this with its --json"
                )
        progress.advance()


def _formats(module: Any) -> object:
    return tuple(tensor.format_name for tensor in module.matrices())


# For each operator: what makes one need other kernels than the last, and its check.
_CHECKS: dict[type, tuple[Callable[[Any], object], Callable[[Any], Comparisons]]] = {
    Linear: (_formats, matrices.check_linear),
    Experts: (lambda module: ExpertShape.of(module.stored_experts[0]), matrices.check_experts),
    RMSNorm: (lambda _: None, matrices.check_norm),
    NormedRouter: (lambda _: None, matrices.check_normed_router),
    Router: (lambda _: None, matrices.check_router),
    GroupedQueryAttention: (lambda m: (m.layer.window, m.is_sparse), mixers.check_attention),
    Indexer: (lambda _: None, mixers.check_indexer),
    LatentAttention: (_formats, mixers.check_latent_attention),
    CompressedAttention: (lambda module: module.layer_type, mixers.check_compressed_attention),
    GatedDeltaNet: (lambda _: None, mixers.check_delta_net),
    ChannelDeltaNet: (lambda _: None, mixers.check_channel_delta_net),
    HyperConnection: (lambda module: module.key.endswith("head"), streams.check_hyper_connection),
    NgramMixer: (lambda _: None, streams.check_ngram_mixer),
    GatedConnection: (lambda _: None, streams.check_gated_connection),
}
