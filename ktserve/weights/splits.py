"""How each family cuts text into words before merging, by a GGUF file's `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: list[str]  # Each cuts the pieces that the one before it left.
    # Whether a word that is in the vocabulary is one token, whatever its merges would give.
    prefers_whole_words: bool = False


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_ENDINGS, f"{_LEAD}[{letters}]+", digits, signs, _SPACES])


def _cased_words(excluded: str, after_signs: str) -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]"
    words = [f"{_LEAD}{upper}*{lower}+{_ENDINGS}?", f"{_LEAD}{upper}+{lower}*{_ENDINGS}?"]
    return "|".join([*words, r"\p{N}{1,3}", rf" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*", _SPACES])


_UP_TO_THREE_DIGITS = Split([_words(r"\p{N}{1,3}")], True)
_O200K = _cased_words("", r"\r\n/")

SPLITS = {
    "gpt-2": Split([_GPT2]),
    "refact": Split([r"\p{N}", _GPT2]),
    "starcoder": Split([r"\p{N}", _GPT2]),
    "qwen2": Split([_words(r"\p{N}")]),
    "deepseek-r1-qwen": Split([_words(r"\p{N}")]),
    "qwen35": Split([_words(r"\p{N}", r"\p{L}\p{M}")]),
    "llama-bpe": _UP_TO_THREE_DIGITS,
    "glm4": _UP_TO_THREE_DIGITS,
    "glm5": _UP_TO_THREE_DIGITS,
    "gpt-4o": Split([_O200K], True),
    "minimax-m2": Split([_O200K]),
    "kimi-k2": Split([r"\p{Han}+|" + _cased_words(r"&&[^\p{Han}]", r"\r\n")], True),
    "deepseek-llm": Split(
        [
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{1D400}-\x{1D7FF}]]+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+$",
            r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
            r"\p{N}",
        ]
    ),
    "deepseek-v3": Split(
        [
            r"\p{N}{1,3}",
            r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        ]
    ),
}
