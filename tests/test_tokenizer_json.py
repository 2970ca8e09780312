"""Grammars read the tokenizer's file as it is, where that gives what transformers would."""

import json

import pytest

from benchmarks.synthetic import write_tokenizer
from ktserve.weights.vocabulary import load_tokenizer, tokenizer_json


@pytest.mark.parametrize(("added", "size"), [({}, 300), ({"300": "<new>"}, 301)])
def test_it_has_the_tokens_that_transformers_has(tmp_path, added, size):
    write_tokenizer(tmp_path, 300)
    config = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {n: {"content": text} for n, text in added.items()}
    file.write_text(json.dumps(config))
    text, count = tokenizer_json(tmp_path, False)
    assert (text == (tmp_path / "tokenizer.json").read_text()) == (not added)
    got = json.loads(text)
    expected = json.loads(load_tokenizer(tmp_path, False).backend_tokenizer.to_str())
    assert count == size
    assert [got[key] for key in ("model", "added_tokens")] == [
        expected[key] for key in ("model", "added_tokens")
    ]
