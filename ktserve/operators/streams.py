"""The layer loop of a model whose residual is several streams, side by side in each row."""

from typing import Any

import torch
from torch import nn

from ktserve.kernels.batch import Batch
from ktserve.kernels.streams import Pending
from ktserve.operators.runtime import Runtime
from ktserve.operators.trunk import Trunk, feed_forward, mixer_of

# What families call a connection: before the mixer, before the MLP, and at the end.
_BEFORE_MIXER = ("attn_hc", "attn_hyper_connection")
_BEFORE_MLP = ("ffn_hc", "mlp_hyper_connection")
LAST_CONNECTIONS = ("hc_head", "hyper_connection_mixer")


def _child(module: nn.Module, names: tuple[str, ...]) -> Any:
    return next((module._modules[name] for name in names if name in module._modules), None)


def last_connection(model: nn.Module) -> Any:
    return _child(model, LAST_CONNECTIONS)


def has_streams(model: nn.Module) -> bool:
    return last_connection(model) is not None


class _Residual:
    """A branch's output stays pending, so that the next connection can add it as it reads."""

    def __init__(self, streams: torch.Tensor) -> None:
        self.streams = streams
        self.pending: Pending | None = None

    def read(self, connection: Any, norm: nn.Module | None) -> tuple[torch.Tensor, Any]:
        self._connection = connection
        self.streams = self.streams.to(connection.kernels.device)
        pending, self.pending = self.pending, None
        return connection(self.streams, pending, norm)

    def settled(self) -> torch.Tensor:
        if self.pending:
            self._connection.settle(self.streams, self.pending)
            self.pending = None
        return self.streams


class StreamTrunk(Trunk):
    replayable = True

    def inspect(self) -> None:
        self.require_attributes("embed_tokens", "layers")
        config, self._embedding_scale = self.config, 1.0
        self.stream_count = getattr(config, "hc_mult", None) or config.hc_count
        self.require(
            self.stream_count in (2, 4, 8) and config.hidden_size % 8 == 0,
            "2, 4 or 8 streams, and a hidden size that is a multiple of 8",
        )

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self._first_kernels = _child(self.layers[0], _BEFORE_MIXER).kernels

    def run(self, units: range, batch: Batch, residual: torch.Tensor) -> torch.Tensor:
        count = len(self.layers)
        if 0 in units:
            residual = self._embed(residual)
            if batch.images:
                batch.images.embed(residual)
        if not (layers := [unit for unit in units if unit > 0]):
            return residual
        if residual.shape[1] == self.config.hidden_size:
            x = residual.to(self._first_kernels.device).contiguous()
            residual = self._first_kernels.streams.spread(x, self.stream_count)
        state = _Residual(residual.contiguous().view(len(residual), self.stream_count, -1))
        for unit in layers:
            if unit > count:
                return state.read(last_connection(self), self._modules.get("norm"))[0]
            rows = batch.logit_rows if unit == count else None
            self._run_layer(self.layers[unit - 1], state, batch, rows)
            if not len(state.streams):
                return state.streams[:, 0]
        return state.settled().flatten(1)

    def width_before(self, unit: int) -> int:
        is_inside = 1 < unit <= len(self.layers) + 1
        return self.config.hidden_size * (self.stream_count if is_inside else 1)

    def _run_layer(
        self, layer: nn.Module, state: _Residual, batch: Batch, rows: torch.Tensor | None
    ) -> None:
        """Past its mixer, only `rows` are kept."""
        if ngrams := _child(layer, ("ple",)):
            state.streams = state.settled().to(ngrams.kernels.device)
            ngrams(state.streams, batch)
        x, shares = state.read(_child(layer, _BEFORE_MIXER), layer._modules.get("input_layernorm"))
        branch = mixer_of(layer)(x, batch)
        if rows is not None:
            kept = (each[rows.to(each.device)] for each in (state.streams, branch, shares))
            state.streams, branch, shares = kept
            if not len(rows):
                return
        state.pending = branch.contiguous(), shares
        norm = layer._modules.get("post_attention_layernorm")
        x, shares = state.read(_child(layer, _BEFORE_MLP), norm)
        if getattr(mlp := layer.get_submodule("mlp"), "is_hash", False):
            ids = batch.token_ids if rows is None else batch.token_ids[rows]
            branch = mlp(x[None], ids.to(x.device))[0]
        else:
            branch = feed_forward(layer, x)
        state.pending = branch.contiguous(), shares
