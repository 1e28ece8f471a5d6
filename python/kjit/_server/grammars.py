"""Structured output: from a JSON schema to masks, by llguidance."""

import asyncio
import json
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance

from kjit._server import rehearsal, schemas
from kjit._server.bodies import Refusal

_MOST_KEPT = 64  # schemas that stay compiled
_STACK_BYTES = 8 * rehearsal.COMPILE_STACK_BYTES

# A model that may choose its whitespace can go on writing nothing else. A schema cannot change these.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _refusal(reason: str) -> Refusal:
    return Refusal(f"the schema cannot be followed: {reason.partition(chr(10))[0][:1000]}", "response_format")


class Mask:
    """One reply's way through a grammar. The scheduler calls it before each draw."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher, self._bytes = matcher, 4 * -(-vocabulary // 32)
        self.error: Refusal | None = None

    def __call__(self, latest: int | None) -> bytes:
        if latest is not None:
            self._matcher.consume_token(latest)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.error = _refusal(f"after it had begun, {self._matcher.get_error()}")
            raise self.error
        return bits[: self._bytes]


def _with_unspellable_markers(tokenizer_json: str) -> str:
    """llguidance tokenises the text that a schema forces, and would find markers in it."""
    spec = json.loads(tokenizer_json)
    names = {}
    for added in spec["added_tokens"]:
        if added["special"] or (added["content"].startswith("<") and added["content"].endswith(">")):
            names[added["content"]] = added["content"] = f"<\0{added['id']}>"  # JSON has no bare NUL
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] |= {
            new: model["vocab"].pop(old) for old, new in names.items() if old in model["vocab"]
        }
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            [a, b] for a, b in pairs if a + b not in names and a not in names and b not in names
        ]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return json.dumps(spec | {"post_processor": None})


def _deep_thread() -> ThreadPoolExecutor:
    usual = threading.stack_size(_STACK_BYTES)
    pool = ThreadPoolExecutor(1)
    pool.submit(lambda: None)  # which starts the thread
    threading.stack_size(usual)
    return pool


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        """It takes up to a second, and holds the GIL, so it is made before the server listens."""
        self._vocabulary = vocabulary
        self._tokenizer: llguidance.LLTokenizer | str = (
            "it needs a model with a tokenizer.json and an end token"
        )
        self._compiled: OrderedDict[str, llguidance.LLMatcher | str] = OrderedDict()  # or why not
        self._rehearser: subprocess.Popen[str] | None = None
        self._compiler = _deep_thread()
        self._copying = threading.Lock()
        if end_tokens and hasattr(tokenizer, "backend_tokenizer"):
            self._settings: dict[str, Any] = {
                "tokenizer": _with_unspellable_markers(tokenizer.backend_tokenizer.to_str()),
                "n_vocab": max(vocabulary, len(tokenizer)),
                "eos_token": end_tokens,
            }
            try:
                self._tokenizer = llguidance.LLTokenizer(**self._settings)
            except ValueError as error:
                self._tokenizer = str(error)

    async def masks(self, schema: schemas.Checked, count: int) -> list[Mask]:
        """So many, each for one reply that is to follow the schema."""
        if (first := self._compiled.get(schema)) is None:
            first = await asyncio.wrap_future(self._compiler.submit(self._compile, schema))
        self._compiled[schema] = first
        self._compiled.move_to_end(schema)
        if len(self._compiled) > _MOST_KEPT:
            self._compiled.popitem(last=False)
        if isinstance(first, str):
            raise _refusal(first)
        return await asyncio.to_thread(self._copies, first, count)

    def _copies(self, first: llguidance.LLMatcher, count: int) -> list[Mask]:
        with self._copying:
            return [Mask(first.deep_copy(), self._vocabulary) for _ in range(count)]

    def _compile(self, schema: str) -> llguidance.LLMatcher | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        if known := self._compiled.get(schema):  # from a request that came at the same time
            return known
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_STYLE)
        except ValueError as error:
            return str(error)
        if fault := self._rehearse(grammar):
            return fault
        first = llguidance.LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=rehearsal.limits(headroom=8)
        )
        first.compute_bitmask()
        return first.get_error() or first

    def _rehearse(self, grammar: str) -> str:
        lines = [json.dumps(grammar)]
        if self._rehearser is None or self._rehearser.poll() is not None:
            self._rehearser = subprocess.Popen(
                [sys.executable, rehearsal.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,  # out of Ctrl-C's reach; it ends with its input
            )
            lines.insert(0, json.dumps(self._settings))
        assert self._rehearser.stdin and self._rehearser.stdout
        print(*lines, sep="\n", file=self._rehearser.stdin, flush=True)
        if verdict := self._rehearser.stdout.readline():
            return str(json.loads(verdict))
        self._rehearser.communicate()
        return f"it is too deep or too intricate: compiling it passes the limit of {rehearsal.LIMITS}"
