"""The llguidance grammars that enforce a schema, or force a tool call."""

import json
from typing import Any

import llguidance

from ktserve.chat.conversation import Conversation
from ktserve.errors import RequestError

# Left free, a small model can write white space until its tokens run out.
_SPACING = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,20}"}}


def _json_rule(schema: dict[str, Any], parameter: str) -> str:
    text = json.dumps(schema | _SPACING)
    rule = f"%json {text}"
    if problem := llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
        reason = " ".join(problem.replace(text, "").split())[:300]
        raise RequestError(f"this schema cannot be enforced: {reason}", parameter)
    return rule


def _forced_calls(conversation: Conversation) -> list[str]:
    tools = [t for t in conversation.tools if conversation.required_tool in (None, t.name)]
    if not tools:
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    rules = []
    for number, tool in enumerate(tools):
        head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
        schema = {"type": "object"} | (tool.parameters or {"additionalProperties": False})
        rules.append(f'call{number}: {head} arguments{number} "}}"')
        rules.append(f"arguments{number}: {_json_rule(schema, 'tools')}")
    more = ' (", " call)*' if conversation.parallel_calls and not conversation.required_tool else ""
    choices = " | ".join(f"call{number}" for number in range(len(tools)))
    return [f'answer: "[" call{more} "]"', f"call: {choices}", *rules]


def schema_grammar(schema: dict[str, Any]) -> str:
    return f"start: {_json_rule(schema, 'response_format')}"


def grammar_for(conversation: Conversation, thinking_ends: str | int | None) -> str | None:
    """If the model starts out reasoning, `thinking_ends` is the text or token that ends that."""
    if conversation.tool_choice == "required":
        rules = _forced_calls(conversation)
    elif conversation.schema is not None:
        rules = [f"answer: {_json_rule(conversation.schema, 'response_format')}"]
    else:
        return None
    if thinking_ends is None:
        start = ["start: answer"]
    elif isinstance(thinking_ends, int):
        start = [rf"start: /(?s:.*)/ <[{thinking_ends}]> /\n{{0,2}}/ answer"]
    else:
        ending = json.dumps(thinking_ends)
        start = [r"start: thought /\n{0,2}/ answer", f"thought[lazy]: /(?s:.*)/ {ending}"]
    return "\n".join(start + rules)
