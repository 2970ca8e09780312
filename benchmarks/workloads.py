"""The cases that benchmarks.serving times, with each side's flags."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

PENALTY: dict[str, Any] = {"presence_penalty": 1.5}
SCHEMA: dict[str, Any] = {"json_schema": {"type": "string", "minLength": 1500}}


class Job(NamedTuple):
    name: str
    prompt_tokens: int
    new_tokens: int = 0  # With none, the prompt is what is timed.
    streams: int = 1
    cached_tokens: int = 0  # Sent once before, and then in front of the prompt.
    fields: str = "{}"  # More of the request, as JSON.


class Case(NamedTuple):
    name: str
    our_flags: str
    peer_flags: list[str]  # Every choice is timed, and each job counts its best.
    jobs: list[Job]
    skewed: bool | None = False  # None for a file whose routing cannot be set.
    together: bool = True  # Whether RAM holds every server at once, so that they can take turns.
    ram_gb: float | None = None  # Of a memory cgroup for each server.
    beside_ample: bool = False  # Whether ktserve is also timed without it.
    peer_jobs: Sequence[list[Job]] = ()  # For each choice of flags, if it is not meant for all.


_PREFILL, _DECODE = Job("prefill 512", 512), Job("decode", 512, 128)
_LONG_PREFILL, _FOUR = Job("prefill 8192", 8192), Job("decode, 4 streams", 32, 48, 4)
_SHORT_DECODE = Job("decode", 8, 64)
_ON_GPU = "-ngl 99 -fa on -lm none -np 4 -kvu"
_OFFLOADED = f"{_ON_GPU} -c 40960 -cmoe -b 8192 -ub 8192"
_CACHED = [f"{_OFFLOADED} --moe-cache-mib 4400 --moe-cache-cpu-share {s}" for s in (0, 0.4, 0.7)]
_DEEPSEEK = f"{_ON_GPU} -c 9216 -cmoe -b 8192"
# Within 12 GB of VRAM: whole layers of experts, or a cache beside as few as RAM calls for.
_SHORT_RAM = [
    f"{_ON_GPU} -c 32768 {flags}"
    for flags in ("-ncmoe 29", "-ncmoe 41 --moe-cache-mib 4200 --moe-cache-cpu-share 0.4")
]
# Mapped, as its experts do not fit. The first is for decode, and the second for prefill.
_MAPPED = [
    f"-ngl 99 -fa on -np 4 -kvu -c 18432 {flags}"
    for flags in ("-ncmoe 25", "-ncmoe 31 -b 8192 -ub 8192")
]
_RECURRENT = "-ngl 99 -fa on -lm none -np 16 -kvu -c 40960 -b 4096 -ub 4096"
_RECURRENT_PLACES = {
    "12gb": (
        "12 GB",
        "--gpu_memory_gb 12",
        f"{_RECURRENT} -cmoe --moe-cache-mib 5000 --moe-cache-cpu-share 0.4",
    ),
    "vram": ("all in VRAM", "", _RECURRENT),
}
_RECURRENT_JOBS = [
    _DECODE,
    _DECODE._replace(name="decode, with a penalty", fields=json.dumps(PENALTY)),
    _DECODE._replace(name="decode, with a schema", fields=json.dumps(SCHEMA)),
    Job("decode, 16 streams", 32, 48, 16),
    *(Job(f"prefill {tokens}", tokens) for tokens in (64, 8192, 32768)),
    Job("prefill 400 after 16K cached", 400, cached_tokens=16384),
]

CPU_CASE = Case(
    "CPU only",
    "--cache_lens 4096 --speculation off",
    ["-c 4096 -np 1"],
    [_PREFILL, Job("decode", 16, 128), _DECODE._replace(name="decode after 512")],
    skewed=None,
)
HYBRID_CASES = {
    "ram": Case(
        "Experts in RAM",
        "--gpu_experts 0",
        [_OFFLOADED],
        [
            *(_DECODE, _FOUR, Job("prefill 64", 64), _PREFILL, _LONG_PREFILL),
            Job("decode at 32K", 32768, 64),
            # By now the KV pool is full, so ktserve first copies as many tokens out to RAM.
            Job("prefill 8192, evicting", 8192),
        ],
    ),
    "quarter": Case("A quarter in VRAM, uniform", "--gpu_experts 32", _CACHED, [_DECODE]),
    "skewed": Case("A quarter in VRAM, skewed", "--gpu_experts 32", _CACHED, [_DECODE], True),
    "vram": Case(
        "All in VRAM",
        "",
        [f"{_ON_GPU} -c 40960 -b 4096 -ub 4096"],
        [_DECODE, _PREFILL, _LONG_PREFILL],
    ),
    **{
        f"short-{routing}": Case(
            f"12 GB and 16 GB of RAM, {routing}",
            "--gpu_memory_gb 12",
            _SHORT_RAM,
            [_DECODE, _PREFILL, _LONG_PREFILL],
            skewed=routing == "skewed",
            together=False,
            ram_gb=16,
            beside_ample=True,
            peer_jobs=[[_DECODE]] * 2,
        )
        for routing in ("uniform", "skewed")
    },
    # The cap is 60% of the 10.4 GB of experts that VRAM does not hold.
    "disk": Case(
        "12 GB, 6.2 GB of RAM and disk, skewed",
        "--gpu_memory_gb 12",
        _MAPPED,
        [_SHORT_DECODE, _LONG_PREFILL],
        skewed=True,
        together=False,
        ram_gb=6.2,
        peer_jobs=[[_SHORT_DECODE], [_LONG_PREFILL]],
    ),
    # For Qwen3.5-35B-A3B from benchmarks.families.
    **{
        f"qwen3.5-{key}": Case(
            f"Qwen3.5, {name}", f"{ours} --max_batch_size 16", [peer], _RECURRENT_JOBS, True
        )
        for key, (name, ours, peer) in _RECURRENT_PLACES.items()
    },
    **{
        f"qwen3.5-{key}-mtp": Case(
            f"Qwen3.5, {name}, MTP",
            f"{ours} --speculation mtp",
            [f"{peer} --spec-type draft-mtp --spec-draft-n-max 3"],
            [_DECODE],
            True,
        )
        for key, (name, ours, peer) in _RECURRENT_PLACES.items()
    },
    # For 10 layers from benchmarks.families. The whole model has 11.3 GB of a 24 GB GPU for its
    # expert cache, and these get 7/58 of that beside their own weights, KV cache and workspace.
    "deepseek": Case(
        "DeepSeek-V3",
        "--gpu_memory_gb 7.9 --cache_lens 9216",
        # Neither is held to that VRAM: the first is for decode, and the second for prefill.
        [
            f"{_DEEPSEEK} -ub 2048 --moe-cache-mib 1300 --moe-cache-cpu-share 0.7",
            f"{_DEEPSEEK} -ub 8192",
        ],
        [_DECODE, _LONG_PREFILL],
        skewed=None,
        together=False,
    ),
}
