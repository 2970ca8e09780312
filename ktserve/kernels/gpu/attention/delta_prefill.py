"""The delta rule for prompts, on tensor cores. delta_chunks.py has the formulas.

Products take float16 operands. The state and all sums are float32.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.convolution import convolve_prompts
from ktserve.kernels.gpu.attention.delta_chunks import CHUNK, chunk_number, solve_chunks
from ktserve.kernels.gpu.attention.delta_heads import (
    DeltaInputs,
    head_sizes,
    key_head_of,
    normalise_and_gate,
)
from ktserve.kernels.gpu.attention.shared_memory import has_large_shared_memory
from ktserve.kernels.gpu.attention.state_slots import is_slot, read_prompt
from ktserve.kernels.gpu.quant.fields import INTERPRETED
from ktserve.kernels.layers import Convolution, DeltaLayer

# Of products. The interpreter does not round them, so that tests there see any other error.
_OPERANDS = torch.float32 if INTERPRETED else torch.float16
_COLUMNS = 64


@triton.jit(do_not_specialize=["first_sequence"])
def _scan_chunks(
    mixed: tl.tensor,
    triangles: tl.tensor,
    decayed: tl.tensor,
    decays: tl.tensor,
    memory: tl.tensor,
    token_starts: tl.tensor,
    states: tl.tensor,
    first_sequence: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILED: tl.constexpr,
    LEAST: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Some columns of a head's state go through a prompt. Outputs replace the values in `mixed`.

    All is transposed. What depends on the state is then the left operand of every product, which
    tensor cores take from registers.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * DIM
    OPERAND: tl.constexpr = mixed.dtype.element_ty
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    first, count, read, write, snapshot, after = read_prompt(token_starts, states, sequence)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    place, key_at = tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)[None, :]
    i, j = place[:, None], place[None, :]
    v_at = i * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * DIM + column[None, :]
    memory += (head * KEY_DIM + key_at) * DIM + column[:, None]
    state = tl.load(memory + read * SLOT, is_slot(read, memory), other=0.0)
    for part in range(tl.where(snapshot >= 0, 0, 1), 2):
        end = tl.where(part == 0, after, count)
        for start in tl.range(part * after, end, CHUNK, num_stages=STAGES):
            length, token = end - start, first + start
            own, rows = token * HEADS + head, mixed + token * CHANNELS
            number = chunk_number(token, sequence, part) * HEADS + head
            if LEAST != 0:
                at = decayed + own * (3 * KEY_DIM) + (i * (3 * HEADS * KEY_DIM) + key_at)
                queries = tl.load(at, i < length, other=0.0)
                keys = tl.load(at + KEY_DIM, i < length, other=0.0)
                lasting_keys = tl.load(at + 2 * KEY_DIM, i < length, other=0.0)
                whole = tl.load(decays + number * KEY_DIM + key_at)
                from_start, to_end = 1.0, 1.0
            else:
                at = (
                    rows
                    + key_head_of(head, KEY_HEADS, HEADS, TILED) * KEY_DIM
                    + (i * CHANNELS + key_at)
                )
                queries = tl.load(at, i < length, other=0.0)
                keys = tl.load(at + KEY_HEADS * KEY_DIM, i < length, other=0.0)
                lasting_keys = keys
                from_start = tl.load(decays + 2 * number * CHUNK + j)
                to_end = tl.load(decays + (2 * number + 1) * CHUNK + j)
                whole = tl.min(from_start, axis=1, keep_dims=True)
            at = triangles + own * (2 * CHUNK) + (i * (2 * HEADS * CHUNK) + j)
            inverse = tl.load(at, i < length, other=0.0)
            overlaps = tl.load(at + CHUNK, i < length, other=0.0)
            values = tl.trans(tl.load(rows + v_at, i < length, other=0.0))
            rounded = state.to(OPERAND)
            recalled = tl.dot(rounded, tl.trans(keys)) * from_start
            # Times I, as Triton loads only the operands of products ahead into shared memory.
            unexplained = tl.dot(values, (i == j).to(OPERAND), -recalled)
            result = tl.dot(rounded, tl.trans(queries)) * from_start
            updates = tl.dot(unexplained.to(OPERAND), tl.trans(inverse))
            result = tl.dot(updates.to(OPERAND), tl.trans(overlaps), result)
            state = tl.dot((updates * to_end).to(OPERAND), lasting_keys, state * whole)
            tl.store(rows + v_at, tl.trans(result.to(OPERAND)), i < length)
        tl.store(memory + tl.where(part == 0, snapshot, write) * SLOT, state)


def _apply_rule(layer: DeltaLayer, batch: Batch, inputs: DeltaInputs, mixed: torch.Tensor) -> None:
    (_, heads, key_dim, dim), singles = layer.states.shape, batch.single_token_sequences
    chunk, prompts = CHUNK.value, batch.sequences - singles
    triangles, decayed = mixed.new_empty(batch.tokens, heads, 2, chunk), None
    if layer.least_log_decay:
        decayed = mixed.new_empty(batch.tokens, heads, 3, key_dim)
    chunks = batch.tokens // chunk + 2 * batch.sequences
    decays = inputs.a.new_empty(chunks, heads, max(key_dim, 2 * chunk))
    shared = {"triangles": triangles, "decayed": decayed, "decays": decays, **head_sizes(layer)}
    shared |= {"token_starts": batch.token_starts, "states": batch.states}
    solve_chunks[heads, triton.cdiv(batch.longest_run, chunk) + 1, prompts](
        *(mixed, inputs.b, inputs.a, inputs.b.stride(0), inputs.a.stride(0)),
        rates=layer.rates,
        rate_biases=layer.rate_biases,
        first_sequence=singles,
        **shared,
    )
    columns = min(dim, _COLUMNS)
    _scan_chunks[dim // columns, heads, prompts](
        mixed,
        memory=layer.states,
        first_sequence=singles,
        **shared,
        COLUMNS=columns,
        STAGES=3 if has_large_shared_memory() and not layer.least_log_decay else 2,
    )


def prefill(layer: DeltaLayer, batch: Batch, inputs: DeltaInputs) -> torch.Tensor:
    """The step's output. The rows of its single tokens are left to be filled in."""
    (_, heads, key_dim, dim), singles = layer.states.shape, batch.single_token_sequences
    mixed = inputs.qkv.new_empty(batch.tokens, layer.filter.shape[1], dtype=_OPERANDS)
    convolution = Convolution(layer.filter, layer.histories)
    convolve_prompts(convolution, batch, inputs.qkv, mixed, key_dim, 2 * layer.key_heads)
    _apply_rule(layer, batch, inputs, mixed)
    out = inputs.qkv.new_empty(batch.tokens, heads * dim)
    normalise_and_gate(layer, range(singles, batch.tokens), mixed, inputs.z, out)
    return out
