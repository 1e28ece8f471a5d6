"""How each family of models writes its reasoning and its calls.

A dialect has fields of a transformers response template, which read a call, and a spelling, from which a
grammar makes the model write one.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from kjit._server import Json


class Tags(NamedTuple):
    """The text around each argument, where they are not one JSON object."""

    opening: str
    after_name: str
    closing: str
    padding: str = ""  # before `closing`
    after: str = ""
    quote: str = ""  # around a string
    separator: str = ""

    def not_in_names(self) -> str:
        return "\n<>" + self.after_name[0] + '"{}[],' * bool(self.quote)


class Spelling(NamedTuple):
    """The text around the names and arguments of an answer's calls."""

    first: str
    middle: str
    between: str | None  # or an answer has one call at most
    last: str
    trigger: str | None  # with which `first` starts. With none, only a tool's name shows that a call began
    tags: Tags | None = None
    header: str = ""  # of an answer that has no calls

    def of(self, calls: list[tuple[str, str]]) -> str:
        written = (f"{name}{self.middle}{arguments}" for name, arguments in calls)
        return self.first + (self.between or self.last + self.first).join(written) + self.last


class Thinking(NamedTuple):
    open: str
    close: str
    then: str = ""


class Dialect(NamedTuple):
    name: str
    calls: Json
    spelling: Spelling | None
    sign: str | None = None  # in a prompt, if its template does not write a call as the model does
    thinking: Thinking | None = None  # if the dialect has its own
    regions: Json | None = None  # more fields
    as_json: Callable[[str], str] = str  # from its notation of the arguments


THINKING = (Thinking("[THINK]", "[/THINK]"), Thinking("<think>", "</think>"))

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


def _listed(name: str, marker: str) -> Dialect:
    each = {"function": {"name": "{name}", "arguments": "{arguments}"}}
    return Dialect(
        name,
        _json(rf"{re.escape(marker)}(?=\s*\[)", None, each, transform_each=True),
        Spelling(marker + '[{"name": "', '", "arguments": ', '}, {"name": "', "}]", marker),
    )


def _tagged(opening: str, closing: str, rest: str, tags: Tags) -> Json:
    """Only the padding on each side of a value belongs to the format."""
    start, padding = re.escape(tags.opening), f"{tags.padding}?" * bool(tags.padding)
    after_name = tags.after_name.removesuffix(tags.padding).replace("><", r">\s*<")
    after_tags = rf"(?<=(?:{tags.closing}|{opening.replace('?P<name>', '?:')})\s*{closing})"
    return {
        "open_pattern": opening,
        "close_pattern": rf"{closing}{after_tags}(?<!{start}(?:(?!{tags.closing}).)*){rest}",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": rf"{start}(?P<key>[^{tags.not_in_names()}]+){after_name}{padding}(?P<value>.*?)"
            rf"{padding}{tags.closing}(?=\s*(?:{start}|\Z))"
        },
        "transform": _NAMED,
    }


def _gemma() -> Dialect:
    tags = Tags("", ":", "", quote='<|"|>', separator=",")
    begin, end = "<|tool_call>call:", "<tool_call|>"
    quote, begun, ended = map(re.escape, (tags.quote, begin, end))
    string = r'"(?:[^"\\]|\\.)*'
    words = re.compile(
        rf'{quote}(.*?){quote}|(?<=[{{,])\s*([^{re.escape(tags.not_in_names())}]+):|{string}"?|None',
        re.DOTALL,
    )

    def in_json(word: re.Match[str]) -> str:
        if word.lastindex:
            return json.dumps(word[word.lastindex]) + ":" * (word.lastindex == 2)
        return "null" if word[0] == "None" else word[0]

    in_string = rf"[:,\[]{quote}(?:(?!{quote}|\}}{ended}).)*"
    values = rf'(?:[^"<]|{quote}(?:(?!{quote}).)*{quote}|{string}")*'
    return Dialect(
        "Gemma",
        _json(rf"{begun}{_NAME}(?=\{{)", rf"{ended}(?<=(?<!{in_string}){begun}{values}{ended})", _NAMED),
        Spelling(begin, "{", "}" + end + begin, "}" + end, "<|tool_call>", tags),
        thinking=Thinking("<|channel>thought", "<channel|>"),
        as_json=lambda text: words.sub(in_json, text),
    )


def _harmony() -> Dialect:
    """An answer is messages, each with a header. The prompt has begun the first."""
    start, channel, message, end = (
        r"(?:\A|<\|start\|>assistant\s*?)",
        r"<\|channel\|>",
        r"<\|message\|>",
        r"<\|end\|>",
    )
    to, kind = rf" to=functions\.{_NAME}", r"\s*(?:<\|constrain\|>)?(?:json)?"
    return Dialect(
        "harmony",
        _json(
            rf"{start}(?:{to}{channel}\w+?|{channel}\w+{to}){kind}{message}(?={_OBJECT})",
            _outside_strings(rf"(?:<\|call\|>|{end})", rf'{message}\s*\{{\s*(?=["}}])'),
            _NAMED,
        ),
        Spelling(
            "<|channel|>commentary to=functions.",
            " <|constrain|>json<|message|>",
            None,
            "",
            "<|channel|>commentary",
            header="<|channel|>final<|message|>",
        ),
        "<|start|>assistant to=functions.",
        Thinking("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
        {
            "reasoning": {"open_pattern": f"{start}{channel}analysis{message}", "close": "<|end|>"},
            "preamble": {"open_pattern": f"{start}{channel}commentary{message}", "close": "<|end|>"},
            "final": {"open_pattern": f"{start}{channel}final{kind}{message}"},
        },
    )


def _kimi() -> Dialect:
    """A call has an id, which is its name and a number."""
    calls, call, middle, call_end, calls_end = (
        f"<|tool_{words}|>"
        for words in (
            "calls_section_begin",
            "call_begin",
            "call_argument_begin",
            "call_end",
            "calls_section_end",
        )
    )
    begin, quoted = call + "functions.", re.escape
    opening = rf"(?:{quoted(calls)}\s*)?{quoted(call)}\s*(?:functions\.)?{_NAME}:\d+\s*{quoted(middle)}"
    closing = _outside_strings(quoted(call_end), rf'{quoted(middle)}\s*\{{\s*(?=["}}])')
    return Dialect(
        "Kimi",
        _json(
            rf"{opening}(?={_OBJECT})",
            rf"{closing}\s*(?:{quoted(calls_end)}|(?={quoted(call)}|[^<\s])|\Z)",
            _NAMED,
        ),
        Spelling(calls + begin, ":0" + middle, call_end + begin, call_end + calls_end, calls),
    )


_QWEN_TAGS = Tags("<parameter=", ">\n", "</parameter>", "\n", "\n")
_GLM_TAGS = Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
_MINIMAX_TAGS = Tags('<parameter name="', '">', "</parameter>", after="\n")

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
        _tagged(
            rf"(?:<tool_call>\s*)?<function={_NAME}>", "</function>", r"\s*(?:</tool_call>|\Z)", _QWEN_TAGS
        ),
        Spelling(
            "<tool_call>\n<function=",
            ">\n",
            "</function>\n</tool_call>\n<tool_call>\n<function=",
            "</function>\n</tool_call>",
            "<tool_call>",
            _QWEN_TAGS,
        ),
    ),
    Dialect(
        "GLM",
        _tagged(rf"<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)", "</tool_call>", "", _GLM_TAGS),
        Spelling("<tool_call>", "", "</tool_call><tool_call>", "</tool_call>", "<tool_call>", _GLM_TAGS),
    ),
    Dialect(
        "MiniMax",
        _tagged(
            rf'(?:<minimax:tool_call>\s*)?<invoke name="{_NAME}">',
            "</invoke>",
            r"\s*(?:</minimax:tool_call>|(?=<invoke )|\Z)",
            _MINIMAX_TAGS,
        ),
        Spelling(
            '<minimax:tool_call>\n<invoke name="',
            '">\n',
            '</invoke>\n<invoke name="',
            "</invoke>\n</minimax:tool_call>",
            "<minimax:tool_call>",
            _MINIMAX_TAGS,
        ),
    ),
    _gemma(),
    _harmony(),
    _kimi(),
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
    _listed("Mistral's list", "[TOOL_CALLS]"),
    _listed("Granite", "<|tool_call|>")._replace(sign="<|tool_call|> followed by a JSON list"),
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
