"""Command lines, ours and those written for KTransformers, SGLang and vLLM."""

import shlex
import subprocess
import sys

import pytest

from benchmarks.servers import KTSERVE
from ktserve.cli.aliases import ALIASES
from ktserve.cli.commands import COMMANDS
from ktserve.cli.flags import parse
from ktserve.errors import StartupError
from ktserve.settings import Settings


def read(line):
    return parse(shlex.split(line), COMMANDS["serve"].options)


@pytest.mark.parametrize(
    ("line", "values", "without_effect"),
    [
        (
            "--model_path m --gguf_path=g --cpu_infer 62 --backend_type balance_serve --web True "
            "--cache_q4 true --chunk_prefill_size 256 --force_think --log_level crit --temp 0.6",
            {
                "gguf_path": "g",
                "cpu_infer": 62,
                "chunk_size": 256,
                "force_think": True,
                "log_level": "critical",
                "temperature": 0.6,
            },
            ["backend_type", "web", "cache_q4"],
        ),
        (
            "--force-think m -p 1 --tp 2 --numa-nodes 0 --numa-nodes 2 --gpu-experts 3 -q",
            {
                "force_think": True,
                "port": 1,
                "tensor_parallel_size": 2,
                "kt_threadpool_count": 2,
                "gpu_experts": 3,
            },
            ["quantize"],
        ),
        (
            "--model m --kt-weight-path g --kt-numa-nodes 1 --chunked-prefill-size -1 "
            "--disable-radix-cache --kv-cache-dtype fp8_e4m3 --attention-backend fa3 "
            "--speculative-num-steps 3 --cuda-graph-bs 1 2 --served-model-name a b",
            {
                "gguf_path": "g",
                "kt_threadpool_count": 1,
                "prefix_caching": False,
                "kv_cache_dtype": "int8",
                "model_name": "a",
            },
            ["chunked_prefill_size", "attention_backend", "speculative_", "cuda_graph_bs"],
        ),
        (
            "m --api-key k --gpu_memory_utilization 0.9 --max-model-len 99 "
            "--enable-expert-parallel --language-model-only --reasoning-parser qwen3 "
            "--no-enable-prefix-caching",
            {
                "api_key": "k",
                "gpu_memory_utilization": 0.9,
                "max_model_len": 99,
                "prefix_caching": False,
            },
            ["enable_expert_parallel", "language_model_only", "reasoning_parser"],
        ),
    ],
)
def test_other_programs_command_lines(line, values, without_effect):
    arguments = read(line)
    assert arguments.settings() == Settings(model_path="m", **values)
    assert arguments.without_effect == without_effect


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--{}", True),
        ("--{} True", True),
        ("--{} false", False),
        ("--{}=false", False),
        ("--no-{}", False),
        ("--no{}", False),
        ("--no-{0} --{0}", True),
    ],
)
@pytest.mark.parametrize("name", ["use_cuda_graph", "use-cuda-graph"])
def test_booleans(name, words, value):
    assert read(f"{words.format(name)} m").values == {"use_cuda_graph": value, "model_path": "m"}


def test_every_alias_names_a_real_setting():
    assert {alias.setting for alias in ALIASES.values()} <= {None, *Settings.__struct_fields__}
    assert not set(ALIASES) & set(Settings.__struct_fields__)


def test_flags_without_effect_are_listed_once(caplog):
    read("m --cache_q4 true --web --web").log_unused()
    assert caplog.messages == [
        "These have no effect here: --cache_q4, --web; --kv_cache_dtype quantises the cache"
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --cpu_infr 3", "did you mean --cpu_infer"),
        ("m --cpu_infer many", "not a whole number"),
        ("m --cpu_infer 0", "from 1 to"),
        ("m --top_p nan", "--top_p is nan"),
        ("m --port", "needs a value"),
        ("m --force_think=maybe", "neither true nor false"),
        ("m n", "belongs to no flag"),
        ("m --device xpu", "use cpu, cuda"),
        ("--port 1", "give --model_path"),
        ("m --config /absent.yaml", "check --config"),
    ],
)
def test_bad_command_lines(line, message):
    with pytest.raises(StartupError, match=message):
        read(line).settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files(tmp_path, encoding):
    text = (
        "port: 1\r\ncpu-infer: 2\r\nforce_think: yes\r\napi_key:\r\nmodel: {path: m, type: x}\r\n"
    )
    (tmp_path / "c.yaml").write_bytes(
        f"{text}server: {{ip: '::1'}}\r\nkt: {{x: 1}}".encode(encoding)
    )
    arguments = read(f"--port 3 --config {tmp_path}/c.yaml")
    expected = Settings(model_path="m", port=3, cpu_infer=2, force_think=True, host="::1")
    assert (arguments.settings(), arguments.without_effect) == (expected, ["type", "kt.x"])


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_short_and_imports_nothing_slow(command):
    words = [sys.executable, "-X", "importtime", *KTSERVE[1:], *command.split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(f"usage: ktserve {command}")
    assert len(result.stdout.splitlines()) < 40
    assert not {"torch", "numpy", "fastapi", "transformers"} & set(result.stderr.split())
