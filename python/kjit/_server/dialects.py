"""How each family of models writes its reasoning and its calls.

A dialect has fields of a transformers response template, which read a call, and a spelling, from which a
grammar makes the model write one.
"""

from typing import NamedTuple

from kjit._server import Json


class Spelling(NamedTuple):
    """The text around the names and arguments of an answer's calls."""

    first: str
    middle: str
    between: str | None  # or an answer has one call at most
    last: str
    trigger: str | None  # with which `first` starts. With none, only a tool's name shows that a call began
    xml: bool = False  # the arguments are tags, and not JSON

    def of(self, calls: list[tuple[str, str]]) -> str:
        written = (f"{name}{self.middle}{arguments}" for name, arguments in calls)
        return self.first + (self.between or self.last + self.first).join(written) + self.last


class Dialect(NamedTuple):
    name: str
    calls: Json
    spelling: Spelling | None


class Thinking(NamedTuple):
    open: str
    close: str


THINKING = (Thinking("[THINK]", "[/THINK]"), Thinking("<think>", "</think>"))

PARAMETER = ("<parameter=", ">\n", "\n", "</parameter>")  # around a name, and after the value

_NAME = r"(?P<name>[^\s<>\[\]{}]{1,128})"
_OBJECT = r'\s*\{\s*["}]'
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}


def _outside_strings(marker: str, opening: str) -> str:
    """A JSON string may spell a marker. It cannot spell `opening`, which ends with a quote."""
    return rf'{marker}(?<={opening}(?:[^"\\]|"(?:[^"\\]|\\.)*")*)'


def _json(opening: str, closing: str | None, transform: Json | None = None, **more: object) -> Json:
    field = {"open_pattern": opening, "content": "json", "transform": transform or {"function": "{content}"}}
    return field | ({"close_pattern": closing} if closing else {}) | more


def _deepseek(name: str, before_name: str, fence: str, end_of_fence: str) -> Dialect:
    # U+FF5C is a wide bar.
    calls, call, sep, call_end, calls_end = (
        f"<\uff5ctool\u2581{words.replace(' ', chr(0x2581))}\uff5c>"
        for words in ("calls begin", "call begin", "sep", "call end", "calls end")
    )
    begin, middle = call + before_name.format(sep), fence.format(sep)
    opening = rf"(?:{calls}\s*)?{begin}{_NAME}{middle}(?={_OBJECT})"
    closing = _outside_strings(end_of_fence + call_end, rf'{middle}\s*\{{\s*(?=["}}])')
    end = end_of_fence + call_end
    return Dialect(
        name,
        _json(opening, rf"{closing}\s*(?:{calls_end}|(?={call}|[^<\s])|\Z)", _NAMED),
        Spelling(calls + begin, middle, end + "\n" * bool(end_of_fence) + begin, end + calls_end, calls),
    )


HERMES = Dialect(
    "Hermes",
    _json(r'<tool_call>(?=\s*\{\s*")', _outside_strings("</tool_call>", r'<tool_call>\s*\{\s*(?="\w)')),
    Spelling(
        '<tool_call>\n{"name": "',
        '", "arguments": ',
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        "}\n</tool_call>",
        "<tool_call>",
    ),
)

DIALECTS = (
    HERMES,
    Dialect(
        "Qwen XML",
        {
            "open_pattern": rf"(?:<tool_call>\s*)?<function={_NAME}>",
            "close_pattern": r"</function>(?<!<parameter=(?:(?!</parameter>).)*)\s*(?:</tool_call>|\Z)",
            "content": "xml-inline",
            # Only one newline on each side of a value belongs to the format.
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)"
                r"\n?</parameter>(?=\s*(?:<parameter=|\Z))"
            },
            "transform": _NAMED,
        },
        Spelling(
            "<tool_call>\n<function=",
            ">\n",
            "</function>\n</tool_call>\n<tool_call>\n<function=",
            "</function>\n</tool_call>",
            "<tool_call>",
            xml=True,
        ),
    ),
    _deepseek("DeepSeek V3", "function{}", "\n```json\n", "\n```"),
    _deepseek("DeepSeek V3.1", "", "{}", ""),
    Dialect(
        "Mistral",
        _json(
            rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
            _outside_strings(r"(?=\[TOOL_CALLS\])", r'\[ARGS\]\s*\{\s*(?=["}])'),
            _NAMED,
        ),
        Spelling("[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", "", "[TOOL_CALLS]"),
    ),
    Dialect(
        "Mistral's list",
        _json(
            r"\[TOOL_CALLS\](?=\s*\[)",
            None,
            {"function": {"name": "{name}", "arguments": "{arguments}"}},
            transform_each=True,
        ),
        Spelling('[TOOL_CALLS][{"name": "', '", "arguments": ', '}, {"name": "', "}]", "[TOOL_CALLS]"),
    ),
    Dialect(
        "Llama",
        _json(
            r'(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?'
            r'"name":\s*"[^"]{1,128}",\s*"(?:parameters|arguments)":)',
            None,
        ),
        Spelling('{"name": "', '", "parameters": ', None, "}", None),
    ),
)
