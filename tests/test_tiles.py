"""Products of many tokens, in every form that a GPU may choose."""

import pytest
import torch

from ktserve.kernels.cpu.extension import native
from ktserve.kernels.gpu.gemm import int8, tiles, tilings, timing
from ktserve.kernels.gpu.moe.prefill import SortedAssignments
from ktserve.kernels.references import relative_error
from tests.devices import (
    HAS_GPU,
    gpu_kernels,
    random_experts,
    random_floats,
    random_matrix,
    tolerance,
)
from tests.test_matrices import awkward_width

# One of each size of block.
SAMPLE = ["Q4_K", "Q8_0", "Q2_0", "INT8_128"]
BYTE_FORMATS = [name for name in native.formats() if int8.covers(name)] if HAS_GPU else SAMPLE


@pytest.fixture
def gpu():
    return gpu_kernels()


@pytest.fixture
def with_int8(monkeypatch, gpu):
    monkeypatch.setattr(tilings, "int8_devices", {gpu.device})
    monkeypatch.setattr(tilings, "has_warpgroups", lambda _: False)


def as_bytes(x):
    groups = x.unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(-2)


def multiply(gpu, formats, x):
    """The product of matrices side by side, less its bias, and their values."""
    pairs = [random_matrix(rows, name, rows, x.shape[1]) for name, rows in formats]
    values = torch.cat([values for _, values in pairs])
    bias, wider = random_floats(1, len(values)), torch.zeros(len(x), len(values) + 3)
    on_gpu = [tensor.to(gpu.device) for tensor in (bias, x, wider)]
    matrices = [gpu.load_matrix(stored) for stored, _ in pairs]
    tiles.multiply(matrices, on_gpu[0], on_gpu[1], on_gpu[2][:, :-3])
    assert not on_gpu[2][:, -3:].any()
    return on_gpu[2][:, :-3].cpu() - bias, values


@pytest.mark.parametrize("format_name", native.formats())
def test_tiles_unpack_every_format(gpu, format_name):
    x = random_floats(0, 150 if HAS_GPU else 3, awkward_width(format_name, 700 if HAS_GPU else 66))
    got, values = multiply(gpu, [(format_name, 37)], x)
    for own, expected in zip(got, x @ values.T, strict=True):
        assert relative_error(own, expected) < tolerance(gpu, [format_name])


@pytest.mark.parametrize("format_name", BYTE_FORMATS)
def test_int8_tiles_round_nothing_but_their_inputs(gpu, with_int8, format_name):
    x = random_floats(0, 5, awkward_width(format_name, 70))
    x[1, 3], x[2, 40] = 300, torch.nan
    got, values = multiply(gpu, [(format_name, 21)], x)
    assert got[2].isnan().all()
    for token in (0, 1, 3, 4):
        assert relative_error(got[token], as_bytes(x)[token] @ values.T) < 1e-4


@pytest.mark.parametrize("down", ["Q8_0", "BF16"])
def test_experts_in_int8(monkeypatch, gpu, with_int8, down):
    monkeypatch.setattr(tilings, "_MOST_SPARSE_TOKENS", 0)
    stored, [(gate, up, values)] = random_experts(0, ["Q8_0", "Q4_0", down], 1, 96, 96)
    experts, x = gpu.load_experts(stored), random_floats(0, 3, 96)
    ids = torch.zeros(3, 1, dtype=torch.int64, device=gpu.device)
    work = SortedAssignments(experts.shape, 1, x.to(gpu.device), ids, ids + 1.0)
    work.run_all(ids[0] + experts.data.data_ptr(), 1)
    inner = torch.nn.functional.silu(as_bytes(x) @ gate.T) * (as_bytes(x) @ up.T)
    expected = (as_bytes(inner) if down == "Q8_0" else inner) @ values.T
    assert relative_error(work.out, expected) < (1e-3 if down == "Q8_0" else tolerance(gpu, [down]))


@pytest.mark.parametrize(("int8_rate", "word"), [(3e14, "int8"), (1.1e14, "bfloat16")])
def test_int8_is_chosen_where_it_is_much_faster(monkeypatch, caplog, with_int8, int8_rate, word):
    rates, device = {True: int8_rate, False: 1e14}, torch.device("cuda:0")
    monkeypatch.setattr(timing, "_operations_a_second", lambda tiling, _: rates[tiling.is_int8])
    with caplog.at_level("INFO", "ktserve"):
        timing.choose_tiles(device)
    assert f"multiplies prompts in {word}" in caplog.text
    assert tilings.linear_tiling(timing._SHAPE, device).is_int8 == (word == "int8")


def test_more_matrices_side_by_side_than_one_launch_takes(gpu):
    x = random_floats(0, 3, 32)
    got, values = multiply(gpu, [("Q8_0", rows) for rows in (1, 130, 17, 5)], x)
    assert relative_error(got, x @ values.T) < tolerance(gpu, ["Q8_0"])


def test_a_matrix_expanded_in_pieces(monkeypatch, gpu):
    monkeypatch.setattr(tiles, "has_warpgroups", lambda _: True)
    monkeypatch.setattr(tiles, "_FEWEST_EXPANDED_TOKENS", 1)
    monkeypatch.setattr(tiles, "_FEWEST_EXPANDED_ROWS", 20)
    monkeypatch.setattr(tiles, "UNPACKED_BYTES_PER_TOKEN", 3000)
    x = random_floats(0, 3, 96)
    got, values = multiply(gpu, [("Q8_0", 7), ("Q8_0", 69), ("BF16", 24)], x)
    assert relative_error(got, x @ values.T) < tolerance(gpu, ["Q8_0"])
