"""Tokenizers from the vocabularies that GGUF and tiktoken files hold."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from ktserve.errors import StartupError
from ktserve.files import read_text
from ktserve.weights.splits import BY_ARCHITECTURE, SPLITS

# Tokens that end a turn, though files name only one of a model's.
_TURN_ENDS = {"<|im_end|>", "<|endoftext|>", "<|return|>", "<|call|>", "<|observation|>"}
_TURN_ENDS |= {"<|eot_id|>", "<|eom_id|>", "<turn|>", "<|tool_response>"}


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """transformers' tokenizer. Kimi's comes as code, so its ranks are read here instead."""
    # Imported late, so that the engine gets its settings sooner.
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if (folder / "tokenizer.json").is_file():
        # A family's own class would keep the vocabulary and rebuild the rest from its own code.
        return transformers.TokenizersBackend.from_pretrained(folder)
    if not (folder / "tiktoken.model").is_file():
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    letters, lines = bytes_to_unicode(), (folder / "tiktoken.model").read_bytes().splitlines()
    ranked = sorted((int(rank), base64.b64decode(text)) for text, rank in map(bytes.split, lines))
    tokens = ["".join(letters[byte] for byte in token) for _, token in ranked]
    merges = _merges_by_rank(tokens, range(len(tokens)))
    added = {int(n): entry for n, entry in config["added_tokens_decoder"].items()}
    extra = range(len(tokens), max(added) + 1)
    tokens += [added[n]["content"] if n in added else f"<|reserved_token_{n}|>" for n in extra]
    backend = _byte_level(tokens, merges, "kimi-k2")
    _add_tokens(backend, {tokens[n]: added.get(n, {}).get("special", True) for n in extra})
    template = folder / "chat_template.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=read_text(template) if template.is_file() else config.get("chat_template"),
        **{name: config.get(name) for name in ("bos_token", "eos_token")},
    )


class _Added(msgspec.Struct):
    id: int


class _Words(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


class _TokenizerFile(msgspec.Struct):
    model: _Words
    added_tokens: list[_Added] = []


def tokenizer_json(folder: Path, trust_remote_code: bool) -> tuple[str, int]:
    """The whole tokenizer as JSON, and its number of tokens. Loading one takes up to seconds."""
    file, config = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if file.is_file() and config.is_file():
        stored = msgspec.json.decode(text := read_text(file), type=_TokenizerFile)
        added = {token.id for token in stored.added_tokens}
        # transformers adds the tokens that only the config has.
        if added >= set(map(int, json.loads(read_text(config)).get("added_tokens_decoder") or ())):
            words = stored.model.vocab
            last = max(words.values()) if isinstance(words, dict) else len(words) - 1
            return text, max([last, *added]) + 1
    loaded = load_tokenizer(folder, trust_remote_code)
    return loaded.backend_tokenizer.to_str(), len(loaded)


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The files of a Hugging Face folder, from a GGUF file's metadata."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if keys.get("pre", "default") == "default":
        keys["pre"] = BY_ARCHITECTURE.get(keys.get("general.architecture", ""), "default")
    tokens, kinds = keys["tokens"], keys["token_type"]
    if keys["model"] == "llama":
        merges = _merges_by_rank(tokens, [-score for score in keys["scores"]])
        backend = _sentence_piece(tokens, merges, keys.get("add_space_prefix", True))
    elif keys["model"] == "gemma4":
        merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
        backend = _sentence_piece(tokens, merges, spaced=False)
    elif keys["model"] == "gpt2" and keys.get("pre") in SPLITS:
        merges = [tuple(merge.split(" ")) for merge in keys.get("merges", [])]
        merges = merges or _merges_by_rank(tokens, range(len(tokens)))
        backend = _byte_level(tokens, merges, keys["pre"])
    else:
        kind = f"{keys['model']}/{keys.get('pre')}"
        raise StartupError(f"its tokenizer ({kind}) is not one that we know; give --model_path too")
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    pairs = zip(tokens, kinds, strict=True)
    _add_tokens(backend, {t: kind != TokenType.USER_DEFINED for t, kind in pairs if kind in added})
    ids = {n: keys[key] for n in ("bos", "eos", "eot", "eom") if (key := f"{n}_token_id") in keys}
    starts = keys["model"] != "gpt2" or SPLITS[keys["pre"]].adds_bos
    if "bos" in ids and keys.get("add_bos_token", starts):
        first = (tokens[ids["bos"]], ids["bos"])
        backend.post_processor = processors.TemplateProcessing(
            single=[first[0], "$A"], special_tokens=[first]
        )
    config = {f"{name}_token": tokens[ids[name]] for name in ("bos", "eos") if name in ids}
    config["tokenizer_class"] = "TokenizersBackend"
    config["chat_template"] = metadata.get("tokenizer.chat_template")
    ends = {token for name, token in ids.items() if name != "bos"}
    ends |= set(keys.get("eos_token_ids", []))
    ends |= {n for n, token in enumerate(tokens) if token in _TURN_ENDS and kinds[n] in added}
    sampling = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
    defaults = {field: metadata.get(f"general.sampling.{key}") for key, field in sampling.items()}
    return {
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": json.dumps(config),
        "generation_config.json": json.dumps(defaults | {"eos_token_id": sorted(ends)}),
    }


def _add_tokens(backend: Tokenizer, is_special: Mapping[str, bool]) -> None:
    backend.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in is_special.items()])


def _merges_by_rank(tokens: Sequence[str], ranks: Sequence[float]) -> list[Any]:
    """Every way to make a token from two others, in the order of the tokens' ranks."""
    known = set(tokens)
    return [
        (token[:cut], token[cut:])
        for _, token in sorted(zip(ranks, tokens, strict=True), key=lambda pair: pair[0])
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def _byte_level(tokens: Sequence[str], merges: list[Any], name: str) -> Tokenizer:
    split = SPLITS[name]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split.prefers_whole_words))
    steps = [splitters.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = splitters.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentence_piece(tokens: Sequence[str], merges: list[Any], spaced: bool) -> Tokenizer:
    vocabulary = {token: n for n, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    prefix = [normalizers.Prepend(space)] * spaced
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", space)])
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * spaced)
    return backend
