"""Perplexity on real English text: the Python documentation that comes with the interpreter."""

import math
from pydoc_data.topics import topics

from ktserve.llm import LLM

TEXT = "\n".join(topics[name] for name in ("objects", "naming", "exceptions", "types"))


def windows(tokens: list[int], count: int, length: int = 512) -> list[list[int]]:
    assert len(tokens) >= count * length
    return [tokens[at * length : (at + 1) * length] for at in range(count)]


def perplexity(llm: LLM, prompts: list[list[int]], skipped: int = 0) -> float:
    """`skipped` predictions at the start of each prompt are not counted."""
    completions = llm.generate(prompts, max_tokens=1, prompt_logprobs=0)
    scores = [each.chosen for done in completions for each in done.prompt_logprobs[skipped:]]
    return math.exp(-sum(scores) / len(scores))
