"""From a reply's tokens to text, up to a stop string."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kjit import _core
from kjit._text import Detokenizer


class Scored(NamedTuple):
    token: int
    offset: int  # of its text, in the choice's
    log_prob: float
    likeliest: list[tuple[int, float]]


@dataclass
class News:
    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None


class Stops:
    """Holds back any text that may yet turn out to begin a stop string."""

    def __init__(self, strings: list[str]) -> None:
        self._strings = strings
        self.held = ""
        self.found = False

    def release(self, more: str) -> str:
        if not self._strings:
            return more
        text = self.held + more
        if places := [place for string in self._strings if (place := text.find(string)) >= 0]:
            self.found, self.held = True, ""
            return text[: min(places)]
        begins_one = (
            at for at in range(len(text)) if any(each.startswith(text[at:]) for each in self._strings)
        )
        end = next(begins_one, len(text))
        self.held = text[end:]
        return text[:end]


class Choice:
    def __init__(self, index: int, reply: _core.Reply, detokenizer: Detokenizer, stops: list[str]) -> None:
        self.index, self.reply = index, reply
        self._detokenizer, self._stops = detokenizer, Stops(stops)
        self._offset = 0
        self.tokens = self.cached_tokens = 0
        self.has_ended = False

    def poll(self) -> News | None:
        """It goes token by token, so the answer does not depend on how many have gathered."""
        tokens, log_probs, finish, self.cached_tokens = self.reply.poll()
        if not tokens and not finish:
            return None
        news = News(self.index)
        for place, token in enumerate(tokens):
            self.tokens += 1
            if finish == "end_token" and place == len(tokens) - 1:
                break
            if log_probs:
                news.scored.append(Scored(token, self._offset, *log_probs[place]))
            text = self._detokenizer.add(token)
            self._offset += len(text)
            news.text += self._stops.release(text)
            if self._stops.found:
                self.reply.cancel()
                break
        if finish and not self._stops.found:
            news.text += self._stops.release(self._detokenizer.finish()) + self._stops.held
        if finish or self._stops.found:
            self.has_ended = True
            news.finish_reason = "stop" if self._stops.found or finish == "end_token" else "length"
        return news
