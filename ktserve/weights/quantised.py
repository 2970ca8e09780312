"""Safetensors keep a quantised matrix as several tensors. This joins them into one of blocks.

Codes and scales are only moved, never rounded. csrc/formats/repacked.h describes the blocks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ktserve.weights.packed_int4 import AWQ_ROWS, PackedInt4, Packing
from ktserve.weights.repacking import EXPONENT_TYPES, check_floats, refuse
from ktserve.weights.small_floats import fp8, mxfp4, nvfp4, warn_of_widened
from ktserve.weights.tensors import StoredTensor


def join_quantised(
    tensors: Mapping[str, StoredTensor], quantisation: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """`quantisation` is the config's own description of its weights."""
    left, joined = dict(tensors), {}
    # FP8 comes last, as NVFP4's scales are of that type too.
    for name in sorted(tensors, key=lambda name: tensors[name].format_name == "F8_E4M3"):
        if name in left and (found := _join(tensors[name], left, quantisation)):
            del left[name]
            target, matrix = found
            joined[target] = replace(matrix, name=target)
    for name in joined:
        # They say how another engine would round the inputs, which ours keeps wider.
        for leaf in ("input_scale", "input_global_scale", "activation_scale"):
            left.pop(f"{name.rpartition('.')[0]}.{leaf}", None)
    warn_of_widened(joined)
    return left | joined


def _join(
    codes: StoredTensor, left: dict[str, StoredTensor], quantisation: Mapping[str, Any]
) -> tuple[str, StoredTensor] | None:
    """The matrix's name, and the matrix. Its other tensors are taken from `left`."""
    name, (module, _, leaf) = codes.name, codes.name.rpartition(".")
    scale_names = (f"{name}_scale_inv", f"{name}_scale", f"{module}.scale")
    if codes.format_name == "F8_E4M3":
        return name, fp8(codes, _take(left, codes, *scale_names))
    if leaf.endswith("_blocks"):
        target = name.removesuffix("_blocks")
        return target, mxfp4(codes, _take(left, codes, f"{target}_scales"))
    if leaf == "weight_packed":
        return f"{module}.weight", _compressed(codes, left, module)
    if leaf == "qweight":
        return f"{module}.weight", _gptq_or_awq(codes, left, module, quantisation)
    scales = next((left[each] for each in scale_names if each in left and each != name), None)
    if codes.format_name not in ("U8", "I8", "F4") or scales is None:
        return None
    if scales.format_name == "F8_E4M3":
        factors = _take(left, codes, f"{name}_scale_2")
        return name, nvfp4(codes, left.pop(scales.name), factors, divides=False)
    if scales.format_name in EXPONENT_TYPES:
        return name, mxfp4(codes, left.pop(scales.name))
    return None


def _take(left: dict[str, StoredTensor], codes: StoredTensor, *names: str) -> StoredTensor:
    for name in names:
        if name in left:
            return left.pop(name)
    return refuse(codes, f"has no {names[0]} beside it")


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Each 32-bit word of a row becomes eight values, lowest first."""
    return np.stack([words & 15, words >> 4], axis=2).reshape(len(words), -1)


def _check_order(codes: StoredTensor, groups_of_columns: StoredTensor | None) -> None:
    if groups_of_columns and (np.diff(groups_of_columns.mapped.view(np.int32)) < 0).any():
        refuse(codes, "has its columns grouped by activation order (desc_act)")


def _compressed(codes: StoredTensor, left: dict[str, StoredTensor], module: str) -> StoredTensor:
    scales = _take(left, codes, f"{module}.weight_scale")
    shape, zeros = (left.pop(f"{module}.weight_{n}", None) for n in ("shape", "zero_point"))
    if scales.format_name in EXPONENT_TYPES:
        return mxfp4(codes, scales)
    if scales.format_name == "F8_E4M3":
        factors = _take(left, codes, f"{module}.weight_global_scale")
        return nvfp4(codes, scales, factors, divides=True)
    _check_order(codes, left.pop(f"{module}.weight_g_idx", None))
    columns = 2 * codes.mapped.shape[1]
    width = np.dtype(np.int64 if shape and shape.format_name == "I64" else np.int32)
    if shape and shape.mapped.view(width)[0, -1] != columns:
        refuse(codes, "is not in 4-bit integers")
    zero_rows = partial(_zeros_down_rows, zeros, codes.rows) if zeros else None
    return _int4(codes, Packing.ROWS, (codes.rows, columns), scales, zero_rows)


def _zeros_down_rows(zeros: StoredTensor, rows: int) -> np.ndarray:
    return _nibbles(zeros.mapped.view(np.uint32).T.copy().view(np.uint8)).T[:rows]


def _gptq_or_awq(
    codes: StoredTensor, left: dict[str, StoredTensor], module: str, quantisation: Mapping[str, Any]
) -> StoredTensor:
    """Both store matrices transposed. GPTQ packs eight columns in a word, and AWQ eight rows."""
    scales, zeros = (_take(left, codes, f"{module}.{leaf}") for leaf in ("scales", "qzeros"))
    _check_order(codes, left.pop(f"{module}.g_idx", None))
    rows = scales.columns
    layout = str(quantisation.get("checkpoint_format") or "gptq").lower()
    if zeros.shape != (scales.rows, rows // 8) or rows not in (codes.columns, 8 * codes.columns):
        refuse(codes, "is not in the 4-bit layout of GPTQ or of AWQ's gemm version")

    if codes.columns == rows:
        # The first version of the format stores each zero point less one.
        def zero_rows() -> np.ndarray:
            return _nibbles(zeros.mapped).T + (layout != "gptq_v2")

        return _int4(codes, Packing.COLUMNS, (rows, 8 * codes.rows), scales, zero_rows)

    def awq_zeros() -> np.ndarray:
        values = _nibbles(zeros.mapped).reshape(zeros.rows, -1, 8)[:, :, np.argsort(AWQ_ROWS)]
        return values.reshape(zeros.rows, -1).T

    return _int4(codes, Packing.AWQ, (rows, codes.rows), scales, awq_zeros)


def _int4(
    codes: StoredTensor,
    packing: Packing,
    shape: tuple[int, int],
    scales: StoredTensor,
    zeros: Callable[[], np.ndarray] | None,
) -> StoredTensor:
    """`zeros` gives them all, as [rows, groups]."""
    rows, columns = shape
    group, uneven = divmod(rows * columns, math.prod(check_floats(scales).shape))
    if uneven or group % 32 or columns % group:
        refuse(codes, "has groups that are not a multiple of 32 columns")
    if scales.format_name == "F32" and (scales.to_floats().view(np.uint32) & 31).any():
        refuse(codes, "has scales with more bits than half precision")
    block = math.gcd(group, 128)
    short = block == 32 and zeros is None and scales.format_name == "BF16"

    def heads(span: slice) -> np.ndarray:
        if short:
            values: np.ndarray = scales.mapped.view(np.uint16).reshape(rows, -1)[span]
        else:
            factors = scales.to_floats().view(np.uint32)
            values = (factors.reshape(rows, -1) if packing == Packing.ROWS else factors.T)[span]
            values = values | (zeros()[span] if zeros else 8)
        return values if group == block else values.repeat(group // block, axis=1)

    name = "INT4_32S" if short else f"INT4_{block}"
    repack = PackedInt4(packing, codes.mapped, heads)
    return replace(codes, format_name=name, shape=shape, repack=repack)
