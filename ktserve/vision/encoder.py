"""Runs a tower whose weights wait on the host. Its device holds one block of them at a time."""

import zlib
from collections.abc import Callable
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


def _blocks(tower: Tower) -> dict[str, nn.Module]:
    lists = ((n, each) for n, each in tower.named_modules() if isinstance(each, nn.ModuleList))
    return {f"{name}.{n}.": block for name, blocks in lists for n, block in enumerate(blocks)}


def _lay_out(tower: Tower) -> tuple[dict[str, int], int]:
    """Where each weight starts on the device, and how many values that takes in all.

    Blocks share one place, after the weights that are outside them.
    """
    state, blocks = tower.state_dict(), tuple(_blocks(tower))
    starts: dict[str, int] = {}

    def place(names: list[str], start: int) -> int:
        for name in names:
            starts[name], start = start, start + round_up(state[name].numel(), _ALIGNMENT)
        return start

    shared = place([name for name in state if not name.startswith(blocks)], 0)
    ends = [place([name for name in state if name.startswith(block)], shared) for block in blocks]
    return starts, max(ends)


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
        for prefix, block in _blocks(self._tower).items():
            block.register_forward_pre_hook(partial(self._before_block, prefix))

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
            if gpu:
                pin(memory, self, gpu)
        except MemoryError as error:
            log.warning("CUDA refused to pin the vision tower (%s): images are slower", error)

    @torch.inference_mode()
    def encode(self, image: Image, room: torch.Tensor) -> torch.Tensor:
        """Features on the host, as [1 + depth, tokens, width].

        It runs on the device and in the type of `room`, whose `staged_values` it overwrites.
        """
        state, blocks = self._tower.state_dict(), tuple(_blocks(self._tower))
        self._staged = {
            name: room[start : start + state[name].numel()].view(state[name].shape)
            for name, start in self._starts.items()
        }
        try:
            self._stage([name for name in state if not name.startswith(blocks)])
            tensors = self._staged | {n: t.to(room.device) for n, t in self._computed.items()}
            pixels = self._pixels(image, room.device).to(room.dtype)
            with sdpa_kernel(_FUSED_ATTENTION):
                features = torch.func.functional_call(self._tower, tensors, pixels)
            return torch.stack([each.cpu() for each in features]).float()
        finally:
            self._staged = {}

    def _pixels(self, image: Image, device: torch.device) -> torch.Tensor:
        side = self._tower.token_side
        shape = image.rows * side, image.columns * side, 3
        data = bytearray(zlib.decompress(image.pixels))
        pixels = torch.frombuffer(data, dtype=torch.uint8).view(shape).to(device) / 255
        mean, deviation = map(pixels.new_tensor, (self._stored.mean, self._stored.deviation))
        return pixels.sub_(mean).div_(deviation)

    def _before_block(self, prefix: str, *_: object) -> None:
        self.on_block()
        self._stage([name for name in self._staged if name.startswith(prefix)])

    def _stage(self, names: list[str]) -> None:
        for name in names:
            values = self._kept[name] if self._kept else _read(self._stored.weights[name])
            self._staged[name].view(-1).copy_(values, non_blocking=bool(self._kept))
