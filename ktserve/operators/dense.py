"""Operators that treat every token alike. They take and return what the originals do."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ktserve.kernels.interface import Norm
from ktserve.kernels.runtime import Runtime
from ktserve.operators.base import KernelOperator, as_rows, behaves_as
from ktserve.weights.tensors import StoredTensor


class Embedding(KernelOperator):
    """A table in RAM is read in place by `out_device`, so that the look-up is part of its graph."""

    replayable = True

    def inspect(self) -> None:
        self.require(isinstance(self.orig_module, nn.Embedding), "a torch.nn.Embedding")

    @property
    def step_device(self) -> str:
        return self.out_device if self.generate_device == "cpu" else self.generate_device

    def matrices(self) -> Iterator[StoredTensor]:
        yield self.stored("weight")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        if self.step_device == self.generate_device:
            self.table = self.kernels.load_matrix(self.stored("weight"))
        else:
            self.table = runtime.gpus[self.step_device].load_matrix_in_ram(self.stored("weight"))

    def forward(self, ids: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        rows = self.kernels.embed(self.table, ids.reshape(-1).int().contiguous(), scale)
        return rows.view(*ids.shape, -1)


class Linear(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self.require(isinstance(self.orig_module, nn.Linear), "a torch.nn.Linear")

    def matrices(self) -> Iterator[StoredTensor]:
        yield self.stored("weight")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self.matrix = self.kernels.load_matrix(self.stored("weight"))
        self.bias = None if self.orig_module.bias is None else self.load_vector("bias")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernels.linear([self.matrix], self.bias, as_rows(x)).view(*x.shape[:-1], -1)


class SideBySide:
    """Projections of one input, concatenated: a single kernel call where the rules allow it."""

    def __init__(self, owner: KernelOperator, projections: Sequence[nn.Module]) -> None:
        self._kernels = owner.kernels
        self._projections = projections
        ours = [p for p in projections if behaves_as(p, Linear) and p.kernels is owner.kernels]
        biases = [linear.bias for linear in ours if linear.bias is not None]
        joined = len(ours) == len(projections) and len(biases) in (0, len(ours))
        self._matrices = [linear.matrix for linear in ours] if joined else None
        self._bias = torch.cat(biases) if biases else None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._matrices:
            return self._kernels.linear(self._matrices, self._bias, x)
        return torch.cat([projection(x) for projection in self._projections], dim=-1)


class RMSNorm(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self.require_attributes("weight", "variance_epsilon")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self.norm = Norm(self.load_vector("weight"), self.orig_module.variance_epsilon)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernels.add_and_norm(as_rows(x), None, 0.0, self.norm, 1.0).view(x.shape)


class GatedMLP(KernelOperator):
    replayable = True

    def inspect(self) -> None:
        self.require_attributes("gate_proj", "up_proj", "down_proj")
        self.require(self.config.hidden_act == "silu", "the silu activation")

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self._gate_up = SideBySide(self, [self.gate_proj, self.up_proj])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.kernels.swiglu(self._gate_up(as_rows(x)))).view(x.shape)
