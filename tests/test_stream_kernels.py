"""The kernels of a residual with several streams, and of the delta nets that come with it."""

import pytest
import torch

from ktserve.kernels import references, stream_references
from ktserve.kernels.references import relative_error
from ktserve.kernels.streams import HyperLayer
from ktserve.operators.connections import in_pieces
from tests.devices import random_floats, random_matrix, tolerance
from tests.test_attention import norm


@pytest.mark.parametrize(
    ("count", "outputs", "width", "tokens"), [(4, 24, 24, 2), (4, 4, 512, 1), (2, 8, 16, 9)]
)
def test_a_hyper_connection(kernels, count, outputs, width, tokens):
    device, bound = kernels.device, tolerance(kernels, ["F32"], products=2)
    stored, matrix = random_matrix(0, "BF16", outputs, count * width)
    pieces, after = in_pieces(stored), norm(1, width, device)
    vectors = random_floats(2, 2, outputs).to(device)
    layer = HyperLayer(
        kernels.load_matrix(pieces), count * width // pieces.columns, *vectors, 0.1, 0.01, 3
    )
    streams, branch = 3 * random_floats(3, tokens, count, width), random_floats(4, tokens, width)
    expected, shares = stream_references.read(layer, matrix, streams)
    own = streams.to(device, copy=True)
    x, own_shares = kernels.streams.read(layer, own, after)
    assert relative_error(x, references.rms_norm(expected, after)) < bound
    assert (own_shares is None) == (outputs == count)
    if shares is not None:
        kernels.streams.mix(own, branch.to(device), own_shares)
        assert relative_error(own, stream_references.mix(streams, branch, shares)) < bound


def test_gated_streams(kernels):
    device, weights = kernels.device, norm(0, 4 * 24, kernels.device)
    x, branch, both = random_floats(1, 3, 24), random_floats(2, 3, 24), 8 * random_floats(3, 3, 14)
    streams, on_device = kernels.streams.spread(x.to(device), 4), both.to(device)
    added, normed = stream_references.add_and_norm(
        x[:, None].expand(3, 4, 24), branch, both[:, 10:], weights
    )
    own = kernels.streams.add_and_norm(streams, (branch.to(device), on_device[:, 10:]), weights)
    pairs = [
        (streams, added),
        (kernels.streams.add_and_norm(streams, None, weights), normed),
        (kernels.streams.mean(own, streams), (normed * added.sigmoid()).mean(dim=1)),
        (kernels.streams.mean(streams, None), added.mean(dim=1)),
        (
            kernels.streams.scaled_silu(on_device[:, :10], 0.25),
            torch.nn.functional.silu(both[:, :10] / 4),
        ),
    ]
    assert max(relative_error(*pair) for pair in pairs) < 1e-5


def test_a_value_is_added_to_each_stream_by_its_key(kernels):
    norms = [norm(seed, 4 * 24, kernels.device) for seed in range(3)]
    streams, inputs = random_floats(3, 2, 4, 24), random_floats(4, 2, 5 * 24)
    own = streams.to(kernels.device, copy=True)
    got = own, kernels.streams.add_by_keys(own, inputs.to(kernels.device), norms)
    expected = stream_references.add_by_keys(streams, inputs, norms)
    assert max(map(relative_error, got, expected)) < 1e-5
