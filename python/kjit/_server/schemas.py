"""The JSON schemas that are refused before llguidance sees them."""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from kjit._server import Refusal

MOST_BYTES = 1 << 19
MOST_DEPTH = 64
MOST_OPTIONAL = 400  # a mask's cost grows with the square of an object's optional properties
_SMALL = 1 << 13  # characters

Schema = dict[str, Any]

_BOUNDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|(\[\^?\]?(?:\\.|[^\]\\])*\])|\[.*", re.DOTALL)
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "additionalProperties")


def _schemas_among(value: Any) -> list[Schema]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def parts(schema: Schema, depth: int = 1) -> Iterator[Schema]:
    if depth > MOST_DEPTH:
        raise Refusal(f"a schema may nest {MOST_DEPTH} deep")
    yield schema
    inner = [schema.get(key) for key in _LISTS]
    inner += [list(found.values()) for key in _MAPS if isinstance(found := schema.get(key), dict)]
    for value in inner:
        for part in _schemas_among(value):
            yield from parts(part, depth + 1)


def required(schema: Schema) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


def properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def target(root: Schema, reference: Any) -> Any:
    found: Any = root if isinstance(reference, str) and reference.split("/")[0] == "#" else None
    for step in reference.split("/")[1:] if found else ():
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _needs(root: Schema, schema: Schema) -> list[list[Any]]:
    """Lists of schemas: a value that it takes must hold or be a value of one of each."""
    all_of = [target(root, schema.get("$ref")), *_schemas_among(schema.get("allOf"))]
    if schema.get("type") in ("object", ["object"]):
        all_of += [properties(schema).get(name) for name in required(schema)]
    if schema.get("type") in ("array", ["array"]) and schema.get("minItems"):
        all_of += _schemas_among(schema.get("prefixItems") or schema.get("items"))[:1]
    return [[each] for each in all_of] + [
        found for key in ("anyOf", "oneOf") if isinstance(found := schema.get(key), list)
    ]


def _require_ends(root: Schema, all_parts: list[Schema]) -> None:
    """Recursion with no way out would have the model write for ever, and llguidance too."""
    known = {id(part) for part in all_parts}
    unmet: dict[int, set[int]] = {id(part): set() for part in all_parts}
    waiting: dict[int, list[tuple[int, int]]] = {}
    for part in all_parts:
        for number, choices in enumerate(_needs(root, part)):
            if choices and all(id(each) in known for each in choices):
                unmet[id(part)].add(number)
                for each in choices:
                    waiting.setdefault(id(each), []).append((id(part), number))
    finite = [part for part, needs in unmet.items() if not needs]
    while finite:
        for user, number in waiting.pop(finite.pop(), []):
            unmet[user].discard(number)
            finite += [] if unmet[user] else [user]
    if any(unmet.values()):
        raise Refusal("the schema has a $ref that leads back to itself with no way out")


def _is_inexact(value: Any) -> bool:
    """llguidance keeps numbers as f64."""
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and not abs(value) <= 1 << 53


def _make_exact(part: Schema) -> None:
    if _is_inexact([part.get("const"), part.get("enum")]):
        raise Refusal("the numbers of a const or an enum must be within 2^53")
    for key, inwards in _BOUNDS.items():
        if isinstance(bound := part.get(key), int | float) and _is_inexact(bound) and abs(bound) < 1e300:
            part[key] = math.nextafter(math.nextafter(bound, inwards), inwards)
    # llguidance lets \" and \\ into a class with every control character, as [^"] has. So none gets NUL.
    if isinstance(pattern := part.get("pattern"), str):
        part["pattern"] = _ESCAPE_OR_CLASS.sub(
            lambda found: rf"[{found[1]}&&[^\x00]]" if found[1] else found[0], pattern
        )


def _require_followable(part: Schema) -> None:
    names = required(part)
    if len(properties(part).keys() - names) > MOST_OPTIONAL:
        raise Refusal(f"an object may have {MOST_OPTIONAL} properties that are not required")
    # A grammar cannot keep the model from writing a key twice.
    if isinstance(least := part.get("minProperties"), int | float) and least > len(names) + 1:
        raise Refusal("minProperties may be one more than the count of required ones, at most")


def checked(given: Schema) -> Schema:
    """A copy to read, a little narrower where llguidance would take the schema for wider than it is."""
    if len((text := json.dumps(given, ensure_ascii=False)).encode()) > MOST_BYTES:
        raise Refusal(f"a schema may have {MOST_BYTES} bytes")
    return (_remembered if len(text) <= _SMALL else _checked)(text)


def _checked(text: str) -> Schema:
    schema: Schema = json.loads(text)
    if "x-guidance" in schema:
        raise Refusal("x-guidance is not served")
    all_parts = list(parts(schema))
    for part in all_parts:
        _require_followable(part)
        _make_exact(part)
    _require_ends(schema, all_parts)
    return schema


_remembered = lru_cache(256)(_checked)  # clients send the same ones again and again
