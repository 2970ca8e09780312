import random

import pytest

from ktserve.chat.decoding import IncrementalDecoder, StopStrings


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


@pytest.mark.parametrize("seed", range(50))
def test_streamed_text_equals_whole_text(seed):
    rng = random.Random(seed)
    pieces = [piece.encode() for piece in ("a", " ", "é", "漢", "😀")] + [b"\xff" * 11, b"\xe6\xbc"]
    tokens = list(b"".join(rng.choices(pieces, k=12)))
    decoder = IncrementalDecoder(decode_bytes, list("é".encode()))
    assert "".join(map(decoder.push, tokens)) + decoder.flush() == decode_bytes(tokens)


def test_a_leading_space_that_depends_on_the_prompt_is_kept():
    decoder = IncrementalDecoder(lambda tokens: decode_bytes(tokens).lstrip(), list(b"Hi"))
    assert "".join(map(decoder.push, b" you")) == " you"


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["DEFG"], "ABC"), (["BCDEF", "CD"], "AB"), (["GHX", ""], "ABCDEFGH"), (["A"], "")],
)
def test_stop_strings_wherever_the_text_is_cut(stops, expected):
    for size in range(1, 9):
        stopper = StopStrings(stops)
        pieces = [stopper.push("ABCDEFGH"[at : at + size]) for at in range(0, 8, size)]
        assert "".join(pieces) + stopper.flush() == expected
