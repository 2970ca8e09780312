"""The mixture-of-experts block and its parts. They take and return what the originals do."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ktserve.errors import StartupError
from ktserve.kernels.layers import Routing, TokenExperts
from ktserve.operators.activation import experts_activation
from ktserve.operators.base import KernelOperator, as_rows, behaves_as
from ktserve.operators.runtime import Runtime
from ktserve.settings import EXPERT_BACKENDS
from ktserve.weights.tensors import StoredExpert, StoredTensor

if TYPE_CHECKING:
    from ktserve.experts.hybrid import Shared

_CHOICE_BIAS = "e_score_correction_bias"
_SCALE = "routed_scaling_factor"
_TOKEN_TABLE = "tid2eid"


class Router(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self.require_attributes("weight", "top_k")
        original = self.orig_module
        is_given_bias = _CHOICE_BIAS in inspect.signature(original.forward).parameters
        sigmoid = is_given_bias or hasattr(original, _CHOICE_BIAS)
        if softplus := hasattr(original, "score_fn"):
            self.require(self.config.scoring_func == "sqrtsoftplus", "sqrtsoftplus scores")
        method = getattr(original, "topk_method", None)
        groups = 1 if method == "greedy" else getattr(original, "num_group", None) or 1
        self.routing = Routing(
            original.top_k,
            renormalise=bool(getattr(original, "norm_topk_prob", method is None)),
            sigmoid=sigmoid and not softplus,
            scale=float(getattr(original, _SCALE, 1.0)),
            groups=groups,
            kept_groups=original.topk_group if groups > 1 else 1,
            rank_by_two=sigmoid,
            softplus=softplus,
        )
        size, uneven = divmod(len(original.weight), groups)
        fits = 0 < self.routing.kept_groups <= groups
        self.require(
            fits and not uneven and 0 < original.top_k <= size * self.routing.kept_groups,
            "equal groups, of which those kept hold enough experts",
        )
        # Weights are always in the middle. Which end has the ids depends on transformers' release.
        self._ids_first = not (
            sigmoid or softplus or original(original.weight[:1])[0].is_floating_point()
        )

    def matrices(self) -> Iterator[StoredTensor]:
        yield self.stored("weight")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self.matrix = self.kernels.load_matrix(self.stored("weight"))
        self._logit_bias, self._choice_bias = (
            self.load_vector(leaf) if hasattr(self.orig_module, leaf) else None
            for leaf in ("bias", _CHOICE_BIAS)
        )
        self._table = self._load_table() if hasattr(self.orig_module, _TOKEN_TABLE) else None

    def _load_table(self) -> torch.Tensor:
        table, experts = self.stored(_TOKEN_TABLE).to_floats(), len(self.orig_module.weight)
        if table.min() < 0 or table.max() >= experts or not np.diff(np.sort(table)).all():
            raise StartupError(
                f"{self.key}.{_TOKEN_TABLE} must give each token {self.top_k} different experts "
                f"of the {experts}, and does not; use the model's original weights"
            )
        return torch.from_numpy(table.astype(np.int32)).to(self.kernels.device)

    def forward(
        self, x: torch.Tensor, extra: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """`extra` is the token ids if they choose the experts, or else a bias of the choice."""
        logits = self.kernels.linear([self.matrix], self._logit_bias, as_rows(x))
        bias, fixed = self._choice_bias if extra is None else extra, None
        if self._table is not None:
            assert extra is not None
            bias, fixed = None, TokenExperts(self._table, extra.reshape(-1).int())
        ids, weights = self.kernels.route(logits, self.routing, bias, fixed)
        return (ids, weights, logits) if self._ids_first else (logits, weights, ids)


class Experts(KernelOperator):
    """Experts in RAM with a GPU as `out_device` are shared between the two."""

    replayable = True
    _as_in_files: list[StoredExpert]

    def __init__(
        self, *args: Any, backend: str = "llamafile", generate_op: object = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.use_backend("AMXINT4" if generate_op == "KExpertsMarlin" else backend)

    def use_backend(self, backend: str) -> None:
        """Most names only choose a kernel elsewhere. A few ask for the weights to be quantised."""
        name = str(backend).upper()
        self.require(name in EXPERT_BACKENDS, f"a backend among {', '.join(EXPERT_BACKENDS)}")
        if bits := EXPERT_BACKENDS[name]:
            self.stored_experts = [expert.quantised(bits) for expert in self._as_in_files]

    def inspect(self) -> None:
        self.require_attributes("gate_up_proj", "down_proj")
        activation = experts_activation(self)
        self._as_in_files = self.stored_experts = [
            replace(expert, activation=activation) for expert in self.gguf_loader.experts(self.key)
        ]

    @property
    def step_device(self) -> str:
        return self.out_device if self.generate_device == "cpu" else self.generate_device

    def matrices(self) -> Iterator[StoredTensor]:
        for expert in self.stored_experts:
            yield from expert

    def workspace_bytes(self, tokens: int) -> int:
        return (
            tokens * self.config.num_experts_per_tok * (2 * self.stored_experts[0].gate.rows + 32)
        )

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self._hybrid = None
        self._experts: Any
        if self.step_device != self.generate_device:
            self._hybrid = runtime.hybrids[self.step_device]
            self._layer = self._hybrid.store.add_layer(self.stored_experts)
        elif self.generate_device == "cpu" and runtime.store:
            layer = runtime.store.add_layer(self.stored_experts)
            self._experts, self._counted = runtime.store.layer(layer), runtime.store.sets[layer]
        else:
            self._experts = self._counted = self.kernels.load_experts(self.stored_experts)

    def usage(self) -> tuple[list[float], list[bool]]:
        """How much each expert is used, where that is counted, and whether it is in VRAM."""
        count = len(self.stored_experts)
        if self._hybrid:
            cache, layer = self._hybrid.cache, self._layer
            return cache.scores[layer, :count].tolist(), (cache.table[layer, :count] != 0).tolist()
        if self.generate_device == "cpu":
            return self._counted.native.picks(), [False] * count
        return [0.0] * count, [True] * count

    def forward(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        meanwhile: Callable[[], object] | None = None,
    ) -> torch.Tensor:
        if self._hybrid:
            return self._hybrid.run(self._layer, *_for_kernels(x, ids, weights), meanwhile)
        return self.kernels.experts(self._experts, *_for_kernels(x, ids, weights))

    def with_shared(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, shared: "Shared"
    ) -> torch.Tensor:
        """The sum with a shared expert. `shared` may be called more than once."""
        if self._hybrid:
            return self._hybrid.run(self._layer, *_for_kernels(x, ids, weights), shared, shared)
        return self.kernels.add_gated(self(x, ids, weights), *shared())


def _for_kernels(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return x.contiguous(), ids.long().contiguous(), weights.float().contiguous()


class MoEBlock(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self._router_name = "router" if "router" in self._modules else "gate"
        self._shared_name = next((n for n in self._modules if n.startswith("shared_expert")), None)
        self.require({self._router_name, "experts"} <= set(self._modules), "a router and experts")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        has_bias = hasattr(self.orig_module, _CHOICE_BIAS)
        self._router_extras = [self.load_vector(_CHOICE_BIAS)] if has_bias else []
        # A block may hold the scale that most leave to the router. Ours applies it for nothing.
        router = getattr(self, self._router_name)
        self._scale = 1.0 if hasattr(router, _SCALE) else getattr(self.orig_module, _SCALE, 1.0)
        if self._scale != 1 and behaves_as(router, Router):
            router.routing, self._scale = router.routing._replace(scale=float(self._scale)), 1.0

    def forward(self, x: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        rows, extras = as_rows(x), self._router_extras if token_ids is None else [token_ids]
        shared = self.kernels.beside(partial(self._shared, rows)) if self._shared_name else None
        first, weights, last = getattr(self, self._router_name)(rows, *extras)
        ids = last if first.is_floating_point() else first
        weights = weights if self._scale == 1 else weights * self._scale
        if shared is None:
            return self.experts(rows, ids, weights).view(x.shape)
        if behaves_as(self.experts, Experts) and self.experts.kernels is self.kernels:
            return self.experts.with_shared(rows, ids, weights, shared).view(x.shape)
        routed = self.experts(rows, ids, weights)
        return self.kernels.add_gated(routed.contiguous(), *shared()).view(x.shape)

    def _shared(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        gate = self._modules.get("shared_expert_gate")
        return getattr(self, self._shared_name or "")(rows), gate(rows) if gate else None
