"""Quantised safetensors, packed here value by value as their formats' documents describe."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ktserve import LLM
from ktserve.errors import StartupError
from ktserve.kernels.cpu.strips import prepare
from ktserve.kernels.references import relative_error
from ktserve.weights.files import open_weights
from tests import models
from tests.devices import cpu_kernels, random_floats, random_matrix

ROWS, COLUMNS = 136, 256


def integers(seed, low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def pack(values, order=range(8)):
    """Eight values of the last dimension to an int32, order[i] in nibble i."""
    words = sum(values[..., which::8] << 4 * nibble for nibble, which in enumerate(order))
    return words.to(torch.int32).contiguous()


def fp8(scale_name, height, width):
    codes = (random_floats(0, ROWS, COLUMNS) * random_floats(1, ROWS, COLUMNS) ** 5).clamp(
        -448, 448
    )
    codes = codes.to(torch.float8_e4m3fn)
    scales = random_floats(2, -(-ROWS // height), COLUMNS // width).abs()
    spread = scales.repeat_interleave(height, 0)[:ROWS].repeat_interleave(width, 1)
    return {"weight": codes, scale_name: scales}, codes.float() * spread


def powers_of_two(scale_name, height, width):
    tensors, _ = fp8(scale_name, height, width)
    exponents = integers(1, 110, 130, *tensors[scale_name].shape).to(torch.uint8)
    scales = exponents.view(torch.float8_e8m0fnu)
    spread = scales.float().repeat_interleave(height, 0)[:ROWS].repeat_interleave(width, 1)
    stored = scales if scale_name == "scale" else exponents
    return tensors | {scale_name: stored}, tensors["weight"].float() * spread


def int4(layout, group, dtype, symmetric=False):
    codes = integers(0, 0, 16, ROWS, COLUMNS)
    zeros = integers(1, *((8, 9) if symmetric else (1, 16)), ROWS, COLUMNS // group)
    scales = random_floats(2, *zeros.shape).to(dtype)
    values = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(
        group, 1
    )
    if layout == "compressed":
        tensors = {"weight_packed": pack(codes), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(codes.shape)
        return tensors | ({} if symmetric else {"weight_zero_point": pack(zeros.T).T}), values
    if layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order)}
    else:
        tensors = {"qweight": pack(codes).T, "qzeros": pack(zeros.T - int(layout == "gptq"))}
        tensors["g_idx"] = torch.arange(COLUMNS, dtype=torch.int32) // group
    return tensors | {"scales": scales.T}, values


def e2m1(codes):
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)


def neighbours(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def mxfp4(names, dtype=torch.uint8):
    codes, exponents = integers(0, 0, 16, ROWS, COLUMNS), integers(1, 120, 130, ROWS, COLUMNS // 32)
    values = e2m1(codes) * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    packed = neighbours(codes).view(dtype)
    packed = packed.view(ROWS, -1, 16) if "blocks" in names[0] else packed
    return dict(zip(names, (packed, exponents.to(torch.uint8)), strict=True)), values


def nvfp4(codes_name, factor_name):
    """Every valid scale occurs, subnormal ones too."""
    codes, factor = integers(0, 0, 16, ROWS, COLUMNS), torch.tensor(0.3)
    scales = integers(1, 0, 127, ROWS, COLUMNS // 16).to(torch.uint8).view(torch.float8_e4m3fn)
    tensors = {codes_name: neighbours(codes), "weight_scale": scales, factor_name: factor}
    tensors[factor_name.replace("weight", "input").removesuffix("_2")] = torch.ones(1)
    factor = 1 / factor if "global" in factor_name else factor
    return tensors, e2m1(codes) * scales.float().repeat_interleave(16, 1) * factor


CASES = {
    "fp8 blocks": (fp8("weight_scale_inv", 128, 128), "FP8_128"),
    "fp8 rows": (fp8("weight_scale", 1, COLUMNS), "FP8_128"),
    "fp8 whole": (fp8("weight_scale", ROWS, COLUMNS), "FP8_128"),
    "compressed 32": (int4("compressed", 32, torch.bfloat16, symmetric=True), "INT4_32S"),
    "compressed 64": (int4("compressed", 64, torch.float16), "INT4_64"),
    "gptq": (int4("gptq", 128, torch.float16), "INT4_128"),
    "gptq_v2": (int4("gptq_v2", COLUMNS, torch.float16), "INT4_128"),
    "awq": (int4("awq", 32, torch.float16), "INT4_32"),
    "mxfp4 blocks": (mxfp4(["weight_blocks", "weight_scales"]), "MXFP4"),
    "mxfp4 packed": (mxfp4(["weight_packed", "weight_scale"]), "MXFP4"),
    "mxfp4 signed": (mxfp4(["weight", "scale"], torch.int8), "MXFP4"),
    "fp8 exponents": (powers_of_two("scale", 128, 128), "FP8_128"),
    "mxfp8": (powers_of_two("weight_scale_inv", 1, 32), "FP8_32"),
    "fp8 small tiles": (powers_of_two("scale", 32, 32), "FP8_32"),
    "nvfp4 modelopt": (nvfp4("weight", "weight_scale_2"), "NVFP4_16"),
    "nvfp4 compressed": (nvfp4("weight_packed", "weight_global_scale"), "NVFP4_16"),
}


def reopen(folder, tensors, layout=""):
    save_file({f"m.{k}": v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return open_weights(folder, False, {"checkpoint_format": layout})._unclaimed


@pytest.mark.parametrize("name", CASES)
def test_every_value_survives(tmp_path, kernels, name):
    (tensors, values), format_name = CASES[name]
    [(key, stored)] = reopen(tmp_path, tensors, name).items()
    assert (key, stored.format_name) == ("m.weight", format_name)
    assert np.array_equal(stored.to_floats(), values)
    matrix = kernels.load_matrix(stored.row_slice(100, 36))
    ids = torch.tensor([0, 35], dtype=torch.int32)
    assert (
        relative_error(kernels.embed(matrix, ids.to(kernels.device), 1), values[100 + ids]) < 1e-6
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", {"g_idx": integers(0, 0, 2, COLUMNS).int()}, "activation order"),
        ("gptq", {"qzeros": integers(0, 0, 2, 2, ROWS // 4).int()}, "4-bit layout"),
        ("awq", {"scales": None}, "no m.scales"),
        ("compressed 32", {"weight_shape": torch.tensor([ROWS, 128])}, "not in 4-bit"),
        ("nvfp4 compressed", {"weight_global_scale": None}, "no m.weight_global_scale"),
        ("nvfp4 modelopt", {"weight_scale_2": torch.ones(3)}, "not one for each matrix"),
        ("nvfp4 modelopt", {"weight": torch.ones(ROWS, 8).byte()}, "not NVFP4"),
        ("mxfp8", {"weight_scale_inv": torch.ones(ROWS, 3).byte()}, "exponent for each 32"),
        ("fp8 blocks", {"weight_scale_inv": torch.ones(ROWS, 8)}, "each 128 columns"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, name, change, message):
    tensors = {k: v for k, v in (CASES[name][0][0] | change).items() if v is not None}
    with pytest.raises(StartupError, match=rf"^m\.\w+ in .*{message}"):
        reopen(tmp_path, tensors)


def test_modelopts_tiles_have_dimensions_of_one(tmp_path):
    tensors, values = fp8("weight_scale", 128, 128)
    tensors["weight_scale"] = tensors["weight_scale"][:, None, :, None]
    assert np.array_equal(reopen(tmp_path, tensors)["m.weight"].to_floats(), values)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("fp8 blocks", "F32"), ("fp8 rows", "FP8_32"), ("fp8 exponents", "FP8_32")],
)
def test_fp8_of_any_width(tmp_path, name, format_name, caplog):
    tensors, values = CASES[name][0]
    stored = reopen(tmp_path, tensors | {"weight": tensors["weight"][:, :192]})["m.weight"]
    assert stored.format_name == format_name
    assert np.array_equal(stored.row_slice(100, 36).to_floats(), values[100:, :192])
    assert ("such as m.weight, are no multiple of 128 wide" in caplog.text) == (
        format_name == "F32"
    )


def gguf_blocks(number):
    """A GGUF type's bytes and values, before any scale for the whole matrix."""
    codes = integers(0, 0, 16, ROWS, COLUMNS // 64, 64)
    if number == 40:
        scales = integers(1, 0, 127, ROWS, COLUMNS // 64, 4).byte()
        halves = codes.unflatten(2, (4, 2, 8))
        parts = [scales, (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(2).byte()]
        values = e2m1(codes) * scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, 2)
    elif number == 42:
        factors = random_floats(1, ROWS, COLUMNS // 64, 1).half()
        pairs = sum(codes[..., n::4] % 4 << 2 * n for n in range(4)).byte()
        parts, values = [factors.view(torch.uint8), pairs], (codes % 4 - 1) * factors.float()
    else:
        codes = CASES["fp8 rows"][0][0]["weight"][..., None]
        parts, values = [codes.view(torch.uint8)], codes.float()
    return torch.cat(parts, 2).view(torch.int8).numpy(), values.view(2, -1, COLUMNS)


@pytest.mark.parametrize(
    ("number", "scales", "format_name"),
    [
        (40, [0.3, 7.0], "NVFP4_16"),
        (40, None, "NVFP4_16"),
        (42, None, "Q2_0"),
        (43, [0.3, 7.0], "FP8_128"),
        (43, None, "FP8_128"),
    ],
)
def test_newer_gguf_types_with_a_scale_for_each_expert(tmp_path, number, scales, format_name):
    (blocks, values), writer = gguf_blocks(number), gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("m.weight", blocks, values.shape, number)
    for leaf in ("scale", "input_scale") if scales else ():
        writer.add_tensor(f"m.{leaf}", np.float32(scales))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    [stored] = open_weights(tmp_path, True, {})._unclaimed.values()
    expected = (values * torch.tensor(scales or [1, 1])[:, None, None]).flatten(0, 1)
    assert stored.format_name == format_name
    assert np.array_equal(stored.row_slice(60, 20).to_floats(), expected[60:80])


@pytest.mark.parametrize("name", [name for name in CASES if "INT4" in CASES[name][1]])
def test_packed_codes_go_straight_to_whole_strips(tmp_path, name):
    (tensors, values), _ = CASES[name]
    stored, kernels = reopen(tmp_path, tensors, name)["m.weight"].row_slice(32, 96), cpu_kernels()
    assert prepare(stored).packed
    got = kernels.embed(kernels.load_matrix(stored), torch.arange(96, dtype=torch.int32), 1)
    assert torch.allclose(got, values[32:128], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("source", ["BF16", "FP8_128"])
@pytest.mark.parametrize(("bits", "limit"), [(4, 0.13), (8, 0.01)])
@pytest.mark.parametrize("columns", [512, 384, 96])
def test_quantising_while_loading(source, bits, limit, columns):
    stored, values = random_matrix(0, "BF16" if columns == 96 else source, 37, columns)
    kernels, smaller = cpu_kernels(), stored.quantised(bits)
    assert 8 * smaller.format.bytes / smaller.format.columns <= bits + 0.5
    got = kernels.embed(kernels.load_matrix(smaller), torch.arange(37, dtype=torch.int32), 1)
    # Random FP8 bytes have far heavier tails than weights do.
    assert 0 < relative_error(got, values) < limit * (1 if stored.format_name == "BF16" else 1.5)


def test_a_model_with_fp8_experts(tmp_path, caplog):
    model = models.write_tiny_safetensors(tmp_path, "qwen3", 5, hidden_size=128, inner=128)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), 0.002)
        tensors[name] = (tensors[name] / 0.002).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    for name, parameter in model.reference.named_parameters():
        if ".experts." in name:
            parameter.data = (parameter / 0.002).to(torch.float8_e4m3fn).float() * 0.002
    prompt = models.random_tokens(0, 40)
    expected = model.logprobs(prompt)[range(39), prompt[1:]]

    def error(**flags):
        llm = LLM(tmp_path, cache_lens=64, chunk_size=64, cpu_infer=1, **flags)
        [done] = llm.generate([prompt], max_tokens=1, prompt_logprobs=0)
        return (
            (torch.tensor([each.chosen for each in done.prompt_logprobs]) - expected).abs().mean()
        )

    exact = error()
    assert "lossy" not in caplog.text
    assert exact < 0.01
    assert exact < error(kt_method="AMXInt8") < error(kt_method="AMXINT4") < 0.3
    assert "from FP8_128 to INT8_128, which is lossy" in caplog.text
