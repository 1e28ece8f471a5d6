"""Calibration text, as sequences of tokens."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kjit import _text
from kjit._core import InvalidArgument

_LONGEST_LINE = 1 << 24
_FORMS = 'expected {"messages": [...]}, a list of messages, or {"text": "..."}'


def _tokens_of_line(tokenizer: Any, line: str) -> list[int]:
    try:
        entry = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"each line must be a whole JSON value, and this is not: {error.msg} (column {error.colno})"
        ) from None
    if isinstance(entry, dict) and "messages" not in entry and isinstance(entry.get("text"), str):
        return list(tokenizer.encode(entry["text"], verbose=False))
    messages = entry.get("messages") if isinstance(entry, dict) else entry
    if not messages or not isinstance(messages, list):
        raise InvalidArgument(_FORMS)
    if not all(isinstance(each, dict) and "role" in each for each in messages):
        raise InvalidArgument('each message needs a "role"')
    if not tokenizer.chat_template:
        raise InvalidArgument("the model has no chat template")
    tools = entry.get("tools") if isinstance(entry, dict) else None
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _of_lines(tokenizer: Any, file: Path, window: int) -> Iterator[list[int]]:
    with _text.opened(file) as lines:
        for number, line in enumerate(iter(lambda: lines.readline(_LONGEST_LINE), ""), 1):
            try:
                if len(line) == _LONGEST_LINE:
                    raise InvalidArgument(f"it reaches the limit of {_LONGEST_LINE} characters")
                tokens = _tokens_of_line(tokenizer, line) if line.strip() else []
            except Exception as error:  # a template may raise anything
                raise InvalidArgument(f"{str(file)!r}, line {number}: {error}") from None
            yield from (tokens[first : first + window] for first in range(0, len(tokens), window))


def _of_text(tokenizer: Any, file: Path, window: int) -> Iterator[list[int]]:
    start = _text.start_tokens(tokenizer)
    size = max(window - len(start), 1)
    waiting: list[int] = []
    for tokens in _text.tokens_of_file(tokenizer, file):
        waiting += tokens
        whole = len(waiting) // size * size
        yield from (start + waiting[first : first + size] for first in range(0, whole, size))
        del waiting[:whole]
    if waiting:
        yield start + waiting


def read(tokenizer: Any, file: Path, window: int, most: int) -> list[list[int]]:
    """A file's name says whether it has JSON lines. It is read no further than `most` tokens."""
    has_lines = file.suffix.lower() in (".jsonl", ".ndjson", ".json")
    sequences, room = [], most
    for tokens in (_of_lines if has_lines else _of_text)(tokenizer, file, window):
        if room > 0:
            sequences.append(tokens[:room])
        if (room := room - len(tokens)) < 0:
            print(f"kjit: calibration takes the first {most} tokens of {str(file)!r}", file=sys.stderr)
            break
    return sequences
