"""The cases that benchmarks.serving times, with each side's flags."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.jobs import PENALTY, SCHEMA, Job
from benchmarks.synthetic import SKEW


class Side(NamedTuple):
    flags: str
    only: Sequence[Job] | None = None  # If it is not meant for all the case's jobs.
    name: str = ""  # Of a variant.


class Case(NamedTuple):
    name: str
    our_flags: str
    peers: list[Side]  # Every choice is timed, and each job counts its best.
    jobs: list[Job]
    skew: float | None = 0  # None for a file whose routing cannot be set.
    head: str | None = None  # What the file's MTP head is set to.
    variants: Sequence[Side] = ()  # ktserve again, with these flags added and no cap on RAM.
    ram_gb: float | None = None  # Of a memory cgroup. Servers then run one after another.


def _prefill(tokens: int) -> Job:
    return Job(f"prefill {tokens}", "prefill", tokens, most_rounds=1 if tokens > 10000 else 1000)


def _decode_at(kibi: int) -> Job:
    return Job(f"decode at {kibi}K", "decode", 8, 128, cached_tokens=1024 * kibi)


_START = Job("start, s", "start")
_DECODE, _SHORT_DECODE = Job("decode", "decode", 512, 128), Job("decode", "decode", 8, 64)
_PENALISED = _DECODE._replace(name="decode, with a penalty", fields=json.dumps(PENALTY))
_CONSTRAINED = _DECODE._replace(name="decode, with a schema", fields=json.dumps(SCHEMA))
_FOUR = Job("decode, 4 streams", "decode", 32, 48, 4)
_SIXTEEN = Job("decode, 16 streams", "decode", 32, 48, 16, most_rounds=1)
_RESUME = Job("400 after 16K cached, ms", "first token", 400, cached_tokens=16384)
_PAUSE = Job("a stream's pause while 8K arrives, ms", "pause", 8192, most_rounds=1)
_PREFILLS = [_prefill(512), _prefill(8192)]
_AT_32K = [_prefill(32768), _decode_at(32)]

_ON_GPU = "-ngl 99 -fa on -lm none -fit off -kvu"
_OFFLOADED = f"{_ON_GPU} -np 4 -c 40960 -cmoe -b 8192 -ub 8192"


def _cache(mib: int, cpu_share: float) -> str:
    return f"--moe-cache-mib {mib} --moe-cache-cpu-share {cpu_share}"


CPU_CASES = {
    "short": Case(
        "CPU only",
        "--cache_lens 4096",
        [Side("-c 4096 -np 1"), Side("-c 4096 -np 1 -fa off")],
        [
            _prefill(512),
            Job("decode", "decode", 16, 128),
            _DECODE._replace(name="decode after 512"),
        ],
        skew=None,
    ),
    "long": Case(
        "CPU only, 8K",
        "--cache_lens 9216",
        [Side("-c 9216 -np 1"), Side("-c 9216 -np 1 -fa off")],
        [_prefill(8192), _decode_at(8)],
        skew=None,
    ),
}

_QUARTER = [Side(f"{_OFFLOADED} {_cache(4400, share)}") for share in (0, 0.4, 0.7)]
# Within 12 GB of VRAM: whole layers of experts, or a cache beside as few as RAM calls for.
_SHORT_RAM = [
    Side(f"{_ON_GPU} -np 4 -c 32768 {flags}", [_DECODE])
    for flags in ("-ncmoe 29", f"-ncmoe 41 {_cache(4200, 0.4)}")
]
# Mapped, as its experts do not fit.
_MAPPED = "-ngl 99 -fa on -np 4 -kvu -c 18432"
# For the file of benchmarks.synthetic.
_QWEN3 = {
    "ram": Case(
        "Qwen3-30B, experts in RAM",
        "--gpu_experts 0",
        [Side(_OFFLOADED)],
        [
            *(_START, _DECODE, _FOUR, _prefill(64), *_PREFILLS, _decode_at(32)),
            # By now the KV pool is full, so ktserve first copies as many tokens out to RAM.
            _prefill(8192)._replace(name="prefill 8192, evicting"),
        ],
    ),
    "quarter": Case("Qwen3-30B, a quarter in VRAM", "--gpu_experts 32", _QUARTER, [_DECODE]),
    "skewed": Case("Qwen3-30B, a quarter, skewed", "--gpu_experts 32", _QUARTER, [_DECODE], SKEW),
    "vram": Case(
        "Qwen3-30B, all in VRAM",
        "--cache_lens 40960",
        [Side(f"{_ON_GPU} -np 4 -c 40960 -b 4096 -ub 4096")],
        [_DECODE, *_PREFILLS],
    ),
    **{
        f"short-{routing}": Case(
            f"12 GB and 16 GB of RAM, {routing}",
            "--gpu_memory_gb 12",
            _SHORT_RAM,
            [_DECODE, *_PREFILLS],
            skew,
            variants=[Side("", name="ample RAM")],
            ram_gb=16,
        )
        for routing, skew in (("uniform", 0), ("skewed", SKEW))
    },
    # The cap is 60% of the 10.4 GB of experts that VRAM does not hold.
    "disk": Case(
        "12 GB, 6.2 GB of RAM and disk, skewed",
        "--gpu_memory_gb 12",
        [
            Side(f"{_MAPPED} -ncmoe 25", [_SHORT_DECODE]),
            Side(f"{_MAPPED} -ncmoe 31 -b 8192 -ub 8192", [_prefill(8192)]),
        ],
        [_SHORT_DECODE, _prefill(8192)],
        SKEW,
        ram_gb=6.2,
    ),
}

_IN_VRAM = f"{_ON_GPU} -np 16 -c 40960 -b 4096 -ub 4096"
_IN_12_GB = f"{_IN_VRAM} -cmoe {_cache(5000, 0.4)}"
_DRAFTING = "--spec-type draft-mtp --spec-draft-n-max 3"
_QWEN35_JOBS = [
    *(_START, _DECODE, _PENALISED, _CONSTRAINED, _FOUR, _SIXTEEN),
    *(_prefill(64), *_PREFILLS, _prefill(32768), _RESUME, _PAUSE),
]
# For Qwen3.5-35B-A3B with --head. With this skew, an LRU over a quarter of its experts hits 75%.
_QWEN35_SKEW = 0.9
_QWEN35 = {
    "qwen3.5-12gb": Case(
        "Qwen3.5, 12 GB",
        "--gpu_memory_gb 12 --max_batch_size 16 --cache_lens 40960",
        [Side(_IN_12_GB)],
        _QWEN35_JOBS,
        _QWEN35_SKEW,
        "never",
        [Side("--speculation mtp", [_DECODE], "a head that is never right")],
    ),
    "qwen3.5-vram": Case(
        "Qwen3.5, all in VRAM",
        "--max_batch_size 16 --cache_lens 40960",
        [Side(_IN_VRAM)],
        _QWEN35_JOBS,
        _QWEN35_SKEW,
    ),
    **{
        f"qwen3.5-{key}-mtp": Case(
            f"Qwen3.5, {name}, MTP",
            f"{ours} --speculation mtp",
            [Side(f"{peer} {_DRAFTING}")],
            [_DECODE._replace(new_tokens=256)],
            _QWEN35_SKEW,
            "right",
        )
        for key, name, ours, peer in (
            ("12gb", "12 GB", "--gpu_memory_gb 12 --cache_lens 40960", _IN_12_GB),
            ("vram", "all in VRAM", "", _IN_VRAM),
        )
    },
}


def _sparse(name: str, experts: int, cache_mib: int, skew: float) -> Case:
    """A few layers. Each caches as many experts as in the whole model's plan for 64K of context.

    llama.cpp gets the same cache, and whatever its batches then take.
    """
    peer = f"{_ON_GPU} -np 1 -c 9216 -cmoe -b 8192 -ub 8192"
    caches = [_cache(cache_mib, share) for share in (0.7, 0.85)] if cache_mib else [""]
    return Case(
        name,
        f"--gpu_experts {experts} --max_batch_size 4 --cache_lens 66560",
        [Side(f"{peer} {cache}", [_DECODE, _prefill(8192)]) for cache in caches],
        [_DECODE, _prefill(8192), _decode_at(64)],
        skew,
    )


# For files of benchmarks.families. With each skew, an LRU over a quarter of the experts hits 75%.
# llama.cpp is not held to the VRAM.
_FAMILIES = {
    "gpt-oss": Case(
        "gpt-oss-20b, 8 GB",
        "--gpu_memory_gb 8 --cache_lens 40960",
        [Side(f"{_OFFLOADED} {_cache(3500, 0.4)}")],
        [_START, _DECODE, *_PREFILLS, _decode_at(32)],
        skew=1.5,
    ),
    "deepseek": Case(
        "DeepSeek-V3, 7 layers, 8 GB",
        "--gpu_memory_gb 8 --cache_lens 40960",
        [Side(f"{_OFFLOADED} {_cache(1500, 0.7)}")],
        [_START, _DECODE, _FOUR, *_PREFILLS, *_AT_32K, _RESUME],
    ),
    "flash-next": _sparse("Qwen3.8-Flash-Next, 16 layers", 26, 1310, 0.8),
    # llama.cpp refuses a cache as small as our 265 MiB, and one of 450 too.
    "glm-5.3": _sparse("GLM-5.3, 4 layers", 3, 0, 0.9),
    "deepseek-v3.2": _sparse("DeepSeek-V3.2, 4 layers", 3, 0, 0.9),
    "glm-5.3-flash": _sparse("GLM-5.3-Flash, 4 layers", 21, 1230, 0.85),
    "deepseek-v4": _sparse("DeepSeek-V4-Flash, 4 layers", 21, 1075, 0.85),
}
HYBRID_CASES = _QWEN3 | _QWEN35 | _FAMILIES
