"""The server's flags."""

import argparse
import os
from typing import Any, NoReturn

from ktserve.errors import StartupError
from ktserve.settings import Settings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see ktserve --help")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def parse_settings(arguments: list[str]) -> Settings:
    parser = _Parser(
        prog="ktserve",
        usage="ktserve --model_path MODEL [--gguf_path PATH] [options]",
        description="Serves a mixture-of-experts model. Sizes left out are fitted to the machine.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model_path", required=True, metavar="MODEL", help="a Hugging Face folder or id")
    add("--gguf_path", metavar="PATH", help="a GGUF file or its folder (the model's safetensors)")
    add("--optimize_config_path", metavar="FILE", help="a rule file (the family's own)")
    add("--model_name", metavar="NAME", help="the name that clients see")
    add("--host", help="the address to listen on (127.0.0.1)")
    add("--port", type=int, help="the port to listen on (10002)")
    add("--cpu_infer", type=int, metavar="N", help="CPU threads")
    add("--cache_lens", type=int, metavar="N", help="tokens of KV cache, shared by all requests")
    add("--chunk_size", type=int, metavar="N", help="the most prompt tokens in one step")
    add("--max_batch_size", type=int, metavar="N", help="requests that run together (8)")
    add("--max_new_tokens", type=int, metavar="N", help="the limit for requests that set none")
    add("--gpu_memory_gb", type=float, metavar="GB", help="the most VRAM to use on each card")
    add("--gpu_experts", type=int, metavar="N", help="experts cached in VRAM, for each layer")
    add("--kt_method", "--kt-method", metavar="NAME", help="AMXINT4 or AMXINT8 quantises experts")
    add("--kt_threadpool_count", "--kt-threadpool-count", type=int, metavar="N", help="NUMA pools")
    add("--use_cuda_graph", action=argparse.BooleanOptionalAction, help="replay decode steps (on)")
    add(
        "--stall_seconds",
        type=float,
        metavar="S",
        help="how long without progress is a fault (600)",
    )
    switch: dict[str, Any] = {"nargs": "?", "const": True, "type": _boolean, "metavar": "BOOL"}
    add("--force_think", **switch, help="open every reply with reasoning")
    add("--trust_remote_code", **switch, help="run a tokenizer's own code")
    add("--api_key", metavar="KEY", help="require this key (KTSERVE_API_KEY)")
    add("--ssl_keyfile", metavar="FILE", help="serve HTTPS with this private key")
    add("--ssl_certfile", metavar="FILE", help="and this certificate")
    add("--web_cross_domain", **switch, help="let any web site call a server that has no key")
    add("--log_level", choices=["debug", "info", "warning", "error"])
    key: dict[str, Any] = {"api_key": os.environ.get("KTSERVE_API_KEY") or None}
    return Settings(**key | vars(parser.parse_args(arguments)))
