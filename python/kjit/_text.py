"""Text that is read and written bit by bit."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from kjit._core import InvalidArgument

_BLOCK = 1 << 16
_MARGIN = 1 << 10  # text further away than this is taken to have no say in a token
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD = 64  # tokens that end in no whole character


@contextmanager
def opened(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{str(file)!r} is not UTF-8: {error.reason}") from None


def _blocks(file: Path) -> Iterator[str]:
    with opened(file) as text:
        while block := text.read(_BLOCK):
            yield block


def start_tokens(tokenizer: Any) -> list[int]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return list(encoded["input_ids"][: encoded["special_tokens_mask"].index(0)])


def tokens_of_file(tokenizer: Any, file: Path) -> Iterator[list[int]]:
    """The tokens of the whole text, in pieces. A block is tokenised with some of its neighbours' text."""
    text, done = "", 0
    blocks = _blocks(file)
    block = next(blocks, "")
    while block:
        text, block = text + block, next(blocks, "")
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in encoded["offset_mapping"]]
        end = len(text) - _MARGIN if block else len(text) + 1
        if tokens := [
            token for token, start in zip(encoded["input_ids"], starts, strict=True) if done <= start < end
        ]:
            yield tokens
        kept = max((start for start in starts if start <= end - _MARGIN), default=0)
        text, done = text[kept:], end - kept


class Detokenizer:
    """The text that each token adds. It depends on the one before, and a character may take several."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)  # ten times as quick
        decode = backend.decode if backend else partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._text: Callable[[list[int]], str] = partial(decode, skip_special_tokens=True)
        # The end of the prompt, from where a character begins.
        ends = [prompt[-_MOST_HELD - more :] for more in range(4)]
        self._given = next((end for end in ends if not self._text(end).startswith(_BROKEN)), ends[0])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if (not text or text.endswith(_BROKEN)) and len(self._held) < _MOST_HELD:
            return ""
        self._given, self._held = self._held if text else self._given, []
        return text

    def finish(self) -> str:
        text, self._held = self._held_text(), []
        return text

    def _held_text(self) -> str:
        return self._text(self._given + self._held)[len(self._text(self._given)) :]


def turns() -> Iterator[str]:
    with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as lines:
        while True:
            if lines.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := lines.readline()):
                return
            if line.strip():
                yield line.removesuffix("\n")
