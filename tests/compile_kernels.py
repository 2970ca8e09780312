"""Compiles every GPU kernel for GPUs that are not here: python -m tests.compile_kernels 86 120.

With --share, each GPU gets only its part of them. It stands in for Triton's driver, so the
kernels are specialised by their real launch code.
"""

import argparse
import dataclasses
import json
import re
from functools import partial
from itertools import chain
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from ktserve.experts import cache, handoff
from ktserve.experts.homes import Homes
from ktserve.experts.store import ExpertStore
from ktserve.kernels import sizes
from ktserve.kernels.compressed import CompressedLayer, Compressor
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.gpu import activation, drafting, logits, rowwise, sampling, streams
from ktserve.kernels.gpu.attention import (
    compressed,
    compressor,
    convolution,
    delta,
    gqa,
    index_keys,
    mla,
    selected_gqa,
    selection,
)
from ktserve.kernels.gpu.gemm import fragment_linear, fragments, linear, tiles, tilings, w4a16
from ktserve.kernels.gpu.moe.flags import await_flag
from ktserve.kernels.gpu.moe.prefill import run_resident
from ktserve.kernels.gpu.moe.rows import add_rows, take_rows
from ktserve.kernels.image_rows import ImageRows
from ktserve.kernels.layers import Convolution, DeltaLayer, LatentLayer, Norm, Routing, TokenExperts
from ktserve.kernels.logit_edits import RowEdits
from ktserve.kernels.matrices import ExpertShape, Matrix, MatrixShape
from ktserve.kernels.selection import Selection, Sparsity
from ktserve.kernels.streams import HyperLayer
from ktserve.weights.formats import FORMATS
from ktserve.weights.tensors import GELU, Activation
from tests.devices import cpu_kernels, random_experts
from tests.test_attention import attention_layer, dirty_pages, make_batch
from tests.test_selection import index_layer


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def launch_format_kernels(format_name):
    shape = MatrixShape(FORMATS[format_name], 256, 2048)
    matrix = Matrix(shape, torch.empty(shape.bytes, dtype=torch.uint8))
    linear.embed(matrix, torch.zeros(1, dtype=torch.int32), 1.0)
    for tokens in (1, 512):
        linear.linear([matrix], None, torch.empty(tokens, 2048))
    x, out = torch.empty(8, 2048), torch.empty(8, 256)
    if w4a16.covers(shape):
        w4a16.multiply([matrix], None, x, out)
    elif fragments.covers(shape):
        fragment_linear.multiply([matrix], None, x, out)


def launch_int8_tiles():
    x, shape = torch.empty(512, 2048), MatrixShape(FORMATS["Q4_K"], 2048, 2048)
    ids = torch.zeros(512, 2, dtype=torch.int64)
    with mock.patch.object(tilings, "int8_devices", {x.device}):
        linear.linear([Matrix(shape, x.view(torch.uint8))], None, x)
        run_resident(ExpertShape(shape, shape, shape), ids[0], x, ids, ids.float(), 16)


def launch_expansion():
    x, shape = torch.empty(2048, 2048), MatrixShape(FORMATS["Q4_K"], 2048, 2048)
    with mock.patch("torch.mm"):
        tiles.multiply([Matrix(shape, x.view(torch.uint8))], None, x, x)


def launch_experts():
    cpu, hidden = cpu_kernels(), 2048
    layer = cpu.load_experts(random_experts(0, ["Q4_K", "Q4_K", "Q6_K"], 2, hidden, 768)[0])
    for tokens in (1, 8, 17, 512):
        x, ids = torch.empty(tokens, hidden), torch.zeros(tokens, 2, dtype=torch.int64)
        addresses = torch.from_numpy(np.ones(2, dtype=np.int64))
        run_resident(layer.shape, addresses, x, ids, ids.float(), 16)
    homes = Homes([(layer.shape, 2)], sizes.least_expert_memory([(layer.shape, 2)], 1), 1 << 30, 1)
    memory = torch.empty(homes.vram, dtype=torch.uint8)
    store = ExpertStore(cpu, homes, None, memory)
    store.add_layer(layer.stored)
    slots = cache.ExpertCache(store, memory)
    # With every expert pinned in RAM, and then with homes in VRAM and others out of reach.
    for slots.has_homes, pinned in ((False, [1, 1]), (True, [1, 0])):
        slots.fetch(layer.shape.bytes)
        limits = sizes.GpuSizes(0, 0, 16, 2)
        mailbox = handoff.Handoff(cpu, store, slots, limits, np.array(pinned), [0, 0, 1])
        mailbox.submit(0, x[:1], ids[:1], ids[:1].float(), polled=True)
        mailbox.finish(polled=True)
    await_flag(ids.int(), 0, 1, ids.int())
    for move in (take_rows, add_rows):
        move(x, ids, x)
    limited = Activation(1.702, 0.0, 7.0, 7.0, 1.0)
    clamped = dataclasses.replace(layer.shape, has_biases=True, activation=limited)
    for tokens in (1, 17):
        ids = torch.zeros(tokens, 2, dtype=torch.int64)
        run_resident(clamped, addresses, x[:tokens], ids, ids.float(), 16)


def launch_rowwise():
    x, ids = torch.empty(512, 2048), torch.zeros(512, 2, dtype=torch.int64)
    rowwise.add_and_norm(x, x, 1.0, Norm(x[0], 1e-6), 1.0)
    activation.activate(x, GELU)
    activation.soft_cap(x, 30.0)
    rowwise.route(x[:, :256], Routing(8, True, True, 2.5, 8, 4, True), x[0])
    fixed = TokenExperts(ids.int(), ids.int())
    rowwise.route(x[:, :256], Routing(6, True, softplus=True), None, fixed)
    rowwise.normalise(x, Norm(x[0], 1e-6), x)
    rowwise.add_gated(x, x, x)
    rowwise.fill_awaited_tokens(ids[0].int(), ids[0].int())
    drawn = sampling.draw_tokens(torch.empty(1, 248320), x)
    inputs = drafting.PassInputs(*[drawn] * 4, x, x, drawn)
    for move in (drafting.accept, drafting.advance):
        move(inputs, torch.empty(1, 16, 10).double(), drawn, x, drawn.expand(1, 8))
    logits.edit_logits(x, [RowEdits(0, np.zeros((1, 3), np.float32), None)])


def deepseek_layer(cpu, x, bits, fewest_expanded=256):
    shapes = [
        MatrixShape(FORMATS["Q8_0"], 128 * 512, 128),
        MatrixShape(FORMATS["Q4_K"], 128 * 128, 512),
    ]
    ups = [Matrix(shape, x.view(torch.uint8)) for shape in shapes]
    pages, norm = dirty_pages(cpu, 1, 576, bits), Norm(x[0], 1e-6)
    return LatentLayer(128, 0.1, x[:, :64], norm, *ups, pages, pages, fewest_expanded)


def mixed_step():
    return torch.empty(21, 128 * 192), make_batch([range(1), range(20)], [[0], [1, 2]], "cpu")


def launch_gqa(bits):
    """At the sizes of Qwen3 and Gemma 4."""
    cpu, (x, batch) = cpu_kernels(), mixed_step()
    gqa.attention(attention_layer(cpu, 32, 4, 128, bits, normed=True), batch, x)
    wide = attention_layer(cpu, 16, 2, 512, bits, normed=True, value_norm=Norm(x[0], 1e-6))
    gqa.attention(wide, batch, x)


def launch_gqa_options():
    """As Qwen3-Next and gpt-oss use them, and an image in Gemma 4's layers with a window."""
    cpu, (x, batch) = cpu_kernels(), mixed_step()
    gqa.attention(attention_layer(cpu, 16, 2, 256, normed=True, rotated=64, gated=True), batch, x)
    gqa.attention(attention_layer(cpu, 64, 8, 64, window=128, has_sinks=True), batch, x)
    seeing = dataclasses.replace(batch, images=ImageRows(x, x, batch.positions))
    gqa.attention(attention_layer(cpu, 16, 8, 256, normed=True, window=1024), seeing, x)


def launch_mla(bits):
    x, batch = mixed_step()
    for fewest in (2, 256):
        mla.latent_attention(deepseek_layer(cpu_kernels(), x, bits, fewest), batch, x, x)


def launch_delta_net():
    (x, batch), states = mixed_step(), torch.empty(1, 32, 128, 128)
    layer = DeltaLayer(16, True, x[:4, :8192], x, x, Norm(x[0], 1e-6), x, states)
    delta.delta_net(layer, batch, x, x)


def launch_stream_kernels():
    """At the sizes of GLM-5.3-Flash and Qwen3.8-Flash-Next."""
    x, wide = torch.empty(9, 3 * 8192), torch.empty(9, 4, 4096)
    norm, shape = Norm(x[0], 1e-6), MatrixShape(FORMATS["F32"], 16 * 32, 1024)
    layer = HyperLayer(Matrix(shape, x.view(torch.uint8)), 16, x[0], x[0], 1e-5, 1e-6, 20)
    for tokens in (1, 9):
        streams.mix(wide, *streams.read(layer, wide[:tokens], norm))
    streams.mean(streams.add_and_norm(wide[..., :2560], (x, x), norm), x)
    streams.add_by_keys(wide[..., :2560], x, [norm] * 3)
    streams.scaled_silu(x[:, :320], 0.25)
    states, (x, batch) = torch.empty(1, 64, 128, 128), mixed_step()
    convolution.convolve(Convolution(x[:10], x), batch, x)
    delta.delta_net(
        DeltaLayer(64, False, x[:4], x, x, norm, x, states, True, -5.0), batch, *[x] * 4
    )


def launch_sparse_attention(bits):
    """At the sizes of DeepSeek-V3.2 and Qwen3.8-Flash-Next."""
    cpu, (x, batch) = cpu_kernels(), mixed_step()

    def select(heads, sparsity, weights, **options):
        layer = index_layer(cpu, heads, sparsity, rotated=64, sizes=(128, 1 << 17), **options)
        index_keys.store_index_keys(layer, batch, x, x, None)
        return Selection(selection.select(layer.selector, batch, x, weights), sparsity)

    chosen = select(64, Sparsity(2048), x, has_bias=True)
    mla.latent_attention(deepseek_layer(cpu, x, bits), batch, x, x, chosen)
    layer = attention_layer(cpu, 16, 2, 256, bits, normed=True, rotated=64, gated=True)
    selected_gqa.selected_attention(layer, batch, x, select(4, Sparsity(512, 4), None, pooled=4))


def launch_compressed_attention():
    """At the sizes of DeepSeek-V4-Flash."""
    cpu, x = cpu_kernels(), torch.empty(3, 64 * 512)
    batch, norm = make_batch([range(1), range(2)], [[0], [1]], "cpu"), Norm(x[0], 1e-6)
    output = Matrix(MatrixShape(FORMATS["FP8_128"], 8192, 4096), x.view(torch.uint8))
    compressor.rotate_pairs(x[:, :8192], 64, x[:, :64], batch)
    pages, inputs = (dirty_pages(cpu, 1, width, 16) for width in (512, 2048))
    pooling = Compressor(4, x[:, :1024], norm, x[:, :64], 0, inputs, pages)
    compressor.compress(pooling, batch, x)
    layer = CompressedLayer(64, 0.1, x[:, :64], 1e-6, norm, x, 128, 0, pages, pooling, 8, output)
    compressed.compressed_attention(layer, batch, x, x, x[:, :512].int())


# A block may ask for 227 KB of shared memory on Hopper. The others compile alike, so each is held
# to the 99 KB of GeForce cards.
SHARES = {
    80: [launch_experts, partial(launch_gqa, 8)],
    86: [partial(launch_gqa, 16), launch_gqa_options, launch_compressed_attention],
    89: [partial(launch_gqa, 4), partial(launch_mla, 4), launch_stream_kernels, launch_int8_tiles],
    90: [partial(launch_mla, 8), launch_rowwise, launch_delta_net, launch_expansion],
    120: [partial(launch_mla, 16), partial(launch_sparse_attention, 16)],
}
for first, launches in enumerate(SHARES.values()):
    launches += [partial(launch_format_kernels, f) for f in native.formats()[first :: len(SHARES)]]


def compile_for(capability, launches):
    compiled = []

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    driver.set_active(AbsentGpu(capability))
    tilings.has_warpgroups.cache_clear()
    JITFunction.__getitem__ = compile_only
    for launch in launches:
        launch()
    return compiled


def sums_over_scattered_threads(ttgir):
    """Triton 3.6 takes the lanes along a reduced axis to be neighbouring bits of their numbers.

    So too the warps. A reshape can break that, and the interpreter cannot show the wrong sum.
    """
    table = r"(\[(?:\[[\d, ]*\](?:, )?)*\])"
    found = re.findall(rf"(#linear\d*) = .*lane = {table}, warp = {table}", ttgir)
    layouts = {name: list(map(json.loads, tables)) for name, *tables in found}
    reduction = r'"tt.reduce".*?axis = (\d).*?\}\) : \(tensor<([\dx]+)x\w+, (#\w+)'
    for axis, shape, layout in re.findall(reduction, ttgir, re.DOTALL):
        size = int(shape.split("x")[int(axis)])
        for steps in layouts.get(layout, []):
            bits = "".join("+" if 0 < step[int(axis)] < size else "-" for step in steps)
            if "-" in bits.strip("-"):
                return True
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="+", type=int, choices=SHARES)
    parser.add_argument("--share", action="store_true")
    arguments = parser.parse_args()
    for capability in arguments.capabilities:
        launches = SHARES[capability] if arguments.share else chain(*SHARES.values())
        for kernel in compile_for(capability, launches):
            assert kernel.metadata.shared <= (227 if capability == 90 else 99) << 10, kernel.name
            assert not sums_over_scattered_threads(kernel.asm["ttgir"]), kernel.name
            print(capability, kernel.name, kernel.metadata.shared)
