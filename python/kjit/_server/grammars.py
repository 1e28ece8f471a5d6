"""Structured output: from a grammar to a matcher, whose masks llguidance computes with no GIL."""

import asyncio
import pickle
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llguidance import _lib as llguidance_library

from kjit import _core
from kjit._server import Refusal, rehearsal
from kjit._server.constraints import Grammar, escaped

_MOST_KEPT = 64  # grammars that stay compiled
_HEADROOM = 8  # over the limits of a rehearsal


def refusal(reason: str, grammar: Grammar) -> Refusal:
    return Refusal(f"it cannot be followed: {reason.partition(chr(10))[0][:1000]}", grammar.field)


def _deep_thread() -> ThreadPoolExecutor:
    usual = threading.stack_size(_HEADROOM * rehearsal.COMPILE_STACK_BYTES)
    pool = ThreadPoolExecutor(1)
    pool.submit(lambda: None)  # which starts the thread
    threading.stack_size(usual)
    return pool


class Grammars:
    def __init__(self, tokens: list[bytes | None], end_tokens: list[int], marker_starts: str) -> None:
        """A token that is None is no text. Free text ends at one of `marker_starts`."""
        spelt = [piece or b"\xff<[%d]>" % token for token, piece in enumerate(tokens)]
        plain = rf'[^"\\\x00-\x1F\x7F{escaped(marker_starts)}]'
        slices = [plain + count for count in ("{1,4}", "{1,7}", "{1,10}", "{1,14}", "{1,30}", "+")]
        ends = [token for token in end_tokens if token < len(tokens)]
        for token in ends:
            spelt[token] = b"\xff<[%d]>" % token
        self._vocabulary = (Path(llguidance_library.__file__), spelt, ends, slices)
        self._library = _core.Llguidance.make(*self._vocabulary) if ends else None
        self._compiled: OrderedDict[str, _core.Matcher | str] = OrderedDict()  # or why not
        self._rehearser: subprocess.Popen[bytes] | None = None
        self._compiler = _deep_thread()

    async def matcher(self, grammar: Grammar) -> _core.Matcher:
        """At the grammar's start. Requests follow copies of it."""
        if (first := self._compiled.get(grammar.text)) is None:
            first = await asyncio.wrap_future(self._compiler.submit(self._compile, grammar.text))
        self._compiled[grammar.text] = first
        self._compiled.move_to_end(grammar.text)
        if len(self._compiled) > _MOST_KEPT:
            self._compiled.popitem(last=False)
        if isinstance(first, str):
            raise refusal(first, grammar)
        return first

    def _compile(self, text: str) -> _core.Matcher | str:
        if self._library is None:
            return "that needs a model with an end token"
        if known := self._compiled.get(text):  # from a request that came at the same time
            return known
        try:
            return self._library.compile(self._rehearse(text), _HEADROOM)
        except _core.InvalidArgument as error:
            return str(error)

    def _rehearse(self, text: str) -> str:
        messages: list[object] = [text]
        if self._rehearser is None or self._rehearser.poll() is not None:
            self._rehearser = subprocess.Popen(
                [sys.executable, "-m", rehearsal.__name__],
                cwd=Path(_core.__file__).parents[1],  # which Python searches first
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of Ctrl-C's reach; it ends with its input
            )
            messages.insert(0, self._vocabulary)
        assert self._rehearser.stdin and self._rehearser.stdout
        self._rehearser.stdin.write(b"".join(map(pickle.dumps, messages)))
        self._rehearser.stdin.flush()
        verdict = self._rehearser.stdout.readline().decode()
        if not verdict.endswith("\n"):
            self._rehearser.communicate()
            verdict = f"it is too deep or too intricate: compiling it passes the limit of {rehearsal.LIMITS}"
        if not verdict.startswith(rehearsal.PASSED):
            raise _core.InvalidArgument(verdict)
        return verdict.removeprefix(rehearsal.PASSED)
