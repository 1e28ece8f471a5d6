"""The llguidance grammar of an answer: any reasoning, and then calls or a format."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import llguidance

from kjit._server import Json, Refusal, arguments, schemas
from kjit._server.dialects import Spelling, Tags, Thinking
from kjit._server.query import Chat, Format, Tool

# A model that may choose its whitespace can go on writing nothing else. A schema cannot change these.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_DEFINITIONS = ("$defs", "definitions")


class Grammar(NamedTuple):
    text: str
    field: str  # that is to blame if it cannot be followed
    triggers: list[str]  # that begin a call


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def escaped(text: str) -> str:
    """For a regex."""
    return "".join(each if each.isascii() and each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _text_without(markers: list[str]) -> str:
    """The lexer is greedy, so it takes a marker for the marker that follows this text. A lazy lexeme would be
    simpler, but its masks must try every token."""
    beginnings = sorted({marker[:size] for marker in markers for size in range(1, len(marker))})
    firsts = "".join(sorted({marker[0] for marker in markers}))
    return f"(/[^{escaped(firsts)}]+/ | /{'|'.join(map(escaped, beginnings))}/)*"


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class _Writer:
    def __init__(self) -> None:
        self.rules: list[str] = []
        self.grammars: list[Json] = []
        self._bytes = 0

    def _inner(self, **grammar: object) -> str:
        self._bytes += len(json.dumps(grammar, ensure_ascii=False).encode())
        if self._bytes > 2 * schemas.MOST_BYTES:
            raise Refusal(f"what a request is to follow may have {2 * schemas.MOST_BYTES} bytes")
        self.grammars.append({"name": f"inner{len(self.grammars)}"} | grammar)
        return f"@{self.grammars[-1]['name']}"

    def _rule(self, body: str) -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _json(self, schema: Json) -> str:
        return self._inner(json_schema=schemas.checked(schema) | {"x-guidance": _JSON_STYLE})

    def format(self, wanted: Format) -> str:
        if wanted.kind == "json":
            return self._json(wanted.value)
        if wanted.kind == "grammar":
            return self._inner(lark_or_gbnf=wanted.value)
        if wanted.kind == "regex":
            return self._inner(lark_grammar=f"start: /{llguidance.regex_to_lark(wanted.value)}/")
        words = (json.dumps(word, ensure_ascii=False) for word in wanted.value)
        return self._inner(lark_grammar=f"start: WORD\nWORD: {_either(words)}")

    def calls(self, tools: list[Tool], spelling: Spelling, parallel: bool) -> str:
        bodies = {tool.name: self._rule(self._arguments(tool, spelling.tags)) for tool in tools}

        def call(lead: str) -> str:
            return _either(
                f"{_literal(lead + name + spelling.middle)} {body}" for name, body in bodies.items()
            )

        more = f"{call(spelling.between)}*" if parallel and spelling.between else ""
        return f"{call(spelling.first)} {more} {_literal(spelling.last)}"

    def _arguments(self, tool: Tool, tags: Tags | None) -> str:
        try:
            if tags is None:
                return self._json(tool.schema() if tool.strict else {"type": "object"})
            return self._tags(tool, tags) if tool.strict else self._any_tags(tags)
        except Refusal as error:
            raise Refusal(f"{tool.name}: {error}") from None

    def _any_tags(self, tags: Tags) -> str:
        name = f"{_literal(tags.opening)} /[^{escaped(tags.not_in_names())}]+/ {_literal(tags.after_name)}"
        value = _either([_any_string(tags), self._json({})]) if tags.quote else _any_string(tags)
        tag = self._rule(f"{name} {value} {_literal(tags.closing + tags.after)}")
        return f"({tag} ({_literal(tags.separator)} {tag})*)?"

    def _tags(self, tool: Tool, tags: Tags) -> str:
        schema = tool.schema()
        required, known = schemas.required(schemas.checked(schema)), arguments.properties(tool)
        if others := schema.keys() - _OF_AN_OBJECT - arguments.ANNOTATIONS - {*_DEFINITIONS}:
            raise Refusal(f"this model writes arguments as tags, which cannot follow {min(others):.100}")
        names = [*known, *sorted(required - known.keys())]
        # From the last on: the rest after some tag, and the rest when there was none.
        later = alone = '""'
        for name in reversed(sorted(names, key=str.lower) if tags.quote else names):
            if not name or (tags.quote and name[0].isspace()) or {*name} & {*tags.not_in_names()}:
                raise Refusal(f"this model writes arguments as tags, and none can be named {name!r:.100}")
            if arguments.is_any_text(tool, name):
                value = _any_string(tags)
            elif words := arguments.words_of(tool, name):
                value = _either(
                    _literal(tags.quote + word + tags.quote + tags.padding) or '""' for word in words
                )
            else:
                own = known.get(name, schema.get("additionalProperties", True))
                value = f"{self._json(_standing_alone(own, schema))} {_literal(tags.padding)}"
            lead = _literal(tags.opening + name + tags.after_name)
            tag = self._rule(f"{lead} {value} {_literal(tags.closing + tags.after)}")
            optional = name not in required
            alone = self._rule(f"{tag} {later}" + f" | {alone}" * optional)
            later = self._rule(f"({_literal(tags.separator)} {tag}){'?' * optional} {later}")
        return alone


def _any_string(tags: Tags) -> str:
    return f"{_literal(tags.quote)} {_text_without([tags.quote or tags.closing])} {_literal(tags.quote)}"


def _standing_alone(part: object, root: Json) -> Json:
    definitions = {key: root[key] for key in _DEFINITIONS if key in root and '"$ref"' in json.dumps(part)}
    alone = {"allOf": [part]} | definitions
    for each in schemas.parts(alone):
        if not str(each.get("$ref", "#/$defs/")).startswith(tuple(f"#/{key}/" for key in _DEFINITIONS)):
            raise Refusal("this model writes arguments as tags, so a $ref must lead into $defs")
    return alone


def _reasoning(thinking: Thinking, has_begun: bool) -> str:
    rest = f"{_text_without([thinking.close])} {_literal(thinking.close + thinking.then)} /\\n{{1,2}}/?"
    return rest if has_begun else f"({_literal(thinking.open)} {rest})?"


def grammar_of(
    wanted: Format | None,
    chat: Chat | None = None,
    spelling: Spelling | None = None,
    thinking: Thinking | None = None,
    is_reasoning: bool = False,
) -> Grammar | None:
    tools = chat.callable_tools() if chat else []
    if not (wanted or any(tool.strict for tool in tools) or (tools and chat and chat.allowed_tools)):
        return None
    writer, answers, triggers = _Writer(), [], []
    field = wanted.field if wanted else "tools"
    header = _literal(spelling.header if spelling and chat and chat.ending != "continue" else "")
    try:
        if wanted and not (chat and chat.tool_choice == "required"):
            answers.append(f"{header} {writer.format(wanted)}")
        if chat and tools:
            field = "tools"
            if spelling is None:
                raise Refusal("this model's calls cannot be held to a grammar; use tool_choice auto alone")
            heads = [spelling.first + tool.name + spelling.middle for tool in tools]
            triggers = [spelling.trigger] if spelling.trigger else heads
            calls = writer.calls(tools, spelling, chat.parallel_calls)
            if wanted or chat.tool_choice != "auto":
                answers.append(calls)
            elif spelling.header:
                answers += [f"{header} {_text_without(triggers)}", calls]
            else:
                answers.append(f"{_text_without(triggers)} ({calls})?")
    except Refusal as error:
        raise Refusal(str(error), field) from None
    start = f"start: {_reasoning(thinking, is_reasoning) if thinking else ''} {_either(answers)}"
    grammars = [{"lark_grammar": "\n".join([start, *writer.rules])}, *writer.grammars]
    return Grammar(json.dumps({"grammars": grammars}), wanted.field if wanted else "tools", triggers)
