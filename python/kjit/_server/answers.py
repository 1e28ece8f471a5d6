"""OpenAI's forms of an answer."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from kjit._server.choices import Choice, News, Scored
from kjit._server.vocabulary import Vocabulary

Json = dict[str, Any]


class Form(ABC):
    prefix: str
    whole_name: str
    chunk_name: str

    def __init__(self, model: str, vocabulary: Vocabulary, with_log_probs: bool) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._piece, self._with_log_probs = vocabulary.piece, with_log_probs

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
        return {
            "index": news.index,
            **self._content(news, streamed),
            "logprobs": self._log_probs(news.scored) if self._with_log_probs else None,
            "finish_reason": news.finish_reason,
        }

    def _name(self, token: int) -> str:
        piece = self._piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    @abstractmethod
    def _content(self, news: News, streamed: bool) -> Json: ...

    @abstractmethod
    def _log_probs(self, scored: list[Scored]) -> Json: ...


class CompletionForm(Form):
    prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def _content(self, news: News, streamed: bool) -> Json:
        return {"text": news.text}

    def _log_probs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.log_prob for each in scored],
            "top_logprobs": [
                {self._name(token): value for token, value in [*each.likeliest, (each.token, each.log_prob)]}
                for each in scored
            ],
            "text_offset": [each.offset for each in scored],
        }


class ChatForm(Form):
    prefix, whole_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, vocabulary: Vocabulary, with_log_probs: bool) -> None:
        super().__init__(model, vocabulary, with_log_probs)
        self._begun: set[int] = set()

    def _content(self, news: News, streamed: bool) -> Json:
        if news.index in self._begun:
            return {"delta": {"content": news.text}}
        self._begun.add(news.index)
        return {"delta" if streamed else "message": {"role": "assistant", "content": news.text}}

    def _log_probs(self, scored: list[Scored]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._name(token), "logprob": value, "bytes": list(self._piece(token))}

        return {
            "content": [
                entry(each.token, each.log_prob)
                | {"top_logprobs": [entry(*other) for other in each.likeliest]}
                for each in scored
            ]
        }


def usage(prompts: list[list[int]], choices: list[Choice]) -> Json:
    """A prompt counts once, however many choices it has."""
    given, generated = sum(map(len, prompts)), sum(choice.tokens for choice in choices)
    cached = sum(choice.cached_tokens for choice in choices[:: len(choices) // len(prompts)])
    return {
        "prompt_tokens": given,
        "completion_tokens": generated,
        "total_tokens": given + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
