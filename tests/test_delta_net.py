from dataclasses import replace
from functools import partial

import pytest
import torch

from ktserve.devices.cuda import CudaDevice
from ktserve.kernels import references
from ktserve.kernels.gpu.attention import delta_prefill
from ktserve.kernels.layers import Convolution, DeltaLayer
from ktserve.kernels.references import relative_error
from tests.devices import HAS_GPU, cpu_kernels, gpu_kernels, random_floats
from tests.test_attention import BOUNDS, make_batch, norm

KEY_DIM, DIM, SLOTS = 32, 16, 7
EXACT = 1e-4


def delta_layer(kernels, tiled=False, by_channel=False, key_heads=2, heads=4):
    device, channels = kernels.device, 2 * key_heads * KEY_DIM + heads * DIM
    biases = random_floats(2, heads * KEY_DIM if by_channel else heads)
    vectors = (random_floats(0, 4, channels), -random_floats(1, heads).exp() / 4, biases)
    shapes = [(SLOTS, 3, channels), (SLOTS, heads, KEY_DIM, DIM)]
    return DeltaLayer(
        *(key_heads, tiled, *(vector.to(device) for vector in vectors), norm(3, DIM, device)),
        *(kernels.zeros(shape, torch.float32).fill_(torch.nan) for shape in shapes),
        sigmoid_gate=by_channel,
        least_log_decay=-5.0 if by_channel else 0.0,
    )


def random_inputs(layer, seed, tokens):
    heads, channels = layer.states.shape[1], layer.filter.shape[1]
    widths = [channels + heads * DIM, 2 * heads]
    if layer.least_log_decay:
        widths = [channels, heads, heads * DIM, heads * KEY_DIM]
    return [random_floats(4 * seed + n, tokens, width) for n, width in enumerate(widths)]


def worst_error(kernels, kernel, reference, texts, steps):
    """A step lists (text, span, slots). Its inputs are columns of one tensor."""
    expected, errors = [reference(*inputs) for inputs in texts], []
    for step in steps:
        _, spans, slots = zip(*step, strict=True)
        batch = make_batch(spans, [range(16)] * len(step), kernels.device, slots)
        rows = torch.cat([torch.cat(texts[text], dim=1)[span] for text, span, _ in step])
        inputs = rows.to(kernels.device).split([x.shape[1] for x in texts[0]], dim=1)
        wanted = torch.cat([expected[text][span] for text, span, _ in step])
        errors.append(relative_error(kernel(batch, *inputs), wanted))
    return max(errors)


def delta_error(kernels, layer, texts, steps):
    kernel, reference = partial(kernels.delta_net, layer), partial(references.delta_net, layer)
    return worst_error(kernels, kernel, reference, texts, steps)


def token(text, position, read, write, snapshot=-1):
    return text, range(position, position + 1), (read, write, snapshot, 1)


PROMPTS = [
    [token(0, 0, -1, 0), (1, range(18), (-1, 1, 2, 2))],
    [token(1, 18, 1, 1), (0, range(1, 3), (0, 0, 4, 2)), (1, range(2, 7), (2, 3, -1, 0))],
    [token(0, 3, 4, 4), token(1, 7, 3, 3)],
]
# A short prompt with a snapshot, and a token whose drafts come later; then one from each slot.
CHAINS = [
    [
        *(token(0, 0, -1, 1), token(1, 0, -1, 2), token(1, 1, 2, 2, 5), token(1, 2, 2, 2)),
        *(token(0, 1, 1, 3), token(0, 2, 3, 4, 6), token(0, 0, -1, 0)),
    ],
    [
        *(token(0, 1, 1, 1), token(0, 2, 3, 3), token(0, 3, 4, 4), token(0, 3, 6, 0)),
        *(token(1, 2, 5, 5), token(1, 3, 2, 2)),
    ],
]


@pytest.mark.parametrize(
    "options", [{"tiled": True}, {"by_channel": True, "key_heads": 1, "heads": 2}]
)
def test_prompts_resume_from_slots_and_snapshots(kernels, options):
    layer = delta_layer(kernels, **options)
    texts = [random_inputs(layer, seed, 19) for seed in range(2)]
    rounds = HAS_GPU and isinstance(kernels, CudaDevice)
    assert delta_error(kernels, layer, texts, PROMPTS) < (BOUNDS[16] if rounds else EXACT)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_step_in_pieces_carries_states_and_snapshots(size):
    kernels = cpu_kernels()
    layer = delta_layer(kernels)

    def in_pieces(batch, qkvz, ba):
        parts = [(piece, qkvz[rows], ba[rows]) for rows, piece in batch.pieces(size)]
        return torch.cat([kernels.delta_net(layer, *part) for part in parts])

    texts = [random_inputs(layer, seed, 19) for seed in range(2)]
    reference = partial(references.delta_net, layer)
    assert worst_error(kernels, in_pieces, reference, texts, PROMPTS) < EXACT


@pytest.mark.parametrize("by_channel", [False, True])
def test_rows_continue_earlier_rows(by_channel):
    kernels = gpu_kernels()
    layer = delta_layer(kernels, by_channel=by_channel, key_heads=1, heads=1 if by_channel else 3)
    texts = [random_inputs(layer, seed, 4) for seed in range(2)]
    assert delta_error(kernels, layer, texts, CHAINS) < EXACT


def test_a_chain_goes_on_in_the_next_launch():
    kernels = gpu_kernels()
    layer = delta_layer(kernels, key_heads=1, heads=1)
    rows = [token(0, at, 1 if at else -1, 1, 2 if at == 62 else -1) for at in range(66)]
    steps = [rows, [token(0, 63, 2, 2), token(0, 66, 1, 1)]]
    assert delta_error(kernels, layer, [random_inputs(layer, 0, 67)], steps) < EXACT


@pytest.mark.parametrize("steps", [PROMPTS, CHAINS])
def test_a_convolution_alone(kernels, steps):
    histories = kernels.zeros((SLOTS, 5, 48), torch.float32).fill_(torch.nan)
    layer = Convolution(random_floats(0, 6, 48).to(kernels.device), histories)
    kernel, reference = partial(kernels.convolve, layer), partial(references.convolve, layer)
    texts = [[random_floats(seed, 19, 48)] for seed in range(2)]
    assert worst_error(kernels, kernel, reference, texts, steps) < EXACT


@pytest.mark.parametrize("by_channel", [False, True])
def test_chunks_in_halves_bear_alike_keys_and_any_decay(monkeypatch, by_channel):
    """One head forgets next to nothing. The other now and then forgets all."""
    monkeypatch.setattr(delta_prefill, "_OPERANDS", torch.float16)
    kernels = gpu_kernels()
    layer = delta_layer(kernels, by_channel=by_channel, key_heads=1, heads=2)
    rates = torch.tensor([-1.0, -4.0] if by_channel else [-1e-3, -300.0])
    layer = replace(layer, rates=rates.to(kernels.device))
    inputs = qkv, b, *_ = random_inputs(layer, 0, 150)
    qkv[:, : 2 * KEY_DIM] = qkv[0, : 2 * KEY_DIM] + qkv[:, : 2 * KEY_DIM] / 8
    b[:, :2] += 3
    inputs[-1][:, -2 * KEY_DIM if by_channel else -2 :].mul_(3).sub_(9)
    steps = [[(0, range(140), (-1, 0, 1, 70))], [(0, range(70, 150), (1, 1, -1, 0))]]
    # No more than a GPU's projections may bring. Rounding q, k and v alone makes 2e-3 here.
    assert delta_error(kernels, layer, [inputs], steps) < 6e-3
