"""Makes a transformers MoE that no family file names look like those that one does."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ktserve.logs import log
from ktserve.operators import Embedding, Experts, Linear
from ktserve.operators.activation import has_fused_activation
from ktserve.operators.looped_experts import LoopedExperts
from ktserve.operators.own_forward import (
    AttentionCall,
    OwnEmbedding,
    OwnForward,
    OwnHead,
    PagedAttention,
)
from ktserve.planning.tracing import Trace, is_experts, refuse, trace
from ktserve.weights.conversions import IMAGE_EXPERTS


class AnyModel(nn.Module):
    """The text model and the head of `whole`, under the paths that every family has.

    `operators` has the class for each module that one of ours can replace.
    """

    whole: Any

    def __init__(self, whole: Any) -> None:
        super().__init__()
        vars(self)["whole"] = whole
        self.model, self.lm_head = _text_model(whole), whole.lm_head
        self.config = config = self.model.config
        config.tie_word_embeddings = self.lm_head.weight is self.model.embed_tokens.weight
        config.output_router_logits = whole.config.output_router_logits = False
        for module in list(self.modules()):
            module._modules.pop(IMAGE_EXPERTS, None)
            if isinstance(module, nn.Conv1d):
                refuse(whole, module, "convolves over tokens, for which there is no cache")
            if "longrope" in str(getattr(module, "rope_type", "")):
                refuse(whole, module, "changes with the text's length, which cached keys cannot")
        _compute_buffers(whole, self.model)
        traced = trace(whole, config.max_position_embeddings)
        # Any other kind acts through transformers' cache, and so looks plain without one.
        layer_types = getattr(config, "layer_types", None) or []
        for layer, kind in zip(self.model.layers, layer_types, strict=False):
            if kind not in ("full_attention", "sliding_attention"):
                refuse(whole, layer, f"is a layer of the kind {kind}, for which there is no cache")
        self._check_reads(traced)
        for module, call in traced.calls.items():
            module.paged = call
        for module in (self.model, self.lm_head):
            vars(module).update(whole=whole, output_class=traced.output_class)
        if not hasattr(self.model, "rotary_emb"):
            self.model.rotary_emb = nn.Identity()
        self.model.rotary_emb.is_applied_by_model = True
        config.num_experts_per_tok = traced.top_k
        kinds = ((path, self._operator(path, each, traced)) for path, each in self.named_modules())
        self.operators = {path: kind for path, kind in kinds if kind}

    def _check_reads(self, traced: Trace) -> None:
        ours = set(self.modules())
        for module in self.whole.modules():
            tensors = module._parameters | module._buffers
            for name, weight in tensors.items():
                is_read = id(weight) in traced.readers
                if weight is not None and weight.is_meta and is_read != (module in ours):
                    reason = "is needed for text" if is_read else "nothing reads"
                    refuse(self.whole, module, f"has the weight `{name}`, which {reason}")

    def _operator(self, path: str, module: Any, traced: Trace) -> type[nn.Module] | None:
        if path == "model":
            return OwnForward
        if isinstance(module, AttentionCall):
            return PagedAttention
        if is_experts(module):
            if not path.endswith(".experts"):
                refuse(self.whole, module, "holds experts under another name than `experts`")
            return Experts if _has_fused_kernels(module, self.config) else LoopedExperts
        if not isinstance(module, nn.Linear | nn.Embedding):
            return None
        # A weight that other code reads has to be expanded.
        owners = {module, self.model.embed_tokens, self.lm_head}
        is_private = traced.readers[id(module.weight)] <= owners
        if path == "lm_head":
            if not (is_private and _is_plain_linear(module)):
                refuse(self.whole, module, "is not a plain linear layer")
            return OwnHead
        if is_private and isinstance(module, nn.Embedding):
            return Embedding if type(module).forward is nn.Embedding.forward else OwnEmbedding
        return Linear if is_private and _is_plain_linear(module) else None

    def log_what_is_slow(self) -> None:
        log.warning(
            "No family file names %s: it runs its own forward, with our attention, linears and "
            "experts, which is slower",
            type(self.whole).__name__,
        )
        if looped := [path for path, kind in self.operators.items() if kind is LoopedExperts]:
            log.warning(
                "No fused kernel computes %s and %d more: those experts run one by one, with no "
                "expert cache",
                *(looped[0], len(looped) - 1),
            )
        if any(call.needs_cpu for call in self.modules() if isinstance(call, AttentionCall)):
            log.warning("Attention over heads that are wider than 256 runs on the CPU")


def _text_model(whole: Any) -> Any:
    inner = getattr(whole, "model", whole)
    text = getattr(inner, "language_model", inner)
    if not all(map(hasattr, (whole, text, text), ("lm_head", "embed_tokens", "layers"))):
        refuse(whole, text, "has no `embed_tokens` and `layers`, or no `lm_head` beside it")
    return text


def _compute_buffers(whole: Any, text: PreTrainedModel) -> None:
    """Gives values to the buffers that no file holds, as transformers does when it loads."""
    for module in text.modules():
        names = [
            n for n in module._non_persistent_buffers_set if module._buffers.get(n) is not None
        ]
        for name in names:
            if not getattr(module, name).is_floating_point():
                refuse(whole, module, f"has the buffer `{name}`, which does not hold floats")
            module._buffers[name] = torch.full_like(getattr(module, name), torch.nan, device="cpu")
        if names:
            with torch.no_grad():
                text._init_weights(module)
        for name in names:
            if getattr(module, name).isnan().any():
                refuse(whole, module, f"has the buffer `{name}`, which nothing computes")


def _is_plain_linear(linear: Any) -> bool:
    """A subclass is tried on a small weight, as some only choose the precision."""
    if type(linear).forward is nn.Linear.forward:
        return True
    small, x, weight = copy.copy(linear), torch.eye(3) * 1e3, torch.arange(-3.0, 3).view(2, 3)
    small._parameters = {"weight": weight, "bias": None}
    try:
        return linear.bias is None and torch.equal(small.forward(x), x @ weight.T)
    # A router that derives from nn.Linear raises whatever the wrong sizes happen to cause.
    except Exception:
        return False


def _has_fused_kernels(experts: Any, config: Any) -> bool:
    if not experts.has_gate or experts._modules.keys() - {"act_fn"}:
        return False
    down = experts.down_proj
    width = down.shape[2 if experts.is_transposed else 1]
    return width == config.hidden_size and has_fused_activation(experts)
