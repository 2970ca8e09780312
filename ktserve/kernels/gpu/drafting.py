"""Moves an MTP head from pass to pass without the host.

The host cannot know how many of a stream's drafts a step will accept. So it lists the places that
a pass may run at, in a float64 table [streams, places, COLUMNS], and these kernels choose one.
Place 0 is that of the stream's first row in the step, and each other is one position further.

They do not start early, nor let the next kernel: attention reads positions before it waits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.sampling import PARAMETERS

# The step's row at that place and the draft that follows it, if it has them; the position, its row
# of angles and its slot; and then the parameters of the guess that a pass draws there.
_ROW, _DRAFT, _POSITION, _ANGLE_ROW, _SLOT, _DRAW = map(tl.constexpr, range(6))
COLUMNS = tl.constexpr(_DRAW.value + PARAMETERS.value)
NO_DRAFT = -2  # Not a token, nor a failed draw.
_BLOCK = tl.constexpr(1024)


class PassInputs(NamedTuple):
    """Each has a row for each stream."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    angle_rows: torch.Tensor
    slots: torch.Tensor
    states: torch.Tensor
    parameters: torch.Tensor
    places: torch.Tensor  # Where in the table it is.


@triton.jit
def _move(
    inputs: tl.tuple,
    own_table: tl.tensor,
    place: tl.tensor,
    token: tl.tensor,
    state: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    token_ids, positions, angle_rows, slots, states, parameters, places = inputs
    stream, entry, column = tl.program_id(0), own_table + place * COLUMNS, tl.arange(0, 8)
    tl.store(places + stream, place)
    tl.store(token_ids + stream, token)
    tl.store(positions + stream, tl.load(entry + _POSITION).to(tl.int32))
    tl.store(angle_rows + stream, tl.load(entry + _ANGLE_ROW).to(tl.int32))
    tl.store(slots + stream, tl.load(entry + _SLOT).to(tl.int32))
    draw = tl.load(entry + _DRAW + column, column < PARAMETERS).to(tl.float32)
    tl.store(parameters + stream * PARAMETERS + column, draw, column < PARAMETERS)
    for start in tl.static_range(0, WIDTH, _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        tl.store(states + stream * WIDTH + at, tl.load(state + at, at < WIDTH), at < WIDTH)


@triton.jit
def _accept(
    inputs: tl.tuple,
    table: tl.tensor,
    sampled: tl.tensor,
    step_states: tl.tensor,
    guesses: tl.tensor,
    PLACES: tl.constexpr,
    GUESSES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    stream, place = tl.program_id(0), tl.arange(0, ROWS)
    own_table, is_listed = table + stream * PLACES * COLUMNS, place < PLACES
    rows = tl.load(own_table + place * COLUMNS + _ROW, is_listed, other=0).to(tl.int32)
    drafts = tl.load(own_table + place * COLUMNS + _DRAFT, is_listed, other=0).to(tl.int32)
    accepted = tl.min(tl.where(tl.load(sampled + rows) == drafts, ROWS, place))
    row = tl.sum(tl.where(place == accepted, rows, 0))
    tl.store(guesses + stream * GUESSES, accepted)
    # A failed draw is negative. Its request is about to end, so any token will do.
    token = tl.maximum(tl.load(sampled + row), 0)
    _move(inputs, own_table, accepted, token, step_states + row * WIDTH, WIDTH)


@triton.jit
def _advance(
    inputs: tl.tuple,
    table: tl.tensor,
    drawn: tl.tensor,
    new_states: tl.tensor,
    guesses: tl.tensor,
    PLACES: tl.constexpr,
    GUESSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    stream = tl.program_id(0)
    place, token = tl.load(inputs[6] + stream) + 1, tl.maximum(tl.load(drawn + stream), 0)
    tl.debug_barrier()  # Every thread has the old place before one stores the new.
    own_guesses, own_table = guesses + stream * GUESSES, table + stream * PLACES * COLUMNS
    tl.store(own_guesses + place - tl.load(own_guesses), token)
    _move(inputs, own_table, place, token, new_states + stream * WIDTH, WIDTH)


def accept(
    inputs: PassInputs,
    table: torch.Tensor,
    sampled: torch.Tensor,
    step_states: torch.Tensor,
    guesses: torch.Tensor,
) -> None:
    """Sets up the first pass, at each stream's last accepted row.

    A stream's row of `guesses` begins with the number of drafts that were accepted.
    """
    sizes = table.shape[1], guesses.shape[1], step_states.shape[1]
    rows = triton.next_power_of_2(guesses.shape[1])
    _accept[(len(inputs.token_ids),)](
        tuple(inputs), table, sampled, step_states, guesses, *sizes, rows
    )


def advance(
    inputs: PassInputs,
    table: torch.Tensor,
    drawn: torch.Tensor,
    new_states: torch.Tensor,
    guesses: torch.Tensor,
) -> None:
    """Adds what a pass drew to `guesses`, and sets up the next pass."""
    sizes = table.shape[1], guesses.shape[1], new_states.shape[1]
    _advance[(len(drawn),)](tuple(inputs), table, drawn, new_states, guesses, *sizes)
