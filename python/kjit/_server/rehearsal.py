"""Tries grammars out, in a process of its own and with less room than the server gives them.

llguidance recurses without a limit, and nothing can stop it once it runs. So a grammar that takes too much
stack, memory or time ends this process, and not the server. The input is pickles: a vocabulary, and then
grammars. Each of those gets a line, with the grammar as llguidance takes it or with what is wrong.
"""

import json
import pickle
import random
import resource
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from llguidance.gbnf_to_lark import any_to_lark

from kjit import _core

T = TypeVar("T")

COMPILE_STACK_BYTES = 4 << 20
_MASK_STACK_BYTES = 1 << 20
_MOST_SECONDS = 2
_MOST_BYTES = 512 << 20
LIMITS = f"{_MOST_SECONDS} s, {_MOST_BYTES >> 20} MiB, or a stack of {COMPILE_STACK_BYTES >> 20} MiB"
PASSED = "\0"

_STEPS = 192


def _with_stack(size: int, work: Callable[[], T]) -> T:
    threading.stack_size(size)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _in_lark(text: str) -> str:
    whole = json.loads(text)
    for grammar in whole["grammars"]:
        if "lark_or_gbnf" in grammar:
            grammar["lark_grammar"] = any_to_lark(grammar.pop("lark_or_gbnf"))
    return json.dumps(whole)


def _walk(first: _core.Matcher, marks: list[int], ends: list[int]) -> None:
    """Random answers, which prefer punctuation so as to see more of the structure."""
    choices, matcher, token = random.Random(0), first.copy(), None
    for _ in range(_STEPS):
        allowed = int.from_bytes(matcher.allowed(token), "little")
        if (some := [mark for mark in marks if allowed >> mark & 1]) and choices.random() < 0.7:
            token = choices.choice(some)
        else:
            start = choices.randrange(allowed.bit_length())
            token = start + (allowed >> start & -(allowed >> start)).bit_length() - 1
        if token in ends:
            matcher, token = first.copy(), None


def main() -> None:
    file, tokens, ends, slices = pickle.load(sys.stdin.buffer)
    library = _core.Llguidance.make(file, tokens, ends, slices)
    marks = [token for token, piece in enumerate(tokens) if piece in (b'"', b"{", b"[", b",")]
    held = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + _MOST_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        text = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        try:
            text = _in_lark(text)
            first = _with_stack(COMPILE_STACK_BYTES, partial(library.compile, text, 1))
            _with_stack(_MASK_STACK_BYTES, partial(_walk, first, marks, ends))
            verdict = PASSED + text
        except Exception as error:  # GBNF's converter raises plain ones
            verdict = str(error).partition("\n")[0].removeprefix(PASSED)
        sys.stdout.buffer.write(verdict.encode(errors="replace") + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
