"""The first token after a 1920 x 1080 screenshot, and what a tower costs text, on Qwen3.5.

    python -m benchmarks.screenshot FOLDER [--llama_server PATH] [--random_tower]

FOLDER has a config, a tokenizer, a GGUF file and its mmproj file, which --random_tower writes.
"""

import argparse
import base64
import contextlib
import io
import itertools
import json
import random
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
from PIL import Image, ImageDraw

from benchmarks import report
from benchmarks.jobs import random_prompt
from benchmarks.servers import FAILURES, KTSERVE, Server, started
from benchmarks.synthetic import Tensor, write_tensors
from ktserve.weights.gguf_files import find_gguf_shards

_PEER, _BLIND = "llama.cpp", "ktserve --language_model_only"
_OURS = "--gpu_memory_gb 12 --cache_lens 40960 --speculation off"
# Within 12 GB beside its tower. A screenshot fits in one batch, and keeps all its tokens.
_PEERS = (
    "-ngl 99 -fa on -lm none -fit off -np 1 -c 40960 -b 4096 -ub 4096 -cmoe --moe-cache-mib 4000 "
    "--moe-cache-cpu-share 0.4 --cache-ram 0 --image-max-tokens 4096"
)
# The tokens around an image, which a synthetic tokenizer spells out, may differ by this many.
_MOST_DIFFERENCE = 48
_SCREENSHOT_TOKENS = 2040


@dataclass
class Figures:
    first_token: list[float] = field(default_factory=list)  # Seconds.
    prompt_tokens: int = 0
    decode: list[float] = field(default_factory=list)  # Tokens a second, after each long prompt.
    has_failed: bool = False


def write_random_tower(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())["vision_config"]
    hidden, inner, side = (config[f"{name}_size"] for name in ("hidden", "intermediate", "patch"))
    merged, width = hidden * config["spatial_merge_size"] ** 2, config["out_hidden_size"]
    writer = gguf.GGUFWriter(folder / "mmproj-synthetic-F16.gguf", "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_attention_layernorm_eps(1e-6)
    for key, value in {
        "projection_dim": width,
        "image_size": side * round(config["num_position_embeddings"] ** 0.5),
        "patch_size": side,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "block_count": config["depth"],
        "attention.head_count": config["num_heads"],
        "spatial_merge_size": config["spatial_merge_size"],
    }.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    block = {"attn_qkv": (3 * hidden, hidden), "attn_out": (hidden, hidden)}
    block |= {"ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    blocks = [f"v.blk.{n}" for n in range(config["depth"])]
    matrices = {f"{each}.{name}": shape for each in blocks for name, shape in block.items()}
    matrices |= {"mm.0": (merged, merged), "mm.2": (width, merged)}
    norms = ["v.post_ln", *(f"{each}.ln{n}" for each in blocks for n in (1, 2))]
    biases = dict.fromkeys([*norms, "v.patch_embd"], hidden) | {
        name: rows for name, (rows, _) in matrices.items()
    }
    patches = ("F16", (hidden, 3, side, side), 0.5 / side)
    tensors = [Tensor(f"v.patch_embd.weight{frame}", *patches) for frame in ("", ".1")]
    places = config["num_position_embeddings"], hidden
    tensors.append(Tensor("v.position_embd.weight", "F32", places, 0.5))
    tensors += [Tensor(f"{n}.weight", "F16", s, s[1] ** -0.5) for n, s in matrices.items()]
    tensors += [Tensor(f"{name}.weight", "F32", (hidden,), 0.02, 1.0) for name in norms]
    tensors += [Tensor(f"{name}.bias", "F32", (rows,), 0.01) for name, rows in biases.items()]
    write_tensors(writer, tensors)


def _screenshot(seed: int) -> str:
    """Lines of text, as a data URL. Each seed gives another, so that none is a hit."""
    rng, picture, file = random.Random(seed), Image.new("RGB", (1920, 1080), "white"), io.BytesIO()
    for top in range(0, 1080, 18):
        line = " ".join(rng.randbytes(rng.randrange(1, 6)).hex() for _ in range(rng.randrange(40)))
        ImageDraw.Draw(picture).text((8, top), line, rng.choice(["black", "navy", "maroon"]))
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _first_token(server: Server, seed: int) -> tuple[float, int]:
    """The seconds until a reply of one token, and the tokens of its prompt."""
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": _screenshot(seed)}}]
    parts.append({"type": "text", "text": "What is on the screen?"})
    body = json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1})
    sent = time.perf_counter()
    reply = server.post("/v1/chat/completions", body)
    seconds = time.perf_counter() - sent
    if reply.get("usage", {}).get("prompt_tokens", 0) < _SCREENSHOT_TOKENS:
        raise RuntimeError(f"the screenshot was not seen whole: {reply}\n{server.log()[-3000:]}")
    return seconds, reply["usage"]["prompt_tokens"]


def _decode_rate(server: Server, seed: int) -> float:
    timing = server.complete(random_prompt(str(seed), 16), 256, seed)
    return (timing.tokens - 1) / (timing.last_text - timing.first_text)


def _measure(commands: dict[str, list[str]], rounds: int) -> dict[str, Figures]:
    """The servers take turns. The first round warms up, and is not counted."""
    figures = {name: Figures() for name in commands}
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, command in commands.items():
            servers[name] = stack.enter_context(started(command))
            if name != _PEER:  # ktserve measures the machine, so two never start together.
                servers[name].wait_until_ready()
        for seed, (name, server) in itertools.product(range(rounds + 1), servers.items()):
            try:
                server.wait_until_ready()
                own = figures[name] if seed else Figures()
                if name != _BLIND:
                    seconds, own.prompt_tokens = _first_token(server, seed)
                    own.first_token.append(seconds)
                else:  # Any long prompt borrows from the expert cache, which slows what follows.
                    server.complete(random_prompt(f"text {seed}", _SCREENSHOT_TOKENS), 1, seed)
                if name != _PEER:  # With a tower, it takes no prompt of token ids.
                    own.decode.append(_decode_rate(server, seed))
                print(f"{name}, round {seed}: {own}", file=sys.stderr)
            except FAILURES as error:
                figures[name].has_failed = True
                print(f"{name} FAILED in round {seed}: {error}", file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama_server")
    parser.add_argument("--random_tower", action="store_true")
    parser.add_argument("--flags", default=_OURS, help="ktserve's")
    parser.add_argument("--peer_flags", default=_PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder, commands = arguments.folder, {}
    if arguments.random_tower:
        write_random_tower(folder)
    file, mmproj = str(find_gguf_shards(folder)[0]), str(next(folder.glob("*mmproj*.gguf")))
    if arguments.llama_server:
        files = ["-m", file, "--mmproj", mmproj]
        commands[_PEER] = [arguments.llama_server, *files, *arguments.peer_flags.split()]
    command = [*KTSERVE, "--model_path", str(folder), "--gguf_path", file, *arguments.flags.split()]
    commands["ktserve"] = [*command, "--mmproj", mmproj]
    commands[_BLIND] = [*command, "--language_model_only"]
    figures = _measure(commands, arguments.rounds)
    print(report.cpu_name())
    report.print_heading("Server", "Prompt tokens", "First token, s", "Text decode, tokens/s")
    for name, each in figures.items():
        runs = (report.figure(runs) if runs else "" for runs in (each.first_token, each.decode))
        report.print_row(name, each.prompt_tokens or "", *runs)
    if any(each.has_failed for each in figures.values()):
        raise SystemExit("A server failed")
    ours = figures["ktserve"]
    print(f"\nWith the tower, text decodes at {report.ratio(ours.decode, figures[_BLIND].decode)}")
    if peer := figures.get(_PEER):
        if abs(peer.prompt_tokens - ours.prompt_tokens) > _MOST_DIFFERENCE:
            raise SystemExit("The servers made different numbers of tokens of the screenshot")
        speed = report.ratio(peer.first_token, ours.first_token)
        print(f"The first token comes {speed} as fast as llama.cpp's")


if __name__ == "__main__":
    main()
