"""OpenAI's responses, with no stored state."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kjit._server import Json, Refusal
from kjit._server.answers import Form
from kjit._server.bodies import (
    MANY,
    TOOLS,
    Body,
    Count,
    Effort,
    Ignored,
    Object,
    ToolName,
    Variables,
    as_parts,
    only,
    scalars,
)
from kjit._server.choices import News
from kjit._server.query import Call, Chat, Format, Part, Query, Reasoning, Text, Turn, thinking
from kjit._server.routes.chat import Function


class TextPart(Object):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


Parts = Annotated[list[TextPart], Field(fail_fast=True), as_parts("input_text")]


def _text(parts: list[TextPart]) -> str:
    return "\n".join([part.text for part in parts])


class Item(Object):
    id: Ignored = None
    status: Ignored = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts
    phase: Ignored = None


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    encrypted_content: Ignored = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Ignored = None


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


def _items(given: Any) -> Any:
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(given, list):
        return given
    return [{"type": "message"} | each if isinstance(each, dict) else each for each in given]


AnyItem = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]


def _turns(instructions: str | None, items: list[AnyItem]) -> list[Turn]:
    """The items of one answer are one turn. So are the first instructions, since templates take only one."""
    turns = [Turn("system", instructions)] if instructions else []

    def answer() -> Turn:
        if not turns or turns[-1].role != "assistant":
            turns.append(Turn("assistant"))
        return turns[-1]

    for item in items:
        if isinstance(item, ResultItem):
            turns.append(Turn("tool", _text(item.output), call_id=item.call_id))
        elif isinstance(item, CallItem):
            answer().calls.append(Call(item.call_id, item.name, item.arguments))
        elif isinstance(item, ReasoningItem):
            answer().reasoning += _text(item.content or item.summary)
        elif item.role == "assistant":
            answer().content += _text(item.content)
        elif item.role != "user" and [turn.role for turn in turns[:2]] == ["system"]:
            turns[0].content += "\n\n" + _text(item.content)
        else:
            turns.append(Turn("user" if item.role == "user" else "system", _text(item.content)))
    return turns


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: Annotated[None, only(False)] = None


class NamedTool(Object):
    type: Literal["function"]
    name: ToolName


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "none", "required"]
    tools: Annotated[list[NamedTool], TOOLS] | None = None

    def as_given(self) -> Json | str:
        if self.tools is None:
            return self.mode
        return (self.tools[0] if self.mode == "required" and len(self.tools) == 1 else self).model_dump()


def _as_allowed_tools(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": "allowed_tools", "mode": choice}
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"type": "allowed_tools", "mode": "required", "tools": [choice]}
    return choice


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None

    def format(self) -> Format | None:
        if (self.type == "json_schema") != (self.definition is not None):
            raise Refusal("it goes with the type json_schema, and with no other", "text.format.schema")
        schema = {"type": "object"} if self.definition is None else self.definition
        return None if self.type == "text" else Format("text.format", "json", schema)


class TextOptions(Object):
    format: TextFormat | None = None
    verbosity: Annotated[None, only("medium")] = None


class ReasoningOptions(Object):
    effort: Effort | None = None
    summary: Ignored = None  # the whole of it is given


class StreamOptions(Object):
    include_obfuscation: Ignored = None


class ResponsesBody(Body):
    input: Annotated[list[AnyItem], MANY, Field(min_length=1), BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FunctionTool], TOOLS] = Field(default_factory=list)
    tool_choice: Annotated[AllowedTools, BeforeValidator(_as_allowed_tools)] = Field(
        "auto", validate_default=True
    )
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: Variables = Field(default_factory=dict)
    stream_options: StreamOptions | None = None
    include: Annotated[None, only([], ["reasoning.encrypted_content"])] = None
    truncation: Annotated[None, only("disabled")] = None
    background: Annotated[None, only(False)] = None
    top_logprobs: Annotated[None, only(0)] = None
    client_metadata: Ignored = None

    def query(self) -> Query:
        allowed = self.tool_choice.tools
        chat = Chat(
            _turns(self.instructions, self.input),
            [tool.tool() for tool in self.tools],
            self.tool_choice.mode,
            None if allowed is None else [tool.name for tool in allowed],
            self.parallel_tool_calls,
            thinking(self.reasoning.effort if self.reasoning else None) | scalars(self.chat_template_kwargs),
        )
        wanted = self.text.format.format() if self.text and self.text.format else None
        return self._query(
            chat, "input", wanted, max_tokens=self.max_output_tokens, max_tokens_field="max_output_tokens"
        )


def _content(part: Text | Reasoning) -> Json:
    if isinstance(part, Reasoning):
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


class ResponsesForm(Form[ResponsesBody]):
    prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._kind: type[Text | Reasoning] | None = None  # of the item that is being written
        self._texts: list[str] = []

    def whole(self, choices: list[News]) -> Json:
        for part in choices[0].parts:
            self._output.append(self._item(part, "completed"))
        return self._response()

    def opening(self) -> Iterable[Json]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def events(self, news: News) -> Iterator[Json]:
        for part in news.parts:
            if type(part) is not self._kind:
                yield from self._end_text()
            yield from self._call(part) if isinstance(part, Call) else self._add_text(part)

    def closing(self) -> Iterator[Json]:
        yield from self._end_text()
        response = self._response()
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> Json:
        error = {
            "code": "server_error" if refusal.status >= 500 else "invalid_prompt",
            "message": str(refusal),
        }
        return self._event("failed", response=self._response() | {"status": "failed", "error": error})

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def _item(self, part: Part, status: str) -> Json:
        def head(prefix: str, kind: str) -> Json:
            return {"id": f"{prefix}_{self.request_id}_{len(self._output)}", "type": kind, "status": status}

        if isinstance(part, Call):
            return head("fc", "function_call") | {
                "call_id": part.id,
                "name": part.name,
                "arguments": part.arguments,
            }
        content = {"content": [_content(part)] if part.text else []}
        if isinstance(part, Reasoning):
            return head("rs", "reasoning") | content | {"summary": []}
        return head("msg", "message") | content | {"role": "assistant"}

    def _about(self, item: Json, name: str, /, **fields: object) -> Json:
        where = {"item": item} if name.startswith("output_item") else {"item_id": item["id"]}
        return self._event(name, output_index=len(self._output), **where, **fields)

    def _call(self, call: Call) -> Iterator[Json]:
        item = self._item(call, "completed")
        yield self._about(self._item(call._replace(arguments=""), "in_progress"), "output_item.added")
        yield self._about(item, "function_call_arguments.delta", delta=call.arguments)
        yield self._about(item, "function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._about(item, "output_item.done")
        self._output.append(item)

    def _about_text(self, item: Json, stage: str, **fields: object) -> Json:
        if item["type"] == "reasoning":
            return self._about(item, f"reasoning_text.{stage}", content_index=0, **fields)
        return self._about(item, f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _add_text(self, part: Text | Reasoning) -> Iterator[Json]:
        empty = type(part)("")
        item = self._item(empty, "in_progress")
        if self._kind is None:
            yield self._about(item, "output_item.added")
            yield self._about(item, "content_part.added", content_index=0, part=_content(empty))
        self._kind = type(part)
        self._texts.append(part.text)
        yield self._about_text(item, "delta", delta=part.text)

    def _end_text(self) -> Iterator[Json]:
        if self._kind is None:
            return
        part, self._kind, self._texts = self._kind("".join(self._texts)), None, []
        item = self._item(part, "completed")
        yield self._about_text(item, "done", text=part.text)
        yield self._about(item, "content_part.done", content_index=0, part=_content(part))
        yield self._about(item, "output_item.done")
        self._output.append(item)

    def _response(self) -> Json:
        body, usage, reason = self.body, self.job.usage(), self.job.choices[0].finish_reason
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached or 0, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.job.model,
            "status": {None: "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": list(self._output),
            "usage": counts if reason else None,
            "store": False,
            "tools": [tool.model_dump(exclude={"defer_loading"}) for tool in body.tools],
            "tool_choice": body.tool_choice.as_given(),
        } | body.model_dump(
            include={"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}
        )
