"""From a reply's tokens to the parts of an answer, up to a stop string."""

import bisect
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from kjit import _core
from kjit._detokenizer import Detokenizer, Pieces
from kjit._server.query import Call, Part, Query, Reasoning, Text
from kjit._server.reader import Reader
from kjit._server.scores import Scores
from kjit._server.stops import Stops, StopStrings

_MOST_AT_ONCE = 32  # tokens


@dataclass
class News:
    choice: "Choice"
    parts: list[Part] = field(default_factory=list)
    tokens: range = range(0)  # of the choice's
    scored: range = range(0)  # of the choice's scores
    finish_reason: str | None = None

    def text(self, kind: type[Text | Reasoning] = Text) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, kind)])

    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]


def joined(parts: Iterable[Part]) -> list[Part]:
    """With neighbouring texts of a kind as one."""
    whole: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is Call:
            whole += run
        elif text := "".join([part[0] for part in run]):
            whole.append((Text if kind is Text else Reasoning)(text))
    return whole


class Decoding(NamedTuple):
    """How the tokens of a job's choices become text."""

    pieces: Pieces
    hidden: dict[int, str]
    stop: StopStrings
    added: int  # so many of a prompt's first tokens are the tokenizer's own


class Choice:
    def __init__(
        self,
        index: int,
        query: Query,
        prompt: list[int],
        reply: _core.Reply | None,
        decoding: Decoding,
        reader: Reader | None = None,
    ) -> None:
        """With no reply, it is to have no tokens."""
        self.index, self.prompt = index, prompt
        self._query, self._reply, self._decoding, self._reader = query, reply, decoding, reader
        continues = isinstance(query.source, list) and not query.echo
        continues |= not isinstance(query.source, list) and query.source.ending == "continue"
        self._detokenizer = Detokenizer(decoding.pieces, prompt if continues else [])
        self._detokenizer.hidden = decoding.hidden
        self._detokenizer.opens_text &= query.format is None  # a grammar has seen any first space
        self._stops = Stops(decoding.stop)
        self.scores = (
            None if query.likeliest is None else Scores(decoding.pieces, query.likeliest, query.echo)
        )
        self._echoed = 0 if query.echo else len(prompt)
        self._unread: deque[int] = deque()
        self._finish = None if reply else "max_tokens"
        self._error: BaseException | None = None
        self._released = self._released_scores = 0
        self.tokens = array("i")
        self.cached_tokens = self.reasoning_tokens = 0
        self.queued_seconds = 0.0
        self.finish_reason: str | None = None

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def cancel(self) -> None:
        if self._reply:
            self._reply.cancel()

    def has_unread(self) -> bool:
        return bool(self._unread or self._error or self._finish) and not self.finish_reason

    def _fetch(self) -> None:
        """All that has come, since the scheduler will not ring for it again. An error follows its tokens."""
        tokens = None
        while self._reply and not self._finish and not self._error and tokens != []:
            try:
                part = self._reply.poll_packed(self.scores.likeliest if self.scores else 0)
            except _core.Error as error:
                self._error = error
                return
            tokens, packed, self._finish, self.cached_tokens, self.queued_seconds = part
            if self._finish == "cancelled":
                self._finish, self._error = None, _core.Error("the scheduler was closed")
            if self.scores:
                self.scores.packed += packed
            if self._query.max_tokens != 0:  # or it was drawn only to score the prompt
                self._unread += tokens
            elif self._finish:
                self._finish = "max_tokens"

    def poll(self) -> News | None:
        """It goes token by token, so the answer does not depend on how many have gathered."""
        self._fetch()
        if not self._unread and self._error:
            raise self._error
        if not self._unread and not self._finish:
            return None
        first = len(self.tokens)
        parts = self._echo() if self._echoed < len(self.prompt) else self._answer()
        return News(
            self, joined(parts), range(first, len(self.tokens)), self._release_scores(), self.finish_reason
        )

    def _echo(self) -> list[Part]:
        text, end = "", min(self._echoed + 8 * _MOST_AT_ONCE, len(self.prompt))
        for place in range(self._echoed, end):
            self._detokenizer.hidden = self._decoding.hidden if place < self._decoding.added else ()
            self._note(self.prompt[place])
            text += self._detokenizer.add(self.prompt[place])
        self._echoed, self._detokenizer.hidden = end, self._decoding.hidden
        self._released += len(text)
        return [Text(text)]

    def _answer(self) -> list[Part]:
        parts: list[Part] = []
        for _ in range(min(len(self._unread), _MOST_AT_ONCE)):
            was_reasoning = self._is_reasoning()
            parts += self._parts_of(self._read(self._unread.popleft()))
            self.reasoning_tokens += was_reasoning or self._is_reasoning()
            if self._stops.found or (self._reader and self._reader.is_done):
                self.cancel()
                return parts + self._end("stop", None)
        if self._unread or not self._finish:
            return parts
        parts += self._parts_of(self._stops.release(self._detokenizer.finish()))
        if self._stops.found or self._finish != "end_token":
            return parts + self._end("stop" if self._stops.found else "length", None)
        return parts + self._end("stop", self._decoding.pieces.special.get(self.tokens[-1]))

    def _is_reasoning(self) -> bool:
        return self._reader is not None and self._reader.is_reasoning

    def _read(self, token: int) -> str:
        self.tokens.append(token)
        is_end = self._finish == "end_token" and not self._unread
        if not is_end or self._query.scores_end:
            self._note(token)
        text = "" if is_end else self._detokenizer.add(token)
        return (
            text if is_end or len(self.tokens) <= self._query.min_tokens else self._stops.release(text, token)
        )

    def _note(self, token: int) -> None:
        if self.scores:
            self.scores.tokens.append(token)
            self.scores.offsets.append(self._detokenizer.offset_of(token))
            self.scores.opening += self._detokenizer.opens_text

    def _parts_of(self, text: str) -> list[Part]:
        self._released += len(text)
        return self._reader.read(text) if self._reader and text else [Text(text)]

    def _end(self, reason: str, end_token: str | None) -> list[Part]:
        parts = self._reader.finish(end_token) if self._reader else []
        self.finish_reason = (
            "tool_calls" if reason == "stop" and self._reader and self._reader.calls else reason
        )
        return parts

    def _release_scores(self) -> range:
        """Those of tokens that begin in a stop string go with it, unless each token is to have its own."""
        if not self.scores:
            return range(0)
        holds = (
            self._query.stop and not self._query.scores_end and (self._stops.found or not self.finish_reason)
        )
        first = self._released_scores
        offsets = self.scores.offsets
        self._released_scores = bisect.bisect_left(offsets, self._released) if holds else len(offsets)
        return range(first, self._released_scores)
