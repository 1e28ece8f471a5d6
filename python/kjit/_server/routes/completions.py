"""OpenAI's completions, and what its chat completions share with them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from kjit._server import Json, Refusal
from kjit._server.answers import Form, error_of
from kjit._server.bodies import Body, Ignored, Integer, Likeliest, Natural, Object, Stop, only
from kjit._server.choices import News
from kjit._server.query import Chat, Format, Query
from kjit._server.scores import Score, Scored

MOST_PROMPTS = 1024


def _prompts(value: Any) -> list[str | list[int]]:
    def is_one(each: Any) -> bool:
        return bool(each) and (isinstance(each, str) or are_tokens(each))

    if is_one(value):
        return [value]
    if isinstance(value, list) and 0 < len(value) <= MOST_PROMPTS and all(map(is_one, value)):
        return value
    raise ValueError(f"expected some text, some token ids, or a list of up to {MOST_PROMPTS} of either")


def are_tokens(value: Any) -> bool:
    # A loop in Python would make other requests wait for the GIL at each of their system calls.
    return (
        isinstance(value, list) and set(map(type, value)) == {int} and 0 <= min(value) <= max(value) < 1 << 31
    )


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Ignored = None


class JsonSchema(Object):
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None  # every schema is followed strictly
    definition: Json = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def format(self) -> Format | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal(
                "it goes with the type json_schema, and with no other", "response_format.json_schema"
            )
        schema = self.json_schema.definition if self.json_schema else {"type": "object"}
        return None if self.type == "text" else Format("response_format", "json", schema)


class ChoicesBody(Body):
    n: Annotated[Integer, Field(ge=1, le=128)] = 1
    stop: Stop = Field(default_factory=list)
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _choices(
        self, source: list[str | list[int]] | Chat, field: str, echo: bool = False, **own: Any
    ) -> Query:
        if self.stream_options and not self.stream:
            raise Refusal("it needs stream to be true", "stream_options")
        wanted = self.response_format.format() if self.response_format else None
        # A harness takes the last score after an echo for the generated token's, and drops it.
        scores_end = echo or self.return_token_ids
        return self._query(
            source, field, wanted, n=self.n, stop=self.stop, echo=echo, scores_end=scores_end, **own
        )


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[str | list[int]], pydantic.PlainValidator(_prompts)]
    max_tokens: Natural | None = None
    logprobs: Likeliest | None = None
    echo: bool = False
    best_of: Annotated[None, only(1)] = None
    suffix: Annotated[None, only("")] = None
    add_special_tokens: Annotated[None, only(True)] = None

    def query(self) -> Query:
        return self._choices(
            self.prompt, "prompt", self.echo, max_tokens=self.max_tokens, likeliest=self.logprobs
        )


Asked = TypeVar("Asked", bound=ChoicesBody)


class ChoicesForm(Form[Asked]):
    whole_name: str
    chunk_name: str
    after_events = b"data: [DONE]\n\n"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._head = {"id": self.id, "created": self.created, "model": self.job.model}
        self._begun: set[int] = set()

    def whole(self, choices: list[News]) -> Json:
        return self._of(self.whole_name, choices) | self._usage()

    def events(self, news: News) -> Iterable[Json]:
        options = self.body.stream_options
        chunk = self._of(self.chunk_name, [news])
        return [chunk | self._usage() if options and options.continuous_usage_stats else chunk]

    def closing(self) -> Iterable[Json]:
        options = self.body.stream_options
        return [self._of(self.chunk_name, []) | self._usage()] if options and options.include_usage else []

    def failure(self, refusal: Refusal) -> Json:
        return error_of(refusal)

    def _of(self, name: str, choices: list[News]) -> Json:
        return self._head | {"object": name, "choices": [*map(self._choice, choices)]}

    def _choice(self, news: News) -> Json:
        choice, is_first = news.choice, news.choice.index not in self._begun
        self._begun.add(choice.index)
        answer = {"index": choice.index, **self._content(news, is_first)}
        if self.body.return_token_ids:
            answer["token_ids"] = iter(choice.tokens[news.tokens.start : news.tokens.stop])
            answer |= {"prompt_token_ids": iter(choice.prompt)} if is_first else {}
        return answer | {
            "logprobs": self._log_probs(partial(choice.scores.read, news.scored)) if choice.scores else None,
            "finish_reason": news.finish_reason,
        }

    def _usage(self) -> Json:
        usage = self.job.usage()
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {} if usage.cached is None else {"cached_tokens": usage.cached},
        }
        details = (
            {"completion_tokens_details": {"reasoning_tokens": usage.reasoning}} if usage.reasoning else {}
        )
        return {"usage": counts | details}

    def _name(self, score: Score) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{score.token}"
        try:
            return score.piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.piece)

    @abstractmethod
    def _content(self, news: News, is_first: bool) -> Json: ...

    @abstractmethod
    def _log_probs(self, scored: Callable[[], Iterator[Scored]]) -> Json: ...


class CompletionForm(ChoicesForm[CompletionBody]):
    prefix, whole_name, chunk_name = "cmpl-", "text_completion", "text_completion"

    def _content(self, news: News, is_first: bool) -> Json:
        return {"text": news.text()}

    def _log_probs(self, scored: Callable[[], Iterator[Scored]]) -> Json:
        def by_name(each: Scored) -> Json | None:
            likeliest: Json = {}
            for score in [*each.likeliest, each.own]:
                likeliest.setdefault(self._name(score), score.log_prob)  # a byte may have two tokens
            return None if each.own.log_prob is None else likeliest

        return {
            "tokens": (self._name(each.own) for each in scored()),
            "token_logprobs": (each.own.log_prob for each in scored()),
            "top_logprobs": map(by_name, scored()),
            "text_offset": (each.offset for each in scored()),
        }
