"""From an answer's text to its reasoning, content and calls, by transformers' response parser.

The parser finds where each region begins and ends. A call's region is parsed apart, so that one which is
malformed can be given back as the text that it was.
"""

import json
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template

from kjit._server import Json, arguments
from kjit._server.query import Call, Part, Reasoning, Text, Tool

CALLS = "tool_calls"
_REASONING = ("reasoning", "reasoning_content", "thinking")
_NEAREST = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}  # as to 1e999, which is JSON
_REST = "content between regions"


def _has_more_than_tags(body: str, tag_pattern: str) -> bool:
    """The parser would drop that, and an argument with it."""
    return bool(re.sub(tag_pattern, "", body, flags=re.DOTALL).strip())


class Template:
    """A response template, and one that only delimits its regions."""

    def __init__(self, template: Json, with_calls: bool, as_json: Callable[[str], str]) -> None:
        self.as_json = as_json
        self.whole = load_response_template(template)
        fields = {
            name: {key: value for key, value in field.items() if key.startswith(("open", "close"))}
            | {"transform": "{content}"}
            for name, field in template["fields"].items()
            if name != self.whole.implicit and (with_calls or name != CALLS)
        }
        self.delimiting = replace(
            load_response_template(template | {"fields": fields | {_REST: {}}}), defaults={}
        )


class Reader:
    def __init__(
        self, template: Template, begun: str, tools: list[Tool], triggers: list[str], parallel_calls: bool
    ) -> None:
        """The prompt has `begun` the answer. Any grammar holds the calls that follow one of `triggers`."""
        self._fields, self._as_json = template.whole.fields, template.as_json
        self._parser = ResponseParser(template.delimiting, prefix="")
        self._tools = {tool.name: tool for tool in tools}
        self._triggers, self._parallel_calls = triggers, parallel_calls
        self._text, self._read = "", 0
        self._region = _REST
        self._opening: Any = None
        self._space = ""  # that belongs to the format if a marker follows it
        self._follows_marker = self._is_triggered = False
        self.calls = 0
        self.read(begun)
        self._space, self.calls = "", 0

    @property
    def is_reasoning(self) -> bool:
        return self._region in _REASONING

    @property
    def is_done(self) -> bool:
        return self.calls > 0 and not self._parallel_calls

    def read(self, text: str) -> list[Part]:
        self._text += text
        return [part for event in self._parser.feed(text) for part in self._take(event, False)]

    def finish(self, end_token: str | None) -> list[Part]:
        """With no end token, the text was cut off."""
        parts: list[Part] = []
        closing = self._fields[self._region].close_re if self._region != _REST else None
        if end_token and closing and end_token in closing.pattern.replace("\\", ""):
            found = closing.search(self._text + end_token, self._read)
            parts += self.read(end_token) if found and found.end() > len(self._text) else []
        for event in self._parser.finalize()[1]:
            parts += self._take(event, True)
        return [*parts, Text(self._space)] if self._space and not self._follows_marker else parts

    def _take(self, event: Json, is_last: bool) -> Iterator[Part]:
        if self.is_done:
            return
        if event["type"] == "region_chunk":
            self._read += len(event["text"])
            if self._region != CALLS:
                yield from self._trimmed(event["text"])
        elif event["field"] == _REST:
            return
        elif event["type"] == "region_open":
            self._region = event["field"]
            self._opening = self._fields[self._region].open_re.match(self._text, self._read)
            self._read = self._opening.end()
            if self._region != CALLS:
                self._space, self._follows_marker = "", True
        else:
            yield from self._close(is_last)

    def _close(self, is_last: bool) -> Iterator[Part]:
        field, body = self._fields[self._region], self._text[self._opening.end() : self._read]
        closing = field.close_re and field.close_re.match(self._text, self._read)
        self._read, self._region = closing.end() if closing else self._read, _REST
        if field.name != CALLS:
            self._space, self._follows_marker = "", True
        # JSON shows by itself whether it is whole.
        elif (closing or (is_last and field.content == "json")) and (calls := self._calls(field, body)):
            self._follows_marker = True
            for call in calls if self._parallel_calls else calls[:1]:
                self.calls += 1
                yield call
        else:
            yield from self._trimmed(self._text[self._opening.start() : self._read])

    def _trimmed(self, text: str) -> Iterator[Part]:
        text = text.lstrip() if self._follows_marker else text
        if words := text.rstrip():
            yield (Reasoning if self.is_reasoning else Text)(self._space + words)
            self._space, self._follows_marker = "", False
        self._space += text[len(words) :]

    def _calls(self, field: Any, body: str) -> list[Call]:
        start, end = self._opening.span()
        self._is_triggered |= any(
            self._text.find(each, start, end + len(each)) >= 0 for each in self._triggers
        )
        if self._triggers and not self._is_triggered:
            return []
        if field.content == "xml-inline" and _has_more_than_tags(body, field.content_args["tag_pattern"]):
            return []
        captures = {name: text for name, text in self._opening.groupdict().items() if text is not None}
        try:
            found = process_field(self._as_json(body), field, captures)
            return [self._call(each, field) for each in (found if isinstance(found, list) else [found])]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []

    def _call(self, found: Json, field: Any) -> Call:
        function = found.get("function", found)
        name, values = function["name"], function.get("arguments", function.get("parameters", {}))
        values = json.loads(values) if isinstance(values, str) else values
        if not (name and isinstance(name, str) and isinstance(values, dict)):
            raise ValueError("it is no call")
        if field.content != "json" and (tool := self._tools.get(name)):
            by_grammar = tool.strict and self._is_triggered
            values = {
                key: arguments.typed(tool, key, value, by_grammar) if isinstance(value, str) else value
                for key, value in values.items()
            }
        finite = json.loads(json.dumps(values), parse_constant=_NEAREST.__getitem__)
        text = json.dumps(finite, ensure_ascii=False)
        (name + text).encode()  # which refuses half of a surrogate pair
        return Call(f"call_{uuid.uuid4().hex[:24]}", name, text)
