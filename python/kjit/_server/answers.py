"""OpenAI's forms of an answer. Their long lists are iterators, so that they can be written bit by bit."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kjit._server.choices import Choice, News, Scored

Json = dict[str, Any]

dumps = json.JSONEncoder(default=list).encode


def parts_of(value: Any) -> Iterator[str]:
    """Its JSON, with each element of an iterator as a part of its own."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' * (index > 0)}{dumps(key)}: "
            yield from parts_of(each)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, each in enumerate(value):
            yield ", " * (index > 0)
            yield from parts_of(each) if isinstance(value, list) else [dumps(each)]
        yield "]"
    else:
        yield dumps(value)


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Form(ABC):
    prefix: str
    whole_name: str
    chunk_name: str

    def __init__(self, model: str) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, choices: list[News]) -> Json:
        return self._head | {
            "object": self.whole_name,
            "choices": [self._choice(each, False) for each in choices],
        }

    def chunk(self, *choices: News) -> Json:
        return self._head | {
            "object": self.chunk_name,
            "choices": [self._choice(each, True) for each in choices],
        }

    def _choice(self, news: News, streamed: bool) -> Json:
        scores = news.choice.scores
        return {
            "index": news.choice.index,
            **self._content(news, streamed),
            "logprobs": self._log_probs(partial(scores.read, news.scored)) if scores else None,
            "finish_reason": news.finish_reason,
        }

    @abstractmethod
    def _content(self, news: News, streamed: bool) -> Json: ...

    @abstractmethod
    def _log_probs(self, scored: Callable[[], Iterator[Scored]]) -> Json: ...


class CompletionForm(Form):
    prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def _content(self, news: News, streamed: bool) -> Json:
        return {"text": news.text}

    def _log_probs(self, scored: Callable[[], Iterator[Scored]]) -> Json:
        def by_name(each: Scored) -> dict[str, float]:
            likeliest: dict[str, float] = {}
            for piece, value in each.likeliest:
                likeliest.setdefault(_name(piece), value)  # a byte may have two tokens
            return likeliest | {_name(each.own[0]): each.own[1]}

        return {
            "tokens": (_name(each.own[0]) for each in scored()),
            "token_logprobs": (each.own[1] for each in scored()),
            "top_logprobs": map(by_name, scored()),
            "text_offset": (each.offset for each in scored()),
        }


class ChatForm(Form):
    prefix, whole_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._begun: set[int] = set()

    def _content(self, news: News, streamed: bool) -> Json:
        if news.choice.index in self._begun:
            return {"delta": {"content": news.text}}
        self._begun.add(news.choice.index)
        return {"delta" if streamed else "message": {"role": "assistant", "content": news.text}}

    def _log_probs(self, scored: Callable[[], Iterator[Scored]]) -> Json:
        def entry(piece: bytes, value: float) -> Json:
            return {"token": _name(piece), "logprob": value, "bytes": list(piece)}

        return {
            "content": (
                entry(*each.own) | {"top_logprobs": [entry(*other) for other in each.likeliest]}
                for each in scored()
            )
        }


def usage(prompts: list[list[int]], choices: list[Choice], with_cached: bool) -> Json:
    """A prompt counts once, however many choices it has."""
    given, generated = sum(map(len, prompts)), sum(choice.tokens for choice in choices)
    cached = sum(choice.cached_tokens for choice in choices[:: len(choices) // len(prompts)])
    return {
        "prompt_tokens": given,
        "completion_tokens": generated,
        "total_tokens": given + generated,
        "prompt_tokens_details": {"cached_tokens": cached} if with_cached else {},
    }
