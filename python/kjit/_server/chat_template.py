"""A model's chat template: what it can show of tools, and the dialect in which it writes calls.

Both are found by rendering a chat with a call. What a template cannot show is written into the messages.
"""

import hashlib
import inspect
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kjit import _core
from kjit._chat import ChatEncoder
from kjit._server import Json, Refusal
from kjit._server.bodies import arguments_of
from kjit._server.dialects import DIALECTS, HERMES, THINKING, Dialect, Spelling
from kjit._server.query import Call, Chat, Tool, Turn
from kjit._server.reader import CALLS, Template

_TOOL = Tool("probe_name", "probe_description", {"properties": {"key": {"type": "string"}}}, False)
_CALL = Call("probe_call_id", _TOOL.name, '{"key": "probe_value"}')
_ASKED = [Turn("user", "probe_question"), Turn("assistant", calls=[_CALL])]
_RESULT = Turn("tool", "probe_result", call_id=_CALL.id)

_HOW_TO_CALL = (
    "You can call these tools:\n{}\n\nTo call one, write this, with a JSON object as arguments:\n{}"
)


class _Manner(NamedTuple):
    """Templates differ in the form in which they take a call."""

    ids: str = "given"  # or "short", or "named", which stand for the calls' names
    arguments_as_text: bool = False
    calls_alone: bool = False  # it drops the calls of a message that has any content
    one_text: bool = False  # it refuses a message with calls that has both reasoning and content


def _definition(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _messages(turns: list[Turn], manner: _Manner) -> list[Json]:
    def id_of(given: str) -> str:
        if manner.ids == "named":
            return named.get(given, given)
        return hashlib.sha256(given.encode()).hexdigest()[:9] if manner.ids == "short" else given

    def written(call: Call) -> Json:
        values = next(arguments)
        text = json.dumps(values, ensure_ascii=False) if manner.arguments_as_text else values
        return {"id": id_of(call.id), "type": "function", "function": {"name": call.name, "arguments": text}}

    calls = [call for turn in turns for call in turn.calls]
    arguments, names = iter(arguments_of(calls)), {call.id: call.name for call in calls}
    messages, numbers, named = [], itertools.count(), dict[str, str]()
    for turn in turns:
        named |= {call.id: f"functions.{call.name}:{next(numbers)}" for call in turn.calls}
        message: Json = {"role": turn.role, "content": turn.content}
        if name := turn.name or names.get(turn.call_id or ""):
            message["name"] = name
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
        if turn.calls:
            message["tool_calls"] = [*map(written, turn.calls)]
            message["content"] = None if manner.calls_alone else turn.content
            if manner.one_text and turn.reasoning:
                message["content"] = ""
        if turn.call_id is not None:
            message["tool_call_id"] = id_of(turn.call_id)
        messages.append(message)
    return messages


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """With each call in a turn of its own, which its result follows."""
    apart: list[Turn] = []
    waiting: dict[str | None, Call] = {}
    for turn in turns:
        if turn.role != "tool":
            apart += [Turn("assistant", calls=[call]) for call in waiting.values()]
            waiting = {call.id: call for call in turn.calls[1:]}
        elif call := waiting.pop(turn.call_id, None):
            apart.append(Turn("assistant", calls=[call]))
        apart.append(replace(turn, calls=turn.calls[:1]))
    return apart + [Turn("assistant", calls=[call]) for call in waiting.values()]


def _sign_of(dialect: Dialect) -> str:
    spelling = dialect.spelling
    assert spelling
    return dialect.sign or spelling.first + _TOOL.name + spelling.middle + (
        spelling.tags.opening if spelling.tags else ""
    )


def _without_spaces(text: str) -> str:
    return "".join(text.split())


class ChatTemplate:
    def __init__(self, tokenizer: Any, allow_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self"}
        self._reserved |= {"messages", "conversations", *tokenizer.special_tokens_map}
        self._manner, asked = self._probe_calls()
        answered = self._probe([*_ASKED, _RESULT], self._manner)
        self._shows_tools = "probe_description" in self._probe(_ASKED[:1], self._manner)
        self._shows_calls = bool(asked)
        self._shows_results = self._shows_calls and _RESULT.content in answered
        added = {token: each.content for token, each in tokenizer.added_tokens_decoder.items()}
        source = str(tokenizer.chat_template)
        self._own: Json | None = getattr(tokenizer, "response_template", None)
        self.dialect = self._dialect(asked or answered)
        self.thinking = (
            (self.dialect and self.dialect.thinking)
            or next((each for each in THINKING if each.close in source), None)
            or next((each for each in THINKING if each.close in added.values()), None)
        )
        as_json = self.dialect.as_json if self.dialect else str
        response = self._own or self._response_template()
        try:
            self._templates = [Template(response, with_calls, as_json) for with_calls in (False, True)]
        except (ValueError, TypeError, AttributeError) as error:
            raise _core.InvalidArgument(f"tokenizer_config.json: response_template: {error}") from None
        patterns = json.dumps(response["fields"], ensure_ascii=False).replace("\\", "")
        self.markers = {token for token, text in added.items() if text in patterns}

        self._encoder = self._encoder_of_results = ChatEncoder(tokenizer, allow_special_tokens)
        marks = [text for text in added.values() if answered.count(text) > asked.count(text)]
        if self._shows_results and (marks := [each for each in marks if not each.endswith("think>")]):
            self._encoder_of_results = ChatEncoder(tokenizer, allow_special_tokens, marks)

    def _probe(self, turns: list[Turn], manner: _Manner) -> str:
        try:
            tools = [_definition(_TOOL)]
            return str(self._tokenizer.apply_chat_template(_messages(turns, manner), tools, tokenize=False))
        except Exception:  # a template may refuse it in any way
            return ""

    def _probe_calls(self) -> tuple[_Manner, str]:
        ways = itertools.product(("given", "short", "named"), (False, True), (False, True))
        for manner in itertools.starmap(_Manner, ways):
            text = self._probe(_ASKED, manner)
            # Python writes a dict with single quotes.
            if (
                "probe_value" in text
                and "'key'" not in text
                and _TOOL.name in text.partition(_ASKED[0].content)[2]
            ):
                wordy = [_ASKED[0], Turn("assistant", "probe_text", "probe_thought", [_CALL])]
                return manner._replace(one_text=not self._probe(wordy, manner)), text
        return _Manner(), ""

    def _dialect(self, probed: str) -> Dialect | None:
        text = _without_spaces(re.sub(r"\[CALL_ID\]\w+", "", probed))
        known = [each for each in DIALECTS if _without_spaces(_sign_of(each)) in text]
        if known and known[0].thinking:
            self._own = None  # the stock ones of these dialects lose calls
        if self._own and CALLS in self._own.get("fields", {}):
            spelling = known[0].spelling if known else self._own_spelling(probed)
            return Dialect("its own", self._own["fields"][CALLS], spelling)
        if self._own:
            return None
        return known[0] if known else None if self._shows_calls else HERMES

    def _own_spelling(self, probed: str) -> Spelling | None:
        """Where a marker begins a call, its arguments are JSON, and another marker ends it."""
        markers = "|".join(re.escape(each.content) for each in self._tokenizer.added_tokens_decoder.values())
        marker = f"{markers}|<[^<>]+>"
        plain = f"(?:(?!{marker}).)*"
        pattern = (
            f"(({marker}){plain}){_TOOL.name}(.{{1,40}}?){re.escape(_CALL.arguments)}({plain}(?:{marker}))"
        )
        found = re.search(pattern, probed[probed.rfind(_ASKED[0].content) :], re.DOTALL)
        if found is None or _CALL.id in found[0]:
            return None
        first, trigger, middle, last = found.groups()
        if last.endswith(self._tokenizer.eos_token or "\0"):
            return Spelling(first, middle, None, last.removesuffix(self._tokenizer.eos_token), trigger)
        return Spelling(first, middle, last + first, last, trigger)

    def _response_template(self) -> Json:
        fields: Json = {"content": {}}
        if self.thinking:
            opening = rf"\A\s*{re.escape(self.thinking.open)}"
            fields["reasoning"] = {"open_pattern": opening, "close": self.thinking.close}
        if self.dialect:
            fields |= {CALLS: self.dialect.calls} | (self.dialect.regions or {})
        return {"start_anchor": "\0", "fields": fields}

    def reads(self, chat: Chat) -> Template | None:
        """The answer, unless that is only text."""
        with_calls = bool(chat.callable_tools())
        return self._templates[with_calls] if with_calls or self.thinking or self._own else None

    def begun(self, chat: Chat, prompt: str) -> str:
        """What the prompt has of the answer."""
        if self._own:
            rest: str = self._templates[0].whole.truncate_past_last_anchor(prompt)
            return "" if rest == prompt else rest
        if chat.ending == "continue":
            last = chat.turns[-1].content
            opens = self.thinking and last.lstrip().startswith(self.thinking.open)
            return last if opens and self.thinking and self.thinking.close not in last else ""
        return self.thinking.open if self.thinking and prompt.rstrip().endswith(self.thinking.open) else ""

    def may_think(self, chat: Chat, prompt: str) -> bool:
        """Whether reasoning can still begin."""
        is_off = chat.ending == "continue" or chat.variables.get("enable_thinking") is False
        return self.thinking is not None and not is_off and not prompt.rstrip().endswith(self.thinking.close)

    def encode(self, chat: Chat, admit: Callable[[str], None]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise Refusal("this model has no chat template; use /v1/completions")
        if reserved := self._reserved & chat.variables.keys():
            raise Refusal("this option is not served", f"chat_template_kwargs.{min(reserved)}")
        if self.dialect is None and chat.callable_tools():
            raise Refusal("this model writes calls in a dialect that kjit cannot read", "tools")
        has_results = any(turn.role == "tool" for turn in chat.turns)
        encode = partial(
            (self._encoder_of_results if has_results else self._encoder).encode, **chat.variables
        )
        messages = _messages(self._shown(chat), self._manner)
        try:
            return encode(
                messages,
                admit,
                tools=[*map(_definition, chat.tools)] if chat.tools and self._shows_tools else None,
                add_generation_prompt=chat.ending == "answer",
                continue_final_message=chat.ending == "continue",
            )
        except (Refusal, MemoryError):
            raise
        except _core.InvalidArgument as error:
            raise Refusal(str(error)) from None
        except Exception as error:  # on a schema that it does not expect, a template fails in any way
            raise Refusal(f"the model's chat template refuses them: {error!s:.1000}") from None

    def _shown(self, chat: Chat) -> list[Turn]:
        """With all that the template would drop written as text."""
        spelling = (self.dialect and self.dialect.spelling) or HERMES.spelling
        assert spelling
        turns: list[Turn] = []
        given = chat.turns if spelling.between else _one_call_each(chat.turns)
        for is_result, run in itertools.groupby(given, lambda turn: turn.role == "tool"):
            if is_result and not self._shows_results:
                results = (f"<tool_response>\n{turn.content}\n</tool_response>" for turn in run)
                turns.append(Turn("user", "\n".join(results)))
                continue
            first, *rest = run
            if turns and turns[-1].role == first.role == "user":  # a template may want the roles to alternate
                first = Turn("user", f"{turns.pop().content}\n\n{first.content}")
            turns += [first, *rest]
        for index, turn in enumerate(turns):
            if turn.calls and not self._shows_calls:
                named = zip(turn.calls, arguments_of(turn.calls), strict=True)
                calls = spelling.of(
                    [(call.name, json.dumps(values, ensure_ascii=False)) for call, values in named]
                )
                turns[index] = Turn(turn.role, "\n".join(filter(None, [turn.content, calls])), turn.reasoning)
        if chat.tools and not self._shows_tools:
            listed = "\n".join(json.dumps(_definition(tool), ensure_ascii=False) for tool in chat.tools)
            example = spelling.of([("NAME", "ARGUMENTS")])
            text = _HOW_TO_CALL.format(listed, example)
            system = [turns.pop(0).content] if turns[0].role == "system" else []
            turns.insert(0, Turn("system", "\n\n".join([*system, text])))
        return turns
