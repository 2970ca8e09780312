"""How a model marks its reasoning and tool calls. The data is in optimize_rules/replies/."""

import msgspec
import yaml

from ktserve.rules.folder import rules_folder


class Parameter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An argument written as: opens, a header with its key, key_ends, the value, closes."""

    opens: str
    key_ends: str
    closes: str
    key_in_header: str = "(?P<key>.*)"
    on_own_lines: bool = False  # Whether a newline on each side of the value is not part of it.


class ReplyFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A call with no `header_ends` is JSON with a name and arguments, or a list of such.

    Otherwise it has a header with the name, and then JSON arguments or a run of `parameter`s.
    """

    name: str
    template_has: str
    call_opens: list[str]
    call_closes: list[str]
    template_also_has: str = ""
    thinking_opens: str = "<think>"
    thinking_closes: str = "</think>"
    answer_opens: str = ""  # What must come before an answer that is written without thinking.
    ignored: list[str] = []
    header_ends: list[str] = []
    name_in_header: str = "(.*)"
    parameter: Parameter | None = None

    # How earlier turns are given to the template.
    reasoning_key: str = "reasoning_content"
    arguments_as_text: bool = False
    history_id: str | None = None
    written_calls: str | None = None  # For templates that would leave the calls out.
    tool_role: str = "tool"
    # Shown to the model, with the tools, if the template would leave the tools out.
    example: str = '<tool_call>{"name": "NAME", "arguments": ARGUMENTS}</tool_call>'

    @property
    def markers(self) -> list[str]:
        parameter = self.parameter
        inner = [parameter.opens, parameter.key_ends, parameter.closes] if parameter else []
        outer = [*self.call_opens, *self.call_closes, *self.header_ends, *self.ignored]
        patterns = [self.name_in_header, parameter.key_in_header if parameter else ""]
        return [self.thinking_opens, self.thinking_closes, *outer, *inner, *patterns]


def format_for(template: str) -> ReplyFormat:
    entries = yaml.safe_load((rules_folder() / "replies/formats.yaml").read_bytes())
    formats = msgspec.convert(entries, list[ReplyFormat])
    return next(
        f for f in formats if f.template_has in template and f.template_also_has in template
    )
