"""Tries grammars out, in a process of its own and with less room than the server gives them.

llguidance recurses without a limit, and nothing can stop it once it runs. So a grammar that takes too much
stack, memory or time ends this process, and not the server. The first line of input has the tokenizer's
settings. Each later one has a grammar, and gets a line with what is wrong with it, if anything.
"""

import json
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

import llguidance

T = TypeVar("T")

COMPILE_STACK_BYTES = 4 << 20
_MASK_STACK_BYTES = 1 << 20
_MOST_SECONDS = 2
_MOST_BYTES = 512 << 20
LIMITS = f"{_MOST_SECONDS} s, {_MOST_BYTES >> 20} MiB, or a stack of {COMPILE_STACK_BYTES >> 20} MiB"

_STEPS = 96
_ALLOWED = 200  # in a logit bias


def limits(headroom: int = 1) -> llguidance.LLParserLimits:
    """On the work of one mask, for which every request waits."""
    return llguidance.LLParserLimits(
        max_items_in_row=5_000 * headroom,
        step_max_items=50_000 * headroom,
        step_lexer_fuel=200_000 * headroom,
        max_lexer_states=10_000 * headroom,
        verbose_errors=False,
    )


def _with_stack(size: int, work: Callable[[], T]) -> T:
    threading.stack_size(size)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _walk(matcher: llguidance.LLMatcher, marks: list[int]) -> str:
    """Random answers, which prefer punctuation so as to see more of the structure."""
    choices = random.Random(0)
    for _ in range(_STEPS):
        matcher.consume_tokens(matcher.compute_ff_tokens())
        bias = matcher.compute_logit_bias()
        if matcher.is_error():
            break
        if matcher.is_stopped():
            matcher.reset()
            continue
        allowed = [mark for mark in marks if bias[mark] == _ALLOWED]
        token = (
            choices.choice(allowed)
            if allowed and choices.random() < 0.7
            else bias.find(_ALLOWED, choices.randrange(len(bias)))
        )
        matcher.consume_token(token if token >= 0 else bias.find(_ALLOWED))
    return matcher.get_error()


def main() -> None:
    tokenizer = llguidance.LLTokenizer(**json.loads(sys.stdin.readline()))
    marks = [tokenizer.greedy_tokenize(mark)[0] for mark in '"{[,']
    held = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + _MOST_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        compile_it = partial(llguidance.LLMatcher, tokenizer, json.loads(line), log_level=0, limits=limits())
        matcher = _with_stack(COMPILE_STACK_BYTES, compile_it)
        print(json.dumps(_with_stack(_MASK_STACK_BYTES, partial(_walk, matcher, marks))), flush=True)


if __name__ == "__main__":
    main()
