"""A call's arguments as tags, whose text has only the type that the tool's schema gives it."""

import ast
from typing import Any

from kjit._server import Json, schemas
from kjit._server.bodies import from_json
from kjit._server.query import Tool

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_MOST_BRANCHES = 256


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _branches(root: Json, schema: Any, keys: tuple[str, ...] = ("anyOf",)) -> list[Json]:
    """The alternatives of a schema. With only the default `keys`, a value of any one is a value of it."""
    found: list[Json] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        each = waiting.pop()
        words = each.keys() - ANNOTATIONS if isinstance(each, dict) else set()
        if words == {"$ref"}:
            waiting.append(schemas.target(root, each["$ref"]))
        elif len(words) == 1 and (key := min(words)) in keys and isinstance(each[key], list):
            waiting += each[key]
        else:
            found.append({word: each[word] for word in words})
    return [{"unknown": True}]


def _types(branch: Json) -> set[str]:
    declared = branch.get("type", [])
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    named = {
        each for each in (declared if isinstance(declared, list) else [declared]) if isinstance(each, str)
    }
    return named or {*map(_type_of, values if isinstance(values, list) else [])}


def properties(tool: Tool) -> Json:
    return schemas.properties(tool.schema())


def is_any_text(tool: Tool, name: str) -> bool:
    branches = _branches(tool.schema(), properties(tool).get(name))
    return any(each.keys() == {"type"} and "string" in _types(each) for each in branches)


def words_of(tool: Tool, name: str) -> list[str] | None:
    """Where the value is one of some strings, which are then written with no quotes."""
    match _branches(tool.schema(), properties(tool).get(name)):
        case [{"enum": [_, *_] as words} as only] if only.keys() <= {"enum", "type"}:
            plain = all(isinstance(word, str) and word.isprintable() and "<" not in word for word in words)
            return list(words) if plain and _types(only) == {"string"} else None
    return None


def _literal(text: str) -> Any:
    """Some templates write a value as Python does, and so their models do."""
    try:
        return from_json(text)
    except ValueError:
        if not text.startswith(("[", "{", "True", "False", "None")):
            raise
        return ast.literal_eval(text)


def typed(tool: Tool, name: str, text: str, by_grammar: bool) -> Any:
    branches = _branches(tool.schema(), properties(tool).get(name), ("anyOf", "oneOf", "allOf"))
    types = set().union(*map(_types, branches))
    if by_grammar and is_any_text(tool, name):
        types &= {"string", "null"}  # any other may have bounds, which the grammar did not keep
    elif by_grammar and words_of(tool, name) is None:
        return from_json(text)
    if "number" in types:
        types.add("integer")
    try:
        value = text if types == {"string"} else _literal(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    return value if not isinstance(value, str) and (not types or _type_of(value) in types) else text
