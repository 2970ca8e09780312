import pytest
import torch
from torch.nn import functional

from ktserve.kernels.interface import Norm
from tests.devices import random_floats


@pytest.mark.parametrize("width", [6, 300])
def test_add_and_norm(kernels, width):
    residual, branch, weight = (random_floats(n, 3, width) for n in range(3))
    stream, norm = residual.clone().to(kernels.device), Norm(weight[0].to(kernels.device), 1e-2)
    got = kernels.add_and_norm(stream, branch.to(kernels.device), 0.5, norm, 3.0)
    torch.testing.assert_close(stream.cpu(), residual + 0.5 * branch)
    expected = 3 * functional.rms_norm(residual + 0.5 * branch, [width], weight[0], 1e-2)
    torch.testing.assert_close(got.cpu(), expected)


def test_swiglu(kernels):
    gate_up = random_floats(0, 3, 2 * 1100) * 4
    gate_up[0, :2] = torch.tensor([-200.0, 200.0])
    gate, up = gate_up.chunk(2, dim=1)
    got = kernels.swiglu(gate_up.to(kernels.device)).cpu()
    torch.testing.assert_close(got, functional.silu(gate) * up, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("renormalise", [False, True])
def test_route(kernels, renormalise):
    logits = random_floats(0, 4, 37) * 3
    ids, weights = kernels.route(logits.to(kernels.device), 5, renormalise)
    best = logits.softmax(dim=1).topk(5)
    assert torch.equal(ids.cpu(), best.indices)
    total = best.values.sum(dim=1, keepdim=True) if renormalise else 1
    torch.testing.assert_close(weights.cpu(), best.values / total)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_nans_gives_ids_inside_the_layer(kernels):
    ids, _ = kernels.route(torch.full((1, 37), torch.nan, device=kernels.device), 5, True)
    assert 0 <= ids.min() <= ids.max() < 37
