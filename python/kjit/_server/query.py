"""What any route asks for, and the parts of an answer."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kjit._server import Json, Refusal


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: Json | None
    strict: bool

    def schema(self) -> Json:
        return {"type": "object"} | (self.parameters or {"additionalProperties": False})


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object


Part = Text | Reasoning | Call


@dataclass
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # that a tool's turn answers
    name: str | None = None


@dataclass
class Chat:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None
    parallel_calls: bool = True
    variables: Json = field(default_factory=dict)  # of the chat template
    ending: Literal["answer", "continue", "nothing"] = "answer"  # what comes after the last turn

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise Refusal("two of them have the same name", "tools")
        if unknown := set(self.allowed_tools or ()) - names:
            raise Refusal(f"tools has no {min(unknown)}", "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools():
            raise Refusal("it requires a call, and there is no tool", "tool_choice")

    def callable_tools(self) -> list[Tool]:
        """Each is strict if its calls are to be valid by construction."""
        allowed = {tool.name for tool in self.tools} if self.allowed_tools is None else {*self.allowed_tools}
        return [
            tool._replace(strict=tool.strict or self.tool_choice == "required")
            for tool in self.tools
            if tool.name in allowed and self.tool_choice != "none"
        ]


def thinking(effort: str | None) -> Json:
    """The variables by which chat templates ask for it."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort} | dict.fromkeys(("enable_thinking", "thinking"), effort != "none")


class Format(NamedTuple):
    """Of structured output."""

    field: str
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any


@dataclass
class Query:
    source: list[str | list[int]] | Chat
    source_field: str
    max_tokens: int | None = None
    max_tokens_field: str | None = "max_tokens"  # to blame if it does not fit; with none it is cut to fit
    n: int = 1
    stop: list[str] = field(default_factory=list)
    likeliest: int | None = None  # asks for log-probabilities
    echo: bool = False
    scores_end: bool = False  # an end token has a log-probability too
    format: Format | None = None
    scope: str = ""  # within which prefixes are shared

    draw: dict[str, float] = field(default_factory=dict)
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
