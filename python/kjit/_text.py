"""A model's tokenizer, and text that is read bit by bit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from kjit._core import InvalidArgument
from kjit._hub import require

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BLOCK = 1 << 16
_MARGIN = 1 << 10  # text further away than this is taken to have no say in a token


def load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return None
    transformers = require("transformers")
    # The class that a folder names would build a tokenizer of its own kind, whatever tokenizer.json says.
    whole = (folder / "tokenizer.json").exists()
    loader = transformers.PreTrainedTokenizerFast if whole else transformers.AutoTokenizer
    return loader.from_pretrained(folder, trust_remote_code=False)


def require_tokenizer(folder: Path, remedy: str = "") -> Any:
    if (tokenizer := load_tokenizer(folder)) is None:
        raise InvalidArgument(f"{str(folder)!r} has no tokenizer{remedy}")
    return tokenizer


def use_chat_template(tokenizer: Any, source: str | None) -> Any:
    """In place of its own. Compiling it now shows a fault before any chat does."""
    if source is not None:
        try:
            tokenizer.apply_chat_template(
                [{"role": "user", "content": "a"}], chat_template=source, tokenize=False
            )
        except Exception as error:  # a template fails in any way
            raise InvalidArgument(f"the chat template cannot render a chat: {error}") from None
        tokenizer.chat_template = source
    return tokenizer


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


def turns() -> Iterator[str]:
    with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as lines:
        while True:
            if lines.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := lines.readline()):
                return
            if line.strip():
                yield line.removesuffix("\n")
