"""The commands, their own options and their help. It imports nothing slow."""

from typing import NamedTuple

from ktserve.cli.flags import Option


class Command(NamedTuple):
    summary: str
    module: str  # In ktserve.cli; it has `run(arguments)`.
    options: dict[str, Option]
    takes_model: bool = True


_JSON = {"json": Option(bool, "print JSON")}
_PLAN = {
    "assume_gpus": Option(str, "cards of another machine, such as 2x24 or 24,12 (GB), or 0"),
    "assume_ram": Option(float, "its RAM in GB"),
    "assume_ram_speed": Option(float, "its RAM's read rate in GB/s"),
    "assume_quant": Option(str, "plan for weights that are not here, such as Q4_K_M or FP8"),
} | _JSON

COMMANDS = {
    "serve": Command(
        "serve a model over HTTP (the default)",
        "serve",
        {"dry_run": Option(bool, "print the plan instead")} | _PLAN,
    ),
    "plan": Command("show what goes where, and whether it fits", "plan", _PLAN),
    "chat": Command(
        "chat in the terminal, with a model or with the server at --host and --port",
        "chat",
        {
            "url": Option(str, "a server's address, such as https://host:10002"),
            "system": Option(str, "a system prompt", "-s"),
            "temperature": Option(float, "0 always takes the likeliest token", "-t"),
            "max_tokens": Option(int, "the longest reply"),
            "prompt_file": Option(str, "what an empty line sends"),
            "history_file": Option(str, "continue this conversation, and save it there"),
            "save_history": Option(bool, "false only reads --history_file"),
            "stream": Option(bool, "false shows each reply once it is whole"),
        },
    ),
    "bench": Command(
        "time a model on this machine, beside its ceiling",
        "bench",
        {
            "prompt_tokens": Option(int, "the prompt's length (512)"),
            "new_tokens": Option(int, "tokens to decode (128)"),
            "iterations": Option(int, "timed runs (3)", "-n"),
        }
        | _JSON,
    ),
    "doctor": Command(
        "check this machine", "doctor", _JSON | {"verbose": Option(bool, "", "-v")}, False
    ),
    "fleet": Command(
        "serve replicas under Ray Serve, behind one endpoint",
        "fleet",
        {
            "replicas": Option(int, "how many (2)"),
            "replica_gpus": Option(int, "GPUs for each (1 if the cluster has any)"),
            "ray_address": Option(str, "a running cluster; without it one is started here"),
        },
    ),
}

_MODEL_FLAGS = """\
The model (one of the first two is enough):
  --model_path PATH            a Hugging Face folder or id
  --gguf_path PATH             a GGUF file or folder, or org/repo:Q4_K_M to download
  --optimize_config_path FILE  a rule file (the family's own)

Sizes, fitted to the machine if left out:
  --cpu_infer N                CPU threads
  --gpu_memory_gb GB           the most VRAM to use on each card
  --tensor_parallel_size N     cards to split the layers over
  --cache_lens N               tokens of KV cache, shared by all requests
  --max_batch_size N           requests that run together (8)

Serving:
  --host, --port               where to listen (127.0.0.1, 10002)
  --api_key KEY                require this key (KTSERVE_API_KEY)
  --prefix_cache_dir DIR       keep conversations' caches across restarts
  --config FILE                read flags from YAML

Hyphens and underscores both work, as do the flags of KTransformers. docs/usage.md has them all."""


def help_text(name: str | None) -> str:
    if name is None:
        usage = "usage: ktserve [COMMAND] [MODEL] [flags]\n\nCommands:"
        rows = [f"  {each:8} {command.summary}" for each, command in COMMANDS.items()]
        return "\n".join([usage, *rows, "", _MODEL_FLAGS])
    command = COMMANDS[name]
    usage = f"usage: ktserve {name} {'[MODEL] ' * command.takes_model}[flags]"
    rows = [
        f"  --{flag:26} {option.help}" for flag, option in command.options.items() if option.help
    ]
    heading = f"{usage}\n\n{command.summary[0].upper()}{command.summary[1:]}.\n"
    return "\n".join([heading, *rows, *["", _MODEL_FLAGS] * command.takes_model])
