"""The GPU's products of a few tokens, against independently dequantised weights."""

import pytest
import torch

from ktserve.kernels.cpu.extension import native
from ktserve.kernels.gpu.gemm import fragment_linear, strips
from ktserve.kernels.gpu.moe.decode import add_up
from ktserve.kernels.gpu.moe.grouped import run_groups
from ktserve.kernels.references import relative_error, routed_experts
from tests.devices import (
    HAS_GPU,
    gpu_kernels,
    random_experts,
    random_floats,
    random_matrix,
    tolerance,
)
from tests.test_matrices import awkward_width, routings

FORMATS = [name for name in native.formats() if name not in ("F16", "F32")]


def linear_error(formats, tokens, columns, multiply=fragment_linear.multiply):
    kernels, x = gpu_kernels(), random_floats(0, tokens, columns)
    pairs = [random_matrix(rows, name, rows, columns) for name, rows in formats]
    weights = torch.cat([values for _, values in pairs])
    bias, wide = random_floats(1, len(weights)), torch.zeros(tokens, len(weights) + 16)
    on_gpu = [each.to(kernels.device) for each in (bias, x, wide)]
    matrices = [kernels.load_matrix(stored) for stored, _ in pairs]
    multiply(matrices, *on_gpu[:2], on_gpu[2][:, :-16])
    assert not on_gpu[2][:, -16:].any()
    error = relative_error(on_gpu[2][:, :-16].cpu() - bias, x @ weights.T)
    return error / tolerance(kernels, [name for name, _ in formats])


@pytest.mark.parametrize("format_name", FORMATS)
def test_linear(format_name):
    assert linear_error([(format_name, 21)], 3, awkward_width(format_name, 650)) < 1


@pytest.mark.parametrize("format_name", ["F32", "F16"])
def test_floats_take_eight_tokens_at_a_time(format_name):
    assert linear_error([(format_name, 21)], 19, 290, strips.multiply) < 1


def test_long_rows_take_the_most_warps():
    assert linear_error([("Q4_K", 21)], 3, 4352) < 1


@pytest.mark.parametrize("tokens", [9, 35])
def test_matrices_side_by_side(tokens):
    assert linear_error([("Q6_K", 40), ("Q4_K", 7), ("Q6_K", 16)], tokens, 1280) < 1


@pytest.mark.parametrize("format_name", FORMATS if HAS_GPU else ["BF16", "Q8_0"])
def test_experts_whose_tokens_fill_more_than_a_group(format_name):
    kernels, tokens = gpu_kernels(), 10
    hidden, inner = (awkward_width(format_name, width) for width in (90, 30))
    stored, values = random_experts(0, [format_name] * 3, 5, hidden, inner)
    experts, ids = kernels.load_experts(stored), routings(tokens)["skipped"]
    ids[:, 1], ids[2, 0] = 3, 0
    # Expert 0 is not in VRAM, so it is left to the CPU.
    addresses = torch.tensor([0, *(row.data_ptr() for row in experts.data[1:])])
    x, weights = random_floats(0, tokens, hidden), random_floats(1, tokens, 2).sigmoid()
    inputs = (each.to(kernels.device) for each in (addresses, x, ids, weights))
    got = add_up(run_groups(experts.shape, *inputs))
    limit = tolerance(kernels, [format_name], products=3)
    expected = routed_experts(values.__getitem__, x, ids.where(ids != 0, -1), weights)
    assert relative_error(got, expected) < limit
    assert relative_error(got, routed_experts(values.__getitem__, x, ids, weights)) > 10 * limit
