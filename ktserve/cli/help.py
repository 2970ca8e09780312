"""Describes the flags, for --help and for docs/flags.md. It imports nothing slow.

python -m ktserve.cli.help > docs/flags.md
"""

import textwrap
from typing import NamedTuple

import msgspec

from ktserve.cli.commands import COMMANDS, Command
from ktserve.settings import Settings


class Row(NamedTuple):
    usage: str  # The flag's name, and what follows it.
    meaning: str
    unset: str = ""  # What happens without it, where Settings has no default to show.
    is_common: bool = False  # Whether the short help has it.

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0]

    @property
    def default(self) -> str:
        value = _DEFAULTS.get(self.name)
        if isinstance(value, bool):
            return "on" if value else "off"
        return self.unset if value is None else str(value).removesuffix(".0")


_DEFAULTS = {each.name: each.default for each in msgspec.structs.fields(Settings)}
_OWN = "the model's"

SECTIONS = {
    "The model": [
        Row("model_path PATH", "a Hugging Face folder or id", is_common=True),
        Row("gguf_path PATH", "a GGUF file or folder, or org/repo:Q4_K_M to download", "", True),
        Row("models_dir DIR", "serve a folder's models, loading each on request", is_common=True),
        Row("keep_alive TIME", "unload a model after this long idle, such as 90s or 5m", "never"),
        Row("model_name NAME", "the name that clients see", "the path's last part"),
        Row("optimize_config_path FILE", "a rule file", "the family's"),
        Row("kt_method NAME", "AMXINT4 or AMXINT8 quantises experts while loading"),
        Row("trust_remote_code", "run a tokenizer's own code, if it has no tokenizer.json"),
    ],
    "Serving": [
        Row("host HOST", "the address to listen on", is_common=True),
        Row("port N", "the port to listen on", is_common=True),
        Row("api_key KEY", "require this key", "KTSERVE_API_KEY", True),
        Row("api_key_file FILE", "require one of these keys, given one on each line"),
        Row("ssl_certfile FILE", "serve HTTPS with this certificate"),
        Row("ssl_keyfile FILE", "the certificate's private key"),
        Row("web_cross_domain", "let pages of other sites call a server that has no key"),
        Row("stall_seconds N", "how long a step, or a phase of start-up, may make no progress"),
        Row("log_level LEVEL", "debug, info, warning, error or critical"),
        Row("config FILE", "read flags from YAML", is_common=True),
    ],
    "Context and batching": [
        Row("cache_lens N", "tokens of KV cache, shared by all requests", "fitted", True),
        Row("max_model_len N", "the longest request, prompt and reply together", _OWN),
        Row("max_new_tokens N", "the limit for requests that set none", "the rest of the context"),
        Row("max_batch_size N", "requests that run together; the others wait", is_common=True),
        Row("chunk_size N", "the most prompt tokens in a step", "8192 with a GPU, 512 without"),
        Row("speculation KIND", "mtp, ngram (lookup) or off; auto is both"),
        Row("kv_cache_dtype TYPE", "int8 or int4 saves memory, at a cost in accuracy"),
    ],
    "Images": [
        Row("mmproj FILE", "the vision tower of a GGUF model", "the one beside it"),
        Row("image_max_tokens N", "a larger image is scaled down to this many tokens"),
        Row("language_model_only", "leave the vision tower out"),
    ],
    "Hardware": [
        Row("device NAME", "cpu uses no GPU, and cuda:N starts from that GPU"),
        Row("cpu_infer N", "CPU threads", "one for each core", True),
        Row("kt_threadpool_count N", "NUMA nodes to spread threads and weights over", "all"),
        Row("tensor_parallel_size N", "GPUs to split the layers over", "all", True),
        Row("gpu_memory_gb GB", "the most VRAM to use on each GPU", "all that is free", True),
        Row("gpu_memory_utilization X", "the same, as a share of each GPU's VRAM"),
        Row("gpu_experts N", "the expert cache, in experts for each layer", "as many as fit"),
        Row("gpu_experts_ratio X", "the same, as a share of all experts"),
        Row("attention_backend NAME", "flashinfer runs plain grouped-query attention there"),
        Row("use_cuda_graph", "off runs decode eagerly, for profilers and sanitizers"),
    ],
    "Prefix caching": [
        Row("prefix_caching", "off computes every prompt whole"),
        Row("prefix_cache_ram_gb GB", "RAM for prefixes that the KV cache evicts", "fitted"),
        Row("prefix_cache_dir DIR", "keep conversations' caches across restarts", is_common=True),
        Row("prefix_cache_disk_gb GB", "the bound on that folder, for all models together"),
    ],
    "Chat template": [
        Row("chat_template TEXT", "Jinja source, a file that has it, or chatml", _OWN),
        Row("chat_template_file FILE", "a file of Jinja source"),
        Row("chat_template_kwargs JSON", 'its variables, such as {"enable_thinking": false}'),
        Row("force_think", "open every reply with reasoning"),
    ],
    "A longer context": [
        Row("rope_scaling METHOD", "yarn, linear, none, or config.json's object as JSON", _OWN),
        Row("rope_scale X", "how many times longer the context becomes", _OWN),
        Row("yarn_orig_ctx N", "the context that the model was trained with", _OWN),
        Row("yarn_beta_fast X", "the rotations above which YaRN leaves a dimension alone", _OWN),
        Row("yarn_beta_slow X", "the rotations below which it interpolates one fully", _OWN),
        Row("rope_freq_base X", "RoPE's base frequency", _OWN),
    ],
    "Sampling, for requests that set none": [
        Row("temperature X", "0 always takes the likeliest token", _OWN),
        Row("top_p X", "keep the likeliest tokens, up to this total probability", _OWN),
        Row("top_k N", "keep this many tokens; 0 keeps all", _OWN),
        Row("min_p X", "drop tokens below this share of the likeliest one's probability", _OWN),
        Row("presence_penalty X", "lower the logit of each token that has appeared", _OWN),
        Row("frequency_penalty X", "lower it again for each appearance", _OWN),
        Row("repetition_penalty X", "scale down the logits of tokens that have appeared", _OWN),
        Row("repeat_last_n N", "how many tokens back those look; 0 is none, -1 all", "all"),
        Row("dry_multiplier X", "the strength of DRY, which penalises repeated phrases", "off"),
        Row("dry_base X", "how fast its penalty grows with a repeat's length", "1.75"),
        Row("dry_allowed_length N", "the longest repeat that it leaves alone", "2"),
        Row("dry_penalty_last_n N", "how many tokens back it looks; 0 is none, -1 all", "64"),
        Row("dry_sequence_breakers TEXT...", "texts that end a repeat, or none", 'newline : " *'),
        Row("xtc_probability X", "how often XTC drops the likeliest tokens", "off"),
        Row("xtc_threshold X", "it keeps only the least likely of those above this", "0.1"),
        Row("seed N", "makes sampling repeatable", "random"),
    ],
}

_SPELLING = (
    "Hyphens and underscores both work, as do the flags of llama-server, KTransformers and vLLM."
)


def _option_rows(command: Command) -> list[Row]:
    follows = {bool: "", int: " N", float: " X", str: " TEXT"}
    return [
        Row(name + follows[option.kind] + f", {option.short}" * bool(option.short), option.help)
        for name, option in command.options.items()
    ]


def _lines(rows: list[Row]) -> list[str]:
    return [
        textwrap.fill(
            f"  --{row.usage:29} {row.meaning}" + f" ({row.default})" * bool(row.default),
            width=100,
            subsequent_indent=" " * 34,
        )
        for row in rows
    ]


def help_text(name: str | None, in_full: bool = False) -> str:
    command = COMMANDS[name or "serve"]
    if name is None:
        lines = ["usage: ktserve [COMMAND] [MODEL] [flags]", "", "Commands:"]
        lines += [f"  {each:8} {other.summary}" for each, other in COMMANDS.items()]
    else:
        lines = [f"usage: ktserve {name} {'[MODEL] ' * command.takes_model}[flags]", ""]
        lines += [_sentence(command.summary), "", *_lines(_option_rows(command))]
    if not command.takes_model:
        return "\n".join(lines)
    common = [row for rows in SECTIONS.values() for row in rows if row.is_common]
    for heading, rows in (SECTIONS if in_full else {"Common flags": common}).items():
        lines += ["", f"{heading}:", *_lines(rows)]
    return "\n".join([*lines, "", _SPELLING, *["--help_all lists every flag."] * (not in_full)])


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def flags_page() -> str:
    lines = [
        "<!-- Made by `python -m ktserve.cli.help > docs/flags.md`. Edit ktserve/cli/help.py. -->",
        "# Flags",
        "",
        "`ktserve --help_all` prints the same. [Running ktserve](usage.md#flags) says how flags",
        "are written, and how sizes are fitted to the machine.",
    ]
    for heading, rows in SECTIONS.items():
        lines += ["", f"## {heading}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `--{row.usage}` | {row.default} | {row.meaning} |" for row in rows]
    for name, command in COMMANDS.items():
        lines += ["", f"## ktserve {name}", "", _sentence(command.summary), ""]
        lines += ["| Flag | Meaning |", "|---|---|"]
        lines += [f"| `--{row.usage}` | {row.meaning} |" for row in _option_rows(command)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(flags_page())
