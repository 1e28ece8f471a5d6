"""What a request may say. Anything else is refused by name."""

import itertools
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from kjit._sampling import Draw

MOST_BYTES = 8 << 20
MOST_PROMPTS = 1024
MOST_MESSAGES = 1 << 14

# Parsing holds the GIL, and takes memory for each value.
_MOST_MARKS = {b"{[": ("objects and lists", 1 << 16), b":": ("keys", 1 << 17), b",": ("values", 1 << 20)}
_BLOCK = 1 << 16


class Refusal(Exception):
    """An answer in OpenAI's form of error."""

    def __init__(
        self, message: str, field: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status = status
        kind = (
            "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error"
        )
        self.body = {"error": {"message": str(self), "type": kind, "param": field, "code": code}}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _prompts(value: Any) -> list[str | list[int]]:
    def is_one(each: Any) -> bool:
        # A loop in Python would make other requests wait for the GIL at each of their system calls.
        ids = (
            isinstance(each, list)
            and set(map(type, each)) == {int}
            and min(each) >= 0
            and max(each) < 1 << 31
        )
        return bool(each) and (ids or isinstance(each, str))

    if is_one(value):
        return [value]
    if isinstance(value, list) and 0 < len(value) <= MOST_PROMPTS and all(map(is_one, value)):
        return value
    raise ValueError(f"expected some text, some token ids, or a list of up to {MOST_PROMPTS} of either")


def _only(*neutral: object) -> pydantic.PlainValidator:
    """For an option that is not served, but that clients send at a value which asks for nothing."""

    def check(value: Any) -> None:
        if value not in neutral:
            raise ValueError("this option is not served")

    return pydantic.PlainValidator(check)


Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Integer, Field(ge=1, lt=1 << 31)]


class Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected an object")
        kept = {key: value for key, value in given.items() if value is not None}
        return dict(itertools.islice(kept.items(), 64))  # more cannot all be known, and each costs an error


class StreamOptions(Object):
    include_usage: bool = False
    include_obfuscation: Annotated[None, _only(False)] = None


class JsonSchema(Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # every schema is followed strictly
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal(
                "it goes with the type json_schema, and with no other", "response_format.json_schema"
            )
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Body(Object):
    """What both kinds of completion take."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[Integer, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    seed: Annotated[Integer, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    response_format: ResponseFormat | None = None
    user: str = ""
    safety_identifier: str = ""
    logit_bias: Annotated[None, _only({})] = None

    # As in vLLM.
    top_k: Annotated[Integer, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1000)] = 1
    stop_token_ids: Annotated[
        list[Annotated[Integer, Field(ge=0, lt=1 << 31)]], Field(max_length=1024, fail_fast=True)
    ] = []
    ignore_eos: bool = False
    cache_salt: str = ""

    def draw(self) -> dict[str, float]:
        """The settings of a draw that it has."""
        return {name: getattr(self, name) for name in self.model_fields_set & Draw.__optional_keys__}

    def scope(self) -> str:
        """Within which its prefixes are shared. A user's name is no secret, so it never equals a salt."""
        named = (
            f"{key} {value}"
            for key in ("cache_salt", "safety_identifier", "user")
            if (value := getattr(self, key))
        )
        return next(named, "")

    def require_consistent(self) -> None:
        if self.stream_options and not self.stream:
            raise Refusal("it needs stream to be true", "stream_options")


class CompletionBody(Body):
    prompt: Annotated[list[str | list[int]], pydantic.PlainValidator(_prompts)]
    max_tokens: Annotated[Integer, Field(ge=0, lt=1 << 31)] | None = None
    logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None
    echo: Annotated[None, _only(False)] = None
    best_of: Annotated[None, _only(1)] = None
    suffix: Annotated[None, _only("")] = None

    def likeliest_wanted(self) -> int | None:
        return self.logprobs


class TextPart(Object):
    type: Literal["text"]
    text: str


class Message(Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None
    tool_calls: Annotated[None, _only([])] = None
    annotations: Annotated[None, _only([])] = None

    def turn(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        turn = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return turn | ({"name": self.name} if self.name else {})


class TemplateOptions(Object):
    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0
    chat_template_kwargs: TemplateOptions | None = None
    tools: Annotated[None, _only([])] = None
    tool_choice: Annotated[None, _only("none")] = None
    store: Annotated[None, _only(False)] = None

    def likeliest_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def require_consistent(self) -> None:
        super().require_consistent()
        if self.top_logprobs and not self.logprobs:
            raise Refusal("it needs logprobs to be true", "top_logprobs")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise Refusal("it differs from max_completion_tokens", "max_tokens")


Kind = TypeVar("Kind", bound=Body)


def _require_few_values(data: bytearray) -> None:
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
        message = message.removeprefix("Value error, ")
        raise Refusal(message if field else f"the body: {message}", field or None) from None
