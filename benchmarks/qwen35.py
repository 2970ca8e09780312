"""An MTP head for a synthetic Qwen3.5-MoE file, which is really right as often as published ones.

    python -m benchmarks.qwen35 FILE [--head right|never]

This rewrites the head of a file from benchmarks.families if asked, and measures it on the CPU.

The model follows each word with the next in the vocabulary, sampled or not, so its text never
repeats. The head passes the embedding through and adds noise, which makes some guesses wrong.
"""

import argparse
import bisect
import math
import random
from pathlib import Path
from statistics import NormalDist
from typing import Any

import gguf
import numpy as np

import ktserve
from benchmarks import synthetic
from benchmarks.synthetic import Tensor
from ktserve.weights.gguf_files import Reader

HEADS = ("right", "never")
# What published heads give with three drafts, the step's own token included.
_TOKENS_A_STEP, _DRAFTS = 2.6, 3
# The next token's logit, and the scale of the head's logits: enough for sampling to take the best.
_NEXT_LOGIT, _HEAD_SHARPNESS = 16, 30
_PROJECTION = "nextn.eh_proj.weight"


def with_head(tensors: list[Tensor], config: Any) -> list[Tensor]:
    """The trunk's tensors, and then a head like the first full layer."""
    prefix, width = f"blk.{config.num_hidden_layers}.", config.hidden_size
    trunk = [_for_links(tensor, width) for tensor in tensors]
    like = f"blk.{config.layer_types.index('full_attention')}."
    layer = [t._replace(name=t.name.replace(like, prefix)) for t in trunk if like in t.name]
    scales = {"enorm": 1, "hnorm": 1, "shared_head_norm": _HEAD_SHARPNESS}
    norms = [Tensor(f"{prefix}nextn.{n}.weight", "F32", (width,), 0, s) for n, s in scales.items()]
    return [*trunk, *layer, *norms, Tensor(prefix + _PROJECTION, "Q8_0", (width, 2 * width), 1)]


def _for_links(tensor: Tensor, width: int) -> Tensor:
    if tensor.name.startswith("token_embd"):
        return tensor._replace(format_name="Q4_0")  # The gguf package can write this one.
    if tensor.name.startswith("output_norm"):
        return tensor._replace(deviation=0, mean=_NEXT_LOGIT / _match(width))
    return tensor


def _match(width: int) -> float:
    """A normalised embedding times the next token's row of the output matrix. Others give ~1."""
    return math.sqrt(width / (1 + synthetic.EMBEDDING_MEAN**2))


def link_tokens(file: Path) -> None:
    """Makes each word's embedding from the next one's row of the output matrix.

    Single bytes stay random, so that replies differ even if a grammar gives them one first token.
    """
    tensors = {tensor.name: tensor for tensor in Reader(file, "r+").tensors}
    table, output = tensors["token_embd.weight"], tensors["output.weight"]
    width, count = map(int, table.shape)
    stored = getattr(gguf.quants, output.tensor_type.name)

    def link(ids: np.ndarray) -> None:
        # gguf's functions for whole tensors take 16 rows at a time, too few to share among threads.
        blocks = np.asarray(output.data)[(ids + 1) % count].reshape(-1, stored.type_size)
        rows = stored.dequantize_blocks(blocks).reshape(-1, width)
        rows *= math.sqrt(width) / np.linalg.norm(rows, axis=1, keepdims=True)
        rows += synthetic.EMBEDDING_MEAN
        blocks = gguf.quants.Q4_0.quantize_blocks(rows.reshape(-1, gguf.quants.Q4_0.block_size))
        table.data[ids] = blocks.reshape(len(ids), -1)

    synthetic.on_every_cpu(link, np.array_split(np.arange(256, count), 1 + count // 512))


def set_head(file: Path, kind: str) -> None:
    """Rewrites its projection in place, so that one file serves both workloads."""
    tensors = {tensor.name: tensor for tensor in Reader(file, "r+").tensors}
    [projection] = (tensor for name, tensor in tensors.items() if name.endswith(_PROJECTION))
    width = int(projection.shape[1])
    rng = np.random.default_rng(2)
    noise = rng.permutation(np.eye(width)) * rng.choice([-1, 1], width)
    halves = [np.eye(width) * (kind == "right"), _noise_for(tensors["output.weight"]) * noise]
    values = np.concatenate(halves, axis=1, dtype=np.float32)
    projection.data[:] = gguf.quantize(values, projection.tensor_type)


def _noise_for(output: gguf.ReaderTensor) -> float:
    """How much leaves the next token's logit the greatest as often as is wanted."""
    rng, levels = np.random.default_rng(3), np.arange(0, 50, 0.01)
    (width, count), trials, groups = map(int, output.shape), 8000, 64
    lengths = np.linalg.norm(gguf.dequantize(output.data[:4096], output.tensor_type), axis=1)
    # The best of the other logits: the best of each group of rows of one length, and then of those.
    best = np.vectorize(NormalDist().inv_cdf)(rng.random((trials, groups)) ** (groups / count))
    rivals = (best * np.quantile(lengths, (np.arange(groups) + 0.5) / groups)).max(axis=1)
    rivals, own = rivals / rng.choice(lengths, trials), rng.standard_normal(trials)

    def is_too_much(level: float) -> bool:
        rate = np.mean(_match(width) + level * own > math.hypot(1, level) * rivals)
        return bool(sum(rate**n for n in range(_DRAFTS + 1)) < _TOKENS_A_STEP)

    return float(levels[bisect.bisect(levels, False, key=is_too_much)])


def tokens_a_step(file: Path, prompts: int = 16, tokens: int = 64) -> float:
    """With three drafts in every step, whatever they cost."""
    flags: Any = {"speculation": "mtp", "device": "cpu", "max_batch_size": 1, "cache_lens": 512}
    llm, rng = ktserve.LLM(file.parent, gguf_path=file, **flags), random.Random(0)
    speculator: Any = llm._engine.scheduler.speculator
    # With drafts free, a batch of one fills the three rows that it has to spare.
    speculator._rates = lambda streams, offers, passes: list(range(len(offers) + 1))
    texts = [rng.choices(range(llm._engine.limits.vocabulary), k=8) for _ in range(prompts)]
    llm.generate(texts, max_tokens=tokens, temperature=1, top_k=40, seed=0, ignore_eos=True)
    return 1 + _DRAFTS * speculator.accepted / speculator.drafted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--head", choices=HEADS)
    arguments = parser.parse_args()
    if arguments.head:
        set_head(arguments.file, arguments.head)
    print(f"{tokens_a_step(arguments.file):.2f} tokens a step with {_DRAFTS} drafts")
