"""Runs a tower whose weights wait on the host. Its device holds two blocks of them at a time."""

import itertools
import math
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ktserve.devices.memory import huge_pages
from ktserve.devices.pinning import pin
from ktserve.kernels.matrices import round_up
from ktserve.logs import log
from ktserve.scheduler.requests import Image
from ktserve.vision.description import StoredTower
from ktserve.vision.towers import Tower
from ktserve.weights.file_pages import release
from ktserve.weights.tensors import StoredTensor

# Tensors start at multiples of this many values, which tensor cores need.
_ALIGNMENT = 128
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# The remaining kind would hold a score for every pair of patches.
_FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def _blocks(tower: Tower) -> tuple[list[str], list[str]]:
    """The prefixes of its longest list of blocks, which run in turn, and of all the others."""
    lists = (
        [f"{name}.{n}." for n in range(len(each))]
        for name, each in tower.named_modules()
        if isinstance(each, nn.ModuleList)
    )
    longest, *others = sorted(lists, key=len, reverse=True)
    return longest, list(itertools.chain(*others))


def _lay_out(tower: Tower) -> tuple[dict[str, int], int]:
    """Where each weight starts on the device, and how many values that takes in all.

    After the weights that are outside blocks come three places: for the even and the odd blocks of
    the longest list, and for the rest.
    """
    state, (in_turn, others) = tower.state_dict(), _blocks(tower)
    starts: dict[str, int] = {}

    def place(names: list[str], start: int) -> int:
        for name in names:
            starts[name], start = start, start + round_up(state[name].numel(), _ALIGNMENT)
        return start

    end = place([name for name in state if not name.startswith((*in_turn, *others))], 0)
    for blocks in (in_turn[::2], in_turn[1::2], others):
        ends = [place([name for name in state if name.startswith(block)], end) for block in blocks]
        end = max(ends, default=end)
    return starts, end


def staged_values(tower: Tower) -> int:
    return _lay_out(tower)[1]


def _read(tensor: StoredTensor) -> torch.Tensor:
    if dtype := _FLOATS.get(tensor.format_name):
        return torch.from_numpy(np.array(tensor.blocks())).view(dtype).flatten()
    return torch.from_numpy(tensor.to_floats()).flatten().half()


def _as_product(convolution: Any, x: torch.Tensor) -> torch.Tensor:
    """Each input is one kernel's size. This is far quicker, and loads no cuDNN into VRAM."""
    return nn.functional.linear(x.flatten(1), convolution.weight.flatten(1), convolution.bias)


class Encoder:
    """Unless it `keep`s its weights in RAM, it reads them from their files for each image."""

    def __init__(self, stored: StoredTower) -> None:
        self._stored, self._tower = stored, stored.module
        self._starts, self.staged_values = _lay_out(self._tower)
        self._kept: dict[str, torch.Tensor] = {}
        self._staged: dict[str, torch.Tensor] = {}
        # Called before each block, as a sign of progress.
        self.on_block: Callable[[], object] = lambda: None
        self._computed: dict[str, torch.Tensor] = {}
        for path, module in self._tower.named_modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                vars(module)["forward"] = partial(_as_product, module)
            # No file holds these, and the meta device gave them no values.
            if names := module._non_persistent_buffers_set:
                built = type(module)(self._tower.config)
                self._computed |= {f"{path}.{name}": built.get_buffer(name) for name in names}
        self._in_turn, self._others = _blocks(self._tower)
        self._following = dict(itertools.pairwise(self._in_turn))
        for prefix in self._in_turn + self._others:
            block = self._tower.get_submodule(prefix[:-1])
            block.register_forward_pre_hook(partial(self._before_block, prefix))
        self._copies: torch.cuda.Stream | None = None  # If weights are on their way to a GPU.

    def keep(self, gpu: torch.device | None) -> None:
        """Reads the weights into RAM, which is pinned for a `gpu`."""
        weights = self._stored.weights
        memory, start = huge_pages(self._stored.bytes + _ALIGNMENT * len(weights)), 0
        for name, tensor in weights.items():
            values = _read(tensor)
            room = memory[start : start + values.nbytes].view(values.dtype)
            self._kept[name] = room.copy_(values)
            start += round_up(values.nbytes, _ALIGNMENT)
            release([tensor])
        try:
            if gpu and pin(memory, self, gpu) and gpu.type == "cuda":
                self._copies = torch.cuda.Stream(gpu)
        except MemoryError as error:
            log.warning("CUDA refused to pin the vision tower (%s): images are slower", error)

    @torch.inference_mode()
    def encode(self, image: Image, room: torch.Tensor) -> torch.Tensor:
        """Features on the host, as [1 + depth, tokens, width].

        It runs on the device and in the type of `room`, whose `staged_values` it overwrites.
        """
        state, later = self._tower.state_dict(), (*self._in_turn[1:], *self._others)
        self._staged = {
            name: room[start : start + state[name].numel()].view(state[name].shape)
            for name, start in self._starts.items()
        }
        try:
            self._stage([name for name in state if not name.startswith(later)])
            tensors = self._staged | {n: t.to(room.device) for n, t in self._computed.items()}
            pixels = self._pixels(image, room.device).to(room.dtype)
            with sdpa_kernel(_FUSED_ATTENTION):
                features = torch.func.functional_call(self._tower, tensors, pixels)
            return torch.stack(features).cpu()
        finally:
            self._staged = {}

    def _pixels(self, image: Image, device: torch.device) -> torch.Tensor:
        side = self._tower.token_side
        shape = image.rows * side, image.columns * side, 3
        data = bytearray(zlib.decompress(image.pixels, bufsize=math.prod(shape)))
        pixels = torch.frombuffer(data, dtype=torch.uint8).view(shape).to(device) / 255
        mean, deviation = map(pixels.new_tensor, (self._stored.mean, self._stored.deviation))
        return pixels.sub_(mean).div_(deviation)

    def _before_block(self, prefix: str, *_: object) -> None:
        """A GPU copies the next block's weights while it runs this one."""
        self.on_block()
        is_beside = prefix in self._in_turn and next(iter(self._staged.values())).is_cuda
        copies = self._copies if is_beside else None
        if copies:
            work = torch.cuda.current_stream(copies.device)
            work.wait_stream(copies)
            copies.wait_stream(work)
        if wanted := prefix if prefix in self._others else self._following.get(prefix):
            with torch.cuda.stream(copies) if copies else nullcontext():
                self._stage([name for name in self._staged if name.startswith(wanted)])

    def _stage(self, names: list[str]) -> None:
        for name in names:
            values = self._kept[name] if self._kept else _read(self._stored.weights[name])
            self._staged[name].view(-1).copy_(values, non_blocking=bool(self._kept))
