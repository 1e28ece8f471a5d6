"""Anthropic's messages."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from kjit._server import Json, Refusal
from kjit._server.answers import Form
from kjit._server.bodies import (
    MANY,
    TOOLS,
    Addressed,
    Body,
    Count,
    Effort,
    Ignored,
    Object,
    Stop,
    ToolName,
    Variables,
    as_parts,
    only,
    scalars,
)
from kjit._server.choices import News
from kjit._server.query import Call, Chat, Format, Part, Query, Reasoning, Text, Tool, Turn, thinking
from kjit._server.vocabulary import Vocabulary

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class Block(Object):
    cache_control: Ignored = None


class TextBlock(Block):
    type: Literal["text"]
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Ignored = None


class CallBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Ignored = None


Texts = Annotated[list[TextBlock], Field(fail_fast=True), as_parts()]


def _text(blocks: Iterable[Block]) -> str:
    return "\n".join([block.text for block in blocks if isinstance(block, TextBlock)])


class ResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field(default_factory=list)
    is_error: bool = False

    def turn(self) -> Turn:
        return Turn("tool", "Error: " * self.is_error + _text(self.content), call_id=self.tool_use_id)


AnyBlock = Annotated[TextBlock | ThinkingBlock | CallBlock | ResultBlock, Field(discriminator="type")]


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], Field(fail_fast=True), as_parts()]

    def turns(self, index: int) -> list[Turn]:
        results = [block.turn() for block in self.content if isinstance(block, ResultBlock)]
        reasoning = "".join([block.thinking for block in self.content if isinstance(block, ThinkingBlock)])
        calls = [
            Call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            for block in self.content
            if isinstance(block, CallBlock)
        ]
        if (results and self.role != "user") or ((calls or reasoning) and self.role != "assistant"):
            raise Refusal(f"the role {self.role} cannot have such a block", f"messages[{index}].content")
        own = Turn(self.role, _text(self.content), reasoning, calls)
        return [*results, own] if own.content or not results else results


class CustomTool(Block):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False
    eager_input_streaming: Ignored = None
    defer_loading: Annotated[None, only(False)] = None


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Ignored = None

    def variables(self) -> Json:
        switches: Json = dict.fromkeys(("enable_thinking", "thinking"), self.type != "disabled")
        return switches | ({"thinking_budget": self.budget_tokens} if self.budget_tokens else {})


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Object):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Addressed):
    """All that its prompt depends on."""

    messages: Annotated[list[Message], MANY, Field(min_length=1)]
    system: Texts = Field(default_factory=list)
    tools: Annotated[list[CustomTool], TOOLS] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Variables = Field(default_factory=dict)
    cache_control: Ignored = None
    context_management: Annotated[None, only({}, {"edits": []}, _KEEP_THINKING)] = None

    def chat(self) -> Chat:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise Refusal("it goes with the type tool, and with no other", "tool_choice.name")
        turns = [Turn("system", _text(self.system))] if self.system else []
        turns += [turn for index, message in enumerate(self.messages) for turn in message.turns(index)]
        variables = thinking(self.output_config.effort) | (self.thinking.variables() if self.thinking else {})
        return Chat(
            turns,
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            [choice.name] if choice.name else None,
            not choice.disable_parallel_tool_use,
            variables | scalars(self.chat_template_kwargs),
            "continue" if turns[-1].role == "assistant" else "answer",
        )

    def answer(self, vocabulary: Vocabulary, max_context: int) -> Json:
        return {"input_tokens": len(vocabulary.encode_chat(self.chat(), "messages", max_context)[0])}


class Metadata(Object):
    user_id: str = ""


class MessagesBody(CountBody, Body):
    max_tokens: Count
    stop_sequences: Stop = Field(default_factory=list)
    metadata: Metadata = Field(default_factory=Metadata)

    def query(self) -> Query:
        given = self.output_config.format
        wanted = Format("output_config.format", "json", given.definition) if given else None
        return self._query(
            self.chat(),
            "messages",
            wanted,
            self.metadata.user_id,
            max_tokens=self.max_tokens,
            max_tokens_field=None,  # it is required, so clients send a large one
            stop=self.stop_sequences,
        )


def error_of(refusal: Refusal) -> Json:
    kind = _ERRORS.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _block(part: Part) -> Json:
    if isinstance(part, Call):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _start_and_delta(part: Part) -> tuple[Json, Json]:
    if isinstance(part, Call):
        return _block(part._replace(arguments="{}")), {
            "type": "input_json_delta",
            "partial_json": part.arguments,
        }
    if isinstance(part, Reasoning):
        return _block(Reasoning("")), {"type": "thinking_delta", "thinking": part.text}
    return _block(Text("")), {"type": "text_delta", "text": part.text}


class MessagesForm(Form[MessagesBody]):
    prefix = "msg_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._index = 0
        self._kind: type[Part] | None = None  # of the block that is being written

    def whole(self, choices: list[News]) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.job.model}
        content = [_block(part) for news in choices for part in news.parts]
        return head | {"content": content, "usage": self._usage()} | self._stop()

    def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self.whole([])}]

    def events(self, news: News) -> Iterator[Json]:
        for part in news.parts:
            start, delta = _start_and_delta(part)
            if type(part) is not self._kind:
                yield from self._end_block()
                yield {"type": "content_block_start", "index": self._index, "content_block": start}
            self._kind = type(part)
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
            if isinstance(part, Call):
                yield from self._end_block()

    def closing(self) -> Iterator[Json]:
        yield from self._end_block()
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, refusal: Refusal) -> Json:
        return error_of(refusal)

    def _end_block(self) -> Iterator[Json]:
        if self._kind is not None:
            yield {"type": "content_block_stop", "index": self._index}
            self._index, self._kind = self._index + 1, None

    def _stop(self) -> Json:
        choice = self.job.choices[0]
        by_string = choice.stop_string and choice.finish_reason == "stop"
        reason = "stop_sequence" if by_string else _STOP_REASONS.get(choice.finish_reason or "")
        if reason == "max_tokens" and len(choice.tokens) < self.body.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string if by_string else None}

    def _usage(self) -> Json:
        usage = self.job.usage()
        counts = {"input_tokens": usage.prompt - (usage.cached or 0), "output_tokens": usage.generated}
        return counts | ({} if usage.cached is None else {"cache_read_input_tokens": usage.cached})
