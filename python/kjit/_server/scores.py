"""Log-probabilities, from the scheduler to an answer."""

import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from kjit._detokenizer import Pieces

_PAIR = struct.Struct("if")
_LEAST_LOG_PROB = -9999.0  # as OpenAI has it, since JSON has no infinity


class Score(NamedTuple):
    token: int
    piece: bytes
    log_prob: float | None  # which a prompt's first token lacks


class Scored(NamedTuple):
    offset: int  # of its text, in the choice's
    own: Score
    likeliest: list[Score]


class Scores:
    """A choice's log-probabilities, packed, since as objects they would take fifty times the memory."""

    def __init__(self, pieces: Pieces, likeliest: int, echoes: bool) -> None:
        self._pieces, self.likeliest, self._unscored = pieces, likeliest, int(echoes)
        self.packed = bytearray()
        self.tokens, self.offsets = array("i"), array("q")
        self.opening = 0  # so many tokens came before any text, or began it

    def read(self, places: range) -> Iterator[Scored]:
        size = _PAIR.size * (1 + self.likeliest)
        for place in places:
            row, opens = place - self._unscored, place < self.opening
            pairs = [*_PAIR.iter_unpack(self.packed[row * size : (row + 1) * size])] if row >= 0 else []
            own = self._score(self.tokens[place], pairs[0][1] if pairs else None, opens)
            others = [self._score(token, value, opens) for token, value in pairs[1:] if token >= 0]
            yield Scored(self.offsets[place], own, others)

    def _score(self, token: int, value: float | None, opens_text: bool) -> Score:
        least = value is not None and not value > _LEAST_LOG_PROB
        return Score(token, self._pieces.of(token, opens_text), _LEAST_LOG_PROB if least else value)
