"""The mixture-of-experts block and its parts. They take and return what the originals do."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ktserve.kernels.runtime import Runtime
from ktserve.operators.base import KernelOperator, as_rows
from ktserve.settings import EXPERT_BACKENDS
from ktserve.weights.tensors import StoredExpert, StoredTensor


class Router(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self.require_attributes("weight", "top_k")
        self.top_k = self.orig_module.top_k
        self.renormalise = getattr(self.orig_module, "norm_topk_prob", True)
        # Weights are always in the middle. Which end has the ids depends on transformers' release.
        self._ids_first = not self.orig_module(self.orig_module.weight[:1])[0].is_floating_point()

    def matrices(self) -> Iterator[StoredTensor]:
        yield self.stored("weight")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self.matrix = self.kernels.load_matrix(self.stored("weight"))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        logits = self.kernels.linear([self.matrix], None, as_rows(x))
        ids, weights = self.kernels.route(logits, self.top_k, self.renormalise)
        return (ids, weights, logits) if self._ids_first else (logits, weights, ids)


class Experts(KernelOperator):
    """Experts in RAM with a GPU as `out_device` are shared between the two."""

    replayable = True

    def __init__(self, *args: Any, backend: str = "llamafile", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_backend(backend)

    def use_backend(self, backend: str) -> None:
        """Most names only choose a kernel elsewhere. A few ask for the weights to be quantised."""
        name = str(backend).upper()
        self.require(name in EXPERT_BACKENDS, f"a backend among {', '.join(EXPERT_BACKENDS)}")
        if bits := EXPERT_BACKENDS[name]:
            stored = self.gguf_loader.experts(self.key)
            self.stored_experts = [StoredExpert(*(t.quantised(bits) for t in e)) for e in stored]

    def inspect(self) -> None:
        self.require_attributes("gate_up_proj", "down_proj")
        self.require(self.config.hidden_act == "silu", "the silu activation")
        self.stored_experts = self.gguf_loader.experts(self.key)

    @property
    def step_device(self) -> str:
        return self.out_device if self.generate_device == "cpu" else self.generate_device

    def matrices(self) -> Iterator[StoredTensor]:
        for expert in self.stored_experts:
            yield from expert

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        experts = runtime.kernels(self.generate_device).load_experts(self.stored_experts)
        if self.step_device == self.generate_device:
            self._run = partial(self.kernels.experts, experts)
        else:
            hybrid = runtime.gpus[self.step_device].hybrid
            self._run = partial(hybrid.run, hybrid.add_layer(experts))

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._run(x.contiguous(), ids.long().contiguous(), weights.float().contiguous())


class MoEBlock(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self._router_name = "router" if "router" in self._modules else "gate"
        self.require(set(self._modules) == {self._router_name, "experts"}, "a router and experts")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = as_rows(x)
        first, weights, last = getattr(self, self._router_name)(rows)
        ids = last if first.is_floating_point() else first
        return self.experts(rows, ids, weights).view(x.shape)
