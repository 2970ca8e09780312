"""Linear attention by the gated delta rule. Its cache is a fixed state for each sequence."""

import math
from collections.abc import Sequence

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.layers import DeltaLayer, Norm
from ktserve.kernels.sizes import PIECE_TOKENS
from ktserve.operators.base import Mixer, is_power_of_two
from ktserve.operators.dense import MergedLinear
from ktserve.operators.runtime import Runtime

# For a token and head of a prompt on a GPU: two rows of a chunk in halves, and its decays.
_SOLVED_BYTES = 2 * 2 * 64 + 16


class DeltaRule(Mixer):
    """What both kinds have: a history for the convolution, and a matrix for each head."""

    layer: DeltaLayer
    verifies_drafts = True
    _PIECE_TOKENS = 2 * PIECE_TOKENS

    def size_state(self, heads: int, key_dim: int, value_dim: int) -> None:
        self.require(self.config.hidden_act == "silu", "the silu activation")
        fits = is_power_of_two(key_dim, value_dim) and min(key_dim, value_dim) >= 16
        self.require(fits, "head widths that are powers of two, from 16 up")
        self._shapes = [(self.conv_kernel_size - 1, self.conv_dim), (heads, key_dim, value_dim)]
        self.state_bytes = torch.float32.itemsize * sum(map(math.prod, self._shapes))

    def rule_bytes(self, tokens: int, gate_width: int, decayed_width: int) -> int:
        """For the projections, their convolution, and the output with its copy for a product.

        On a GPU the convolution is in halves, and what solves its chunks goes before the output.
        """
        heads, _, dim = self._shapes[1]
        inputs, output = 4 * (self.conv_dim + heads * dim + gate_width), 6 * heads * dim
        tokens = min(tokens, self._PIECE_TOKENS)
        if self.generate_device == "cpu":
            return tokens * (inputs + 4 * self.conv_dim + output)
        solved = heads * _SOLVED_BYTES + 2 * decayed_width
        return tokens * (inputs + 2 * self.conv_dim + max(solved, output))

    def new_states(self, runtime: Runtime) -> list[torch.Tensor]:
        slots = runtime.state_slots
        return [self.kernels.zeros((slots, *shape), torch.float32) for shape in self._shapes]

    def load_filter(self) -> torch.Tensor:
        weights = self.gguf_loader.read(f"{self.key}.conv1d.weight")
        return torch.from_numpy(weights[:, 0].T.copy()).to(self.kernels.device)

    def state_tensors(self) -> list[torch.Tensor]:
        return [self.layer.histories, self.layer.states]

    def forward(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        return batch.to(x.device).in_pieces(self._PIECE_TOKENS, self._mix, x)


class GatedDeltaNet(DeltaRule):
    replayable = True
    absorbed = ("conv1d", "norm")

    def inspect(self) -> None:
        self.require_attributes("conv1d", "A_log", "dt_bias", "norm", "out_proj")
        self.size_state(self.num_v_heads, self.head_k_dim, self.head_v_dim)

    def workspace_bytes(self, tokens: int) -> int:
        return self.rule_bytes(tokens, 2 * self.num_v_heads, decayed_width=0)

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)

        def projections(*names: str) -> MergedLinear:
            found = (self._modules.get(f"in_proj_{name}") for name in names)
            return MergedLinear(self, [module for module in found if module])

        self._qkvz, self._ba = projections("qkvz", "qkv", "z"), projections("ba", "b", "a")
        self._all = projections("qkvz", "qkv", "z", "ba", "b", "a")
        histories, states = self.new_states(runtime)
        self.layer = DeltaLayer(
            self.num_k_heads,
            self.gguf_loader.changes.tiles_value_heads,
            self.load_filter(),
            -self.load_vector("A_log").exp(),
            self.load_vector("dt_bias"),
            Norm(self.load_vector("norm.weight"), self.norm.variance_epsilon),
            histories,
            states,
            sigmoid_gate=getattr(self.norm, "activation", None) == "sigmoid",
        )

    def _mix(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.out_proj(self.kernels.delta_net(self.layer, batch, *self._project(x)))

    def _project(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        """A GPU's kernels take columns of a wider tensor, which saves a launch."""
        if self.generate_device == "cpu":
            return self._qkvz(x), self._ba(x)
        return self._all(x).tensor_split([-2 * self.num_v_heads], dim=1)


class ChannelDeltaNet(DeltaRule):
    """Kimi delta attention (KDA): each key channel decays at its own, bounded rate."""

    replayable = True
    absorbed = ("conv1d", "o_norm")

    def inspect(self) -> None:
        self.require_attributes("q_proj", "k_proj", "v_proj", "b_proj", "g_a_proj", "forget_gate")
        self._least = getattr(self.forget_gate, "safe_gate_lower_bound", None) or 0
        self.require(self._least < 0, "a negative gate_lower_bound")
        self.size_state(self.num_heads, self.head_dim, self.head_dim)

    def workspace_bytes(self, tokens: int) -> int:
        return self.rule_bytes(
            tokens, self.num_heads + self.qkv_dim, decayed_width=3 * self.qkv_dim
        )

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self._qkv = MergedLinear(self, [self.q_proj, self.k_proj, self.v_proj])
        histories, states = self.new_states(runtime)
        self.layer = DeltaLayer(
            self.num_heads,
            False,
            self.load_filter(),
            -self.load_vector("forget_gate.A_log").exp(),
            self.load_vector("forget_gate.dt_bias"),
            Norm(self.load_vector("o_norm.weight"), self.o_norm.variance_epsilon),
            histories,
            states,
            sigmoid_gate=True,
            least_log_decay=float(self._least),
        )

    def _mix(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        z = self.g_b_proj(self.g_a_proj(x))
        a = self.forget_gate.f_b_proj(self.forget_gate.f_a_proj(x))
        inputs = (self._qkv(x), self.b_proj(x), z, a)
        return self.o_proj(self.kernels.delta_net(self.layer, batch, *inputs))
