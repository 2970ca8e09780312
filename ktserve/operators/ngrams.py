"""Adds embeddings of the last few tokens to the residual streams (PLE)."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.layers import Convolution
from ktserve.kernels.sizes import MOST_CAPTURED_TOKENS
from ktserve.operators.base import Mixer
from ktserve.operators.connections import stream_norm
from ktserve.operators.dense import MergedLinear
from ktserve.operators.ngram_rows import RowReader
from ktserve.operators.runtime import Runtime

_NORMS = ("norm_key", "norm_query", "norm_conv")


class NgramMixer(Mixer):
    """The host hashes a step's tokens and reads their rows, by `fetch`, before this layer runs."""

    replayable = True
    absorbed = ("ple_embedding", "conv1d", *_NORMS)
    verifies_drafts = True

    def inspect(self) -> None:
        self.require_attributes("key_proj", "value_proj", *self.absorbed)
        self.table = self.gguf_loader.ngram_tables[f"{self.key}.ple_embedding"]
        self._history = (self.short_conv_state_len, self.conv1d.in_channels)
        self.state_bytes = torch.float32.itemsize * self._history[0] * self._history[1]

    def workspace_bytes(self, tokens: int) -> int:
        return tokens * (6 * self.key_proj.in_features + 14 * self.key_proj.out_features)

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        assert self.table.hash
        self.hash, self._reader = self.table.hash, RowReader(self.table, runtime.cpu)
        self._project = MergedLinear(self, [self.key_proj, self.value_proj])
        self.norms = [stream_norm(self, name) for name in _NORMS]
        # A dilated filter is a longer one with zeros between its taps.
        taps = self.kernels.zeros((self._history[0] + 1, self._history[1]), torch.float32)
        taps[:: self.conv1d.dilation[0]] = self.load_vector("conv1d.weight")[:, 0].T
        histories = self.kernels.zeros((runtime.state_slots, *self._history), torch.float32)
        self.convolution = Convolution(taps, histories)
        # A graph finds its rows here. Those of a longer step are held only until it reads them.
        shape = (MOST_CAPTURED_TOKENS, self.key_proj.in_features)
        self._fixed_rows = self.kernels.zeros(shape, torch.float32)
        self._long_rows: list[Future[torch.Tensor]] = []
        self._thread, self._long_job = ThreadPoolExecutor(1, "ngrams"), runtime.cpu.long_job

    def state_tensors(self) -> list[torch.Tensor]:
        return [self.convolution.histories]

    def fetch(self, ngrams: np.ndarray) -> None:
        """Takes what NgramHash.rows does, for each token of the next step."""
        if len(ngrams) <= len(self._fixed_rows):
            self._fixed_rows[: len(ngrams)].copy_(self._read(ngrams), non_blocking=True)
            return
        self._long_job.acquire()
        self._long_rows = [self._thread.submit(self._read_as_long_job, ngrams)]

    def _read_as_long_job(self, ngrams: np.ndarray) -> torch.Tensor:
        try:
            return self._read(ngrams)
        finally:
            self._long_job.release()

    def _read(self, ngrams: np.ndarray) -> torch.Tensor:
        rows = self.hash.rows(ngrams).ravel()
        return self._reader.read(rows, pinned=self._fixed_rows.is_cuda).view(len(ngrams), -1)

    def forward(self, streams: torch.Tensor, batch: Batch) -> None:
        """`streams` are on its device, and are changed in place."""
        rows = self._fixed_rows[: len(streams)]
        if len(rows) < len(streams):
            rows = self._long_rows.pop().result().to(rows.device, non_blocking=True)
        gated = self.kernels.streams.add_by_keys(streams, self._project(rows), self.norms)
        mixed = self.kernels.convolve(self.convolution, batch.to(rows.device), gated.flatten(1))
        self.kernels.add_gated(streams.flatten(1), mixed, None)
