"""What the bodies of all routes share. Anything that a body does not name is refused by name."""

import itertools
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from kjit._sampling import Draw
from kjit._server import Json, Refusal
from kjit._server.query import Call, Chat, Format, Query

MOST_BYTES = 8 << 20
MOST_MESSAGES = 1 << 14
MOST_TOOLS = 1024
_MOST_KEYS = 96  # of an object: more cannot all be known, and each costs an error

# Parsing holds the GIL, and takes memory for each value.
_MOST_MARKS = {b"{[": ("objects and lists", 1 << 16), b":": ("keys", 1 << 17), b",": ("values", 1 << 20)}
_BLOCK = 1 << 16


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(kind: str = "text") -> BeforeValidator:
    return BeforeValidator(lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value)


def from_json(text: str) -> Any:
    return pydantic_core.from_json(text, allow_inf_nan=False)


def _schema(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


def _by_token(value: Any) -> Any:
    """JSON's keys are text."""
    if not isinstance(value, dict) or len(value) > 1024:
        raise ValueError("expected an object of up to 1024 numbers, by token id")
    return {
        int(key) if isinstance(key, str) and key.isdecimal() else key: bias for key, bias in value.items()
    }


def only(*neutral: object) -> pydantic.PlainValidator:
    """For an option that is not served, but that clients send at a value which asks for nothing."""

    def check(value: Any) -> None:
        if value not in neutral:
            raise ValueError("this option is not served")

    return pydantic.PlainValidator(check)


Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Integer, Field(ge=1, lt=1 << 31)]
Natural = Annotated[Integer, Field(ge=0, lt=1 << 31)]
Likeliest = Annotated[Integer, Field(ge=0, le=20)]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16, fail_fast=True),
    BeforeValidator(_listed),
]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Variables = Annotated[
    dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,99}$")], pydantic.JsonValue],
    Field(max_length=64),
]
Ignored = Any  # whatever it says, the answer is the same
MANY = Field(max_length=MOST_MESSAGES, fail_fast=True)
TOOLS = Field(max_length=MOST_TOOLS, fail_fast=True)


class Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected an object")
        kept = {key: value for key, value in given.items() if value is not None}
        return dict(itertools.islice(kept.items(), _MOST_KEYS))


class StructuredOutputs(Object):
    json_schema: Annotated[Json, BeforeValidator(_schema)] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None

    def formats(self) -> list[Format]:
        given = [
            Format("structured_outputs.json", "json", self.json_schema),
            Format(
                "structured_outputs.json_object", "json", {"type": "object"} if self.json_object else None
            ),
            Format("structured_outputs.regex", "regex", self.regex),
            Format("structured_outputs.choice", "choice", self.choice),
            Format("structured_outputs.grammar", "grammar", self.grammar),
        ]
        return [each for each in given if each.value is not None]


class Addressed(Object):
    model: str | None = None


class Body(Addressed):
    """What every route that generates takes. Where its API has none of its own, an option is vLLM's."""

    stream: bool = False
    seed: Annotated[Integer, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Integer, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1000)] = 1
    logit_bias: Annotated[
        dict[Natural, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_by_token)
    ] = {}
    min_tokens: Natural = 0
    stop_token_ids: Annotated[list[Natural], Field(max_length=1024, fail_fast=True)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None

    cache_salt: str = ""
    safety_identifier: str = ""
    user: str = ""

    metadata: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None

    def query(self) -> Query:
        raise NotImplementedError

    def draw(self) -> dict[str, float]:
        """The settings of a draw that it has."""
        return {name: getattr(self, name) for name in self.model_fields_set & Draw.__optional_keys__}

    def _query(
        self,
        source: list[str | list[int]] | Chat,
        field: str,
        own_format: Format | None,
        user: str = "",
        **own: Any,
    ) -> Query:
        formats = [own_format] if own_format else []
        formats += self.structured_outputs.formats() if self.structured_outputs else []
        if len(formats) > 1:
            raise Refusal(f"it cannot go with {formats[0].field}", formats[1].field)
        # A user's name is no secret, so it never equals a salt.
        scopes = {
            "cache_salt": self.cache_salt,
            "safety_identifier": self.safety_identifier,
            "user": self.user or user,
        }
        return Query(
            source,
            field,
            format=next(iter(formats), None),
            scope=next((f"{key} {value}" for key, value in scopes.items() if value), ""),
            draw=self.draw(),
            seed=self.seed,
            logit_bias=self.logit_bias,
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            **own,
        )


class Limited(Body):
    max_tokens: Count | None = None


def scalars(variables: Json) -> Json:
    for name, value in variables.items():
        if isinstance(value, dict | list):
            raise Refusal("expected some text, a number, true or false", f"chat_template_kwargs.{name}")
    return {name: value for name, value in variables.items() if value is not None}


Kind = TypeVar("Kind", bound=Object)


def _require_few_values(data: bytes | bytearray) -> None:
    """Counts the punctuation outside strings, in blocks, so that other threads get their turn."""
    counts, inside, escape = dict.fromkeys(_MOST_MARKS, 0), 0, b""
    for start in range(0, len(data), _BLOCK):
        block = (escape + data[start : start + _BLOCK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = block.split(b'"')
        structure = b"".join(parts[inside::2])
        inside, escape = (inside + len(parts) - 1) % 2, b"\\" * block.endswith(b"\\")
        for marks, (what, most) in _MOST_MARKS.items():
            counts[marks] += sum(map(structure.count, marks))
            if counts[marks] > most:
                raise Refusal(f"the body may have {most} {what}")


def arguments_of(calls: list[Call]) -> list[Json]:
    """Of the calls in a chat, whose JSON came within strings, and so has not been counted."""
    _require_few_values("".join(call.arguments for call in calls).encode())
    all_values = []
    for call in calls:
        try:
            all_values.append(from_json(call.arguments or "{}"))
        except ValueError as error:
            raise Refusal(f"the arguments of {call.id!r:.100} are no JSON: {error}") from None
        if not isinstance(all_values[-1], dict):
            raise Refusal(f"the arguments of {call.id!r:.100} are no JSON object")
    return all_values


def parse(kind: type[Kind], data: bytearray) -> Kind:
    if len(data) > _BLOCK:
        _require_few_values(data)
    try:
        given = pydantic_core.from_json(data.decode("utf-8-sig"))  # apart, it holds the GIL for half as long
    except UnicodeDecodeError as error:
        raise Refusal(f"the body is not UTF-8: {error.reason}") from None
    except ValueError as error:
        raise Refusal(f"the body: Invalid JSON: {error}") from None
    return validated(kind, given)


def validated(kind: type[Kind], given: object) -> Kind:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as failure:
        first = failure.errors(include_url=False, include_input=False)[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.100}" for part in first["loc"])[
            1:
        ]
        message = "this option is not served" if first["type"] == "extra_forbidden" else first["msg"]
        message = message.removeprefix("Value error, ")[:1000]
        raise Refusal(message if field else f"the body: {message}", field or None) from None
