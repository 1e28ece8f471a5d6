"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kjit._server import Json, Refusal
from kjit._server.bodies import (
    MANY,
    TOOLS,
    Addressed,
    Count,
    Effort,
    Ignored,
    Likeliest,
    Object,
    ToolName,
    Variables,
    as_parts,
    only,
    scalars,
)
from kjit._server.choices import News
from kjit._server.query import Call, Chat, Query, Reasoning, Tool, Turn, thinking
from kjit._server.routes.completions import ChoicesBody, ChoicesForm
from kjit._server.scores import Score, Scored


class TextPart(Object):
    type: Literal["text"]
    text: str
    annotations: Ignored = None
    cache_control: Ignored = None
    id: Ignored = None


class CalledFunction(Object):
    name: str
    arguments: str = ""
    parsed_arguments: Ignored = None


class ToolCall(Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Ignored = None


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True), as_parts()] | None = None
    name: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: str | None = None
    annotations: Ignored = None
    parsed: Ignored = None
    provider_specific_fields: Ignored = None
    cache_control: Ignored = None

    def turn(self, index: int) -> Turn:
        if self.content is None and self.role != "assistant":
            raise Refusal("Field required", f"messages[{index}].content")
        if self.tool_calls and self.role != "assistant":
            raise Refusal("only the assistant makes calls", f"messages[{index}].tool_calls")
        return Turn(
            "system" if self.role == "developer" else self.role,
            "\n".join([part.text for part in self.content or ()]),
            self.reasoning or self.reasoning_content,
            [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            (self.tool_call_id or "") if self.role == "tool" else None,
            self.name,
        )


class Function(Object):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Object):
    type: Literal["function"]
    function: Function
    cache_control: Ignored = None


class AllowedTools(Object):
    mode: Literal["auto", "none", "required"]
    tools: Annotated[list[FunctionTool], TOOLS] | None = None


class ToolChoice(Object):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _as_allowed_tools(choice: Any) -> Any:
    """Every other choice is a case of that one."""
    if isinstance(choice, str):
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice}}
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [choice]}}
    return choice


class Conversation(Addressed):
    """All that its prompt depends on."""

    messages: Annotated[list[Message], MANY, Field(min_length=1)]
    tools: Annotated[list[FunctionTool], TOOLS] = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Variables = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: Annotated[None, only(False)] = None

    def chat(self, **calls: Any) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise Refusal("it cannot go with add_generation_prompt", "continue_final_message")
        ending: Literal["answer", "nothing"] = "nothing" if self.add_generation_prompt is False else "answer"
        return Chat(
            [message.turn(index) for index, message in enumerate(self.messages)],
            [tool.function.tool() for tool in self.tools],
            variables=thinking(self.reasoning_effort) | scalars(self.chat_template_kwargs),
            ending="continue" if self.continue_final_message else ending,
            **calls,
        )


class ChatBody(Conversation, ChoicesBody):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_allowed_tools)] | None = None
    parallel_tool_calls: bool = True
    modalities: Annotated[None, only(["text"])] = None
    verbosity: Annotated[None, only("medium")] = None
    echo: Annotated[None, only(False)] = None

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("it needs logprobs to be true", "top_logprobs")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise Refusal("it differs from max_completion_tokens", "max_tokens")
        mode, tools = "auto", None
        if self.tool_choice:
            mode, tools = self.tool_choice.allowed_tools.mode, self.tool_choice.allowed_tools.tools
        allowed = None if tools is None else [tool.function.name for tool in tools]
        return self._choices(
            self.chat(tool_choice=mode, allowed_tools=allowed, parallel_calls=self.parallel_tool_calls),
            "messages",
            max_tokens=self.max_completion_tokens or self.max_tokens,
            max_tokens_field="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            likeliest=self.top_logprobs if self.logprobs else None,
        )


class ChatForm(ChoicesForm[ChatBody]):
    prefix, whole_name, chunk_name = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls: Counter[int] = Counter()

    def whole(self, choices: list[News]) -> Json:
        prompt = {"prompt_token_ids": iter(choices[0].choice.prompt)} if self.body.return_token_ids else {}
        return super().whole(choices) | prompt

    def _content(self, news: News, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = news.text()
        if reasoning := news.text(Reasoning):
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := news.calls():
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call(call, news.choice.index) for call in calls]
        return {"delta" if self.body.stream else "message": message}

    def _call(self, call: Call, choice: int) -> Json:
        self._calls[choice] += 1
        written = {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        return written | ({"index": self._calls[choice] - 1} if self.body.stream else {})

    def _log_probs(self, scored: Callable[[], Iterator[Scored]]) -> Json:
        def entry(score: Score) -> Json:
            return {"token": self._name(score), "logprob": score.log_prob, "bytes": list(score.piece)}

        return {
            "content": (
                entry(each.own) | {"top_logprobs": [*map(entry, each.likeliest)]} for each in scored()
            )
        }
