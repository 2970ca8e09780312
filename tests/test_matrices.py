"""Every format at every level, against weights that an independent reader dequantised."""

import pytest
import torch

from ktserve.devices.cuda import CudaDevice
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.gpu.gemm import linear as gpu_linear
from ktserve.kernels.references import relative_error, routed_experts
from ktserve.weights.formats import FORMATS
from tests.devices import (
    HAS_GPU,
    cpu_kernels,
    gpu_kernels,
    random_experts,
    random_floats,
    random_matrix,
    tolerance,
)

each_format = pytest.mark.parametrize("format_name", native.formats())


def awkward_width(format_name, about):
    """The least width from `about` that has an odd number of blocks."""
    block = max(2, FORMATS[format_name].columns)
    return (-(-about // block) | 1) * block


def token_counts(kernels):
    # The interpreter takes a second for every few programs.
    return (1, 9) if isinstance(kernels, CudaDevice) else (1, 2, 3, 7, 8, 17, 33, 150)


@each_format
def test_linear(kernels, format_name):
    # Tiles take BF16 only in multiples of 32 columns.
    for columns in [awkward_width(format_name, 290), *[320] * (format_name == "BF16")]:
        stored, values = random_matrix(0, format_name, 21, columns)
        matrix, bias = kernels.load_matrix(stored), random_floats(1, 21)
        for tokens in token_counts(kernels):
            x = random_floats(tokens, tokens, columns)
            got = kernels.linear([matrix], bias.to(kernels.device), x.to(kernels.device))
            assert relative_error(got.cpu() - bias, x @ values.T) < tolerance(
                kernels, [format_name]
            )


@pytest.mark.parametrize("format_name", [name for name in native.formats() if "INT4" in name])
@pytest.mark.parametrize(("tokens", "heights", "columns"), [(9, [75, 7], 256), (16, [21], 2304)])
def test_w4a16(monkeypatch, format_name, tokens, heights, columns):
    monkeypatch.setattr(gpu_linear, "_LONG_ROW", 0)
    monkeypatch.delattr(gpu_linear, "strips")
    kernels, x = gpu_kernels(), random_floats(0, tokens, columns)
    pairs = [random_matrix(rows, format_name, rows, columns) for rows in heights]
    matrices, bias = [kernels.load_matrix(s) for s, _ in pairs], random_floats(1, sum(heights))
    got = kernels.linear(matrices, bias.to(kernels.device), x.to(kernels.device)).cpu()
    expected = x @ torch.cat([values for _, values in pairs]).T
    assert relative_error(got - bias, expected) < tolerance(kernels, [format_name])


@pytest.mark.parametrize("tokens", [2, 70])
def test_matrices_of_different_formats_side_by_side(kernels, tokens):
    formats = {"Q4_K": 40, "BF16": 7, "Q6_K": 130}
    pairs = [random_matrix(rows, name, rows, 256) for name, rows in formats.items()]
    x, bias = random_floats(0, tokens, 256), random_floats(1, 177)
    matrices = [kernels.load_matrix(stored) for stored, _ in pairs]
    got = kernels.linear(matrices, bias.to(kernels.device), x.to(kernels.device))
    expected = x @ torch.cat([values for _, values in pairs]).T + bias
    assert relative_error(got, expected) < tolerance(kernels, formats)


@each_format
def test_rows_are_looked_up_exactly(kernels, format_name):
    stored, values = random_matrix(0, format_name, 37, awkward_width(format_name, 520))
    ids = torch.tensor([36, 0, 17], dtype=torch.int32)
    got = kernels.embed(kernels.load_matrix(stored), ids.to(kernels.device), 2.0)
    assert relative_error(got, 2 * values[ids]) < 1e-6


def routings(tokens):
    """Expert 3 is never picked."""
    spread = torch.tensor([0, 1, 2, 4])[random_floats(tokens, tokens, 4).argsort()[:, :2]]
    skipped = spread.clone()
    skipped[::2, 0], skipped[1::3] = -1, -1
    return {"spread": spread, "one expert": torch.tensor([[2, -1]] * tokens), "skipped": skipped}


@each_format
def test_experts(kernels, format_name):
    on_gpu = isinstance(kernels, CudaDevice)
    if on_gpu and not HAS_GPU and format_name not in ("BF16", "Q8_0", "IQ4_NL"):
        pytest.skip("slow in the interpreter, and test_linear runs the same unpacker")
    about = (30, 30) if on_gpu else (290, 270)
    hidden, inner = (awkward_width(format_name, width) for width in about)
    stored, values = random_experts(0, [format_name] * 3, 5, hidden, inner)
    experts = kernels.load_experts(stored)
    for tokens in (
        (1, 17) if on_gpu else (1, 2, 5, 40, 140 if format_name in ("BF16", "Q4_K", "Q8_0") else 20)
    ):
        x, weights = random_floats(0, tokens, hidden), random_floats(1, tokens, 2).sigmoid()
        for name, ids in routings(tokens).items():
            if on_gpu and name != "skipped":
                continue
            got = kernels.experts(experts, *(t.to(kernels.device) for t in (x, ids, weights)))
            expected = routed_experts(values.__getitem__, x, ids, weights)
            limit = tolerance(kernels, [format_name], products=3)
            assert relative_error(got, expected) < limit, (tokens, name)
            swapped = routed_experts(lambda expert: values[expert - 1], x, ids, weights)
            assert relative_error(got, swapped) > 10 * limit


@each_format
@pytest.mark.parametrize("level", native.usable_levels())
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(level, format_name):
    stored, _ = random_experts(0, [format_name] * 3, 5, 256, 256)
    x, weights, ids = random_floats(0, 50, 256), random_floats(1, 50, 2), routings(50)["spread"]
    kernels, alone = cpu_kernels(level, threads=3), cpu_kernels(level, 1)
    experts = kernels.load_experts(stored)
    together = kernels.experts(experts, x, ids, weights)
    for count in (1, 2, 7):
        part = kernels.experts(experts, x[:count], ids[:count], weights[:count])
        assert torch.equal(part, together[:count])
    assert torch.equal(alone.experts(alone.load_experts(stored), x, ids, weights), together)


@each_format
@pytest.mark.parametrize("level", [name for name in native.usable_levels() if "amx" in name])
def test_tiles_give_a_single_tokens_bits_over_several_blocks(level, format_name):
    kernels, x = cpu_kernels(level), random_floats(0, 81, 1024)
    matrix = kernels.load_matrix(random_matrix(0, format_name, 16, 1024)[0])
    alone = torch.cat([kernels.linear([matrix], None, row) for row in x.split(1)])
    for count in (8, 17, 32, 33, 81):
        assert torch.equal(kernels.linear([matrix], None, x[:count]), alone[:count])


@pytest.mark.parametrize("format_name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("columns", [512, 768, 1026, 1318, 2048])
@pytest.mark.parametrize("level", native.usable_levels())
def test_spans_read_side_by_side_give_the_same_bits(level, columns, format_name):
    stored, values = random_matrix(0, format_name, 21, columns)
    kernels, x = cpu_kernels(level), random_floats(0, 5, columns)
    matrix = kernels.load_matrix(stored)
    alone = kernels.linear([matrix], None, x[:1])
    assert relative_error(alone, x[:1] @ values.T) < tolerance(kernels, [format_name])
    assert torch.equal(alone, kernels.linear([matrix], None, x)[:1])


@pytest.mark.parametrize("nodes", [2, 3, 4])
def test_numa_pools_give_the_same_bits(nodes):
    stored, _ = random_experts(0, ["Q8_0"] * 3, 5, 160, 800)
    x, weights, ids = random_floats(0, 30, 160), random_floats(1, 30, 2), routings(30)["spread"]
    pools = [cpu_kernels(), cpu_kernels(threads=2 * nodes, nodes=nodes)]
    assert torch.equal(*(k.experts(k.load_experts(stored), x, ids, weights) for k in pools))


def test_a_huge_input_does_not_drown_the_others():
    stored, values = random_matrix(0, "Q6_K", 40, 512)
    kernels, x = cpu_kernels(), random_floats(0, 150, 512)
    x[::3, 77] = 200
    matrix = kernels.load_matrix(stored)
    got, spike = kernels.linear([matrix], None, x), x[:, 77:78] * values[:, 77]
    assert relative_error(got - spike, x @ values.T - spike) < tolerance(kernels, ["Q6_K"])
    assert torch.equal(kernels.linear([matrix], None, x[:2]), got[:2])


def test_a_nan_stays_in_its_own_token(kernels):
    matrix = kernels.load_matrix(random_matrix(0, "Q4_K", 16, 256)[0])
    x = random_floats(0, 20, 256)
    x[3, 100] = torch.nan
    got = kernels.linear([matrix], None, x.to(kernels.device)).cpu()
    assert got.isnan().any(dim=1).nonzero().flatten().tolist() == [3]


def test_an_id_outside_the_layer_is_an_error():
    kernels = cpu_kernels()
    experts = kernels.load_experts(random_experts(0, ["F32"] * 3, 2, 16, 16)[0])
    with pytest.raises(IndexError, match="outside the layer"):
        kernels.experts(experts, torch.ones(1, 16), torch.tensor([[2]]), torch.ones(1, 1))
