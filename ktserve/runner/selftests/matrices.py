"""The self-test of linears, experts, norms and routers."""

import torch

from ktserve.kernels import (
    references,
)
from ktserve.operators import (
    Experts,
    Linear,
    NormedRouter,
    RMSNorm,
    Router,
)
from ktserve.runner.selftests.inputs import (
    FEW_TOKENS,
    PROMPT_TOKENS,
    Comparisons,
    floats_of,
    random_pair,
)
from ktserve.weights.files import CHECKED_ROWS


def check_linear(module: Linear) -> Comparisons:
    for stored, matrix in zip(module.matrices(), module.parts, strict=True):
        weights = floats_of(stored, CHECKED_ROWS)
        for tokens in (1, FEW_TOKENS, PROMPT_TOKENS):
            x, on_device = random_pair(module, tokens, stored.columns)
            # A single output can be near zero by chance, so a wider one is put beside it.
            got = module.kernels.linear([matrix], None, on_device)[:, : len(weights)].cpu()
            typical = weights.norm(dim=1).mean().expand(tokens, 1)
            yield torch.cat([got, typical], 1), torch.cat([x @ weights.T, typical], 1)


def check_experts(module: Experts) -> Comparisons:
    """The first expert is usually in VRAM, and the last in RAM."""
    stored, top_k = module.stored_experts, module.config.num_experts_per_tok
    device = module.kernels.device
    used = [len(stored) - 1, 0][:top_k]
    matrices = {expert: list(map(floats_of, stored[expert])) for expert in used}
    for tokens in (1, FEW_TOKENS, PROMPT_TOKENS):
        x, on_device = random_pair(module, tokens, stored[0].gate.columns)
        ids = torch.tensor(used + [-1] * (top_k - len(used))).repeat(tokens, 1)
        weights = torch.full(ids.shape, 0.5)
        got = Experts.forward(module, on_device, ids.to(device), weights.to(device))
        yield (
            got,
            references.routed_experts(
                matrices.__getitem__,
                x,
                ids,
                weights,
                lambda e: stored[e].biases,
                stored[0].activation,
            ),
        )


def check_norm(module: RMSNorm) -> Comparisons:
    x, on_device = random_pair(module, 2, len(module.norm.weight))
    yield RMSNorm.forward(module, on_device), references.rms_norm(x, module.norm)


def check_router(module: Router) -> Comparisons:
    logits, on_device = random_pair(module, 2, module.matrix.shape.rows)
    ids, weights = module.kernels.route(on_device, module.routing, None)
    got = torch.zeros_like(on_device).scatter_(1, ids, weights)
    yield got, references.route(logits, module.routing, None)


def check_normed_router(module: NormedRouter) -> Comparisons:
    logits, on_device = random_pair(module, 2, len(module.gains))
    ids, weights = module.kernels.route(on_device, module.routing, None, None, module.gains)
    got = torch.zeros_like(on_device).scatter_(1, ids, weights)
    yield got, references.route(logits, module.routing, None) * module.gains.cpu()
    # The families with this router also cap their logits.
    yield module.kernels.soft_cap(on_device, 2.0), 2 * (logits / 2).tanh()
