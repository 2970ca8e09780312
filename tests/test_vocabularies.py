"""Tokenizers rebuilt from GGUF and tiktoken files."""

import base64
import json

import pytest
from tokenizers import Regex, pre_tokenizers

from ktserve.chat.tokenizer import Tokenizer
from ktserve.errors import StartupError
from ktserve.weights.gguf_files import read_metadata
from ktserve.weights.splits import SPLITS
from ktserve.weights.vocabulary import tokenizer_files
from tests import llama_cpp


@pytest.mark.skipif(not llama_cpp.SOURCE.is_dir(), reason="see tests/llama_cpp.py")
@pytest.mark.parametrize(
    "name", ["deepseek-llm", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact"]
)
def test_llama_cpps_vectors(tmp_path, name):
    file = llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf"
    for leaf, text in tokenizer_files(read_metadata(file)).items():
        (tmp_path / leaf).write_text(text)
    tokenizer = Tokenizer(tmp_path)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 30
    for text, line in zip(texts[:-1], lines, strict=True):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == list(map(int, line.split())), text
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek-v3", ["HelloWorld", "'s", " ", "123", "4", "中文", "ok", ".txt", " /\n"]),
        ("glm4", ["HelloWorld", "'s", " ", "123", "4", "中文ok", ".txt", " /\n"]),
        ("gpt-4o", ["Hello", "World's", " ", "123", "4", "中文ok", ".txt", " /\n"]),
        ("kimi-k2", ["Hello", "World's", " ", "123", "4", "中文", "ok", ".txt", " /\n"]),
    ],
)
def test_splits_that_have_no_vectors(name, expected):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name].patterns]
    pieces = pre_tokenizers.Sequence(steps).pre_tokenize_str("".join(expected))
    assert [piece for piece, _ in pieces] == expected


def test_an_unknown_tokenizer_is_not_guessed():
    keys = {"model": "gpt2", "pre": "new", "tokens": ["a"], "token_type": [1]}
    with pytest.raises(StartupError, match=r"gpt2/new.*--model_path"):
        tokenizer_files({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def test_kimis_ranks_need_no_remote_code(tmp_path):
    tokens = [bytes([n]) for n in range(256)] + [b"bc", b"ab", b"abc", b" a"]
    lines = (b"%s %d" % (base64.b64encode(token), n) for n, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_bytes(b"\n".join(lines))
    added = {"260": {"content": "[EOS]"}, "262": {"content": "<think>", "special": False}}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]", "auto_map": {"x": "code.y"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("abcd<think>ab[EOS]") == [258, 100, 262, 257, 260]
    assert (tokenizer.decode([258, 262, 260]), tokenizer.end_tokens) == ("abc<think>", {260})
