"""From tokens to text, one at a time."""

import codecs
import re
from collections.abc import Container
from functools import cache, partial
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"

# A byte-level tokenizer names the bytes that do not print by the characters from 256 on.
_PRINTED = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)))
}


class Pieces:
    """The bytes of each token, which may be part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)  # ten times as quick
        decode = backend.decode if backend else partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode = partial(decode, skip_special_tokens=False)
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self.special: dict[int, str] = {
            token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        self.of = cache(self._of)

    def _of(self, token: int, opens_text: bool = False) -> bytes:
        """Some tokenizers put a space before a text, and drop it from the token that `opens_text`."""
        lead = [] if opens_text else self._lead
        return self._bytes(token, self._decode([*lead, token])[len(self._decode(lead)) :])

    def first(self, count: int) -> list[bytes]:
        """Of all tokens below `count`, each within a text."""
        lead, known = len(self._decode(self._lead)), range(min(count, len(self._tokenizer)))
        pieces = [self._bytes(token, self._decode([*self._lead, token])[lead:]) for token in known]
        return pieces + [b""] * (count - len(pieces))

    def _bytes(self, token: int, text: str) -> bytes:
        if _BROKEN not in text:
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(token)
        if match := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(match[1])
        return bytes(map(_BYTES.__getitem__, name)) if set(name) <= _BYTES.keys() else text.encode()


class Detokenizer:
    """The text that each token adds to a prompt, which is empty for a chat. A `hidden` one adds none."""

    def __init__(self, pieces: Pieces, prompt: list[int]) -> None:
        self._pieces = pieces
        self.hidden: Container[int] = pieces.special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.opens_text = all(token in pieces.special for token in prompt)
        self.length = 0
        for token in prompt[-3:]:  # which may end within a character
            self._decoder.decode(pieces.of(token))

    def offset_of(self, token: int) -> int:
        """Of the character in which it would begin, if it came next."""
        unfinished = self._decoder.getstate()[0]
        if not unfinished or token in self.hidden:
            return self.length
        trial = codecs.getincrementaldecoder("utf-8")("replace")
        text = trial.decode(unfinished + self._pieces.of(token)[:1])
        return self.length + len(text) - (bool(text) and not trial.getstate()[0])

    def add(self, token: int) -> str:
        if token in self.hidden:
            return ""
        text = self._decoder.decode(self._pieces.of(token, self.opens_text))
        self.opens_text = False
        self.length += len(text)
        return text

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
