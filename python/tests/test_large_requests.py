"""While a server takes or refuses twenty large requests, it answers others and keeps its memory."""

import gc
import json
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import pytest
from serving import Server, chain_of, following, optional_properties

pytestmark = pytest.mark.quiet_host

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LISTS = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 15_000})}}


def many_properties(name):
    return {
        "type": "function",
        "function": {"name": name, "strict": True, "parameters": optional_properties(55)},
    }


LARGE = {
    "a first schema": (COMPLETE, {"prompt": "a", "response_format": following({"enum": [1, 2]})}, 200),
    "a chain of $defs": (COMPLETE, {"prompt": "a", "response_format": following(chain_of(1000))}, 400),
    "optional properties": (
        COMPLETE,
        {"prompt": "a", "response_format": following(optional_properties(600))},
        400,
    ),
    "short messages": (CHAT, {"messages": [{"role": "user", "content": "a"}] * 270_000}, 400),
    "as many as may be": (CHAT, {"messages": [{"role": "user", "content": "a b c d e"}] * 16_384}, 400),
    "text": (COMPLETE, {"prompt": "a b, " * 1_670_000}, 400),
    "one word": (CHAT, {"messages": [{"role": "user", "content": "qz" * 4_190_000}]}, 400),
    "tools": (CHAT, {"messages": HELLO, "tools": [many_properties(f"f{i}") for i in range(1000)]}, 400),
    "arguments": (CHAT, {"messages": [{"role": "assistant", "tool_calls": [LISTS] * 120}]}, 400),
    "a grammar": (COMPLETE, {"prompt": "a", "structured_outputs": {"grammar": "\n" * 400_000}}, 400),
    "token ids": (COMPLETE, {"prompt": [300] * 1_000_000}, 400),
    "empty lists": (COMPLETE, {"prompt": "a", "stop": [[]] * 2_000_000}, 400),
    "unknown keys": (COMPLETE, {"prompt": "a"} | {f"k{i}": 0 for i in range(130_000)}, 400),
}


@pytest.fixture(scope="module")
def server(real_model, openai, tmp_path_factory):
    """Its model is quick, and has only the first of the tokenizer's tokens."""
    path = tmp_path_factory.mktemp("served")
    sizes = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    models.save_random(
        "mistral", path, **sizes, max_position_embeddings=131_072, head_dim=8, sliding_window=8
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / name, path)
    with Server(path, "--cpu", "--max-context=131072", "--batch=64") as running:
        yield running


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text(encoding="utf-8")
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) << 10


def longest_wait(step, done):
    longest = 0
    while not done.is_set():
        start = time.monotonic()
        step()
        longest = max(longest, time.monotonic() - start)
    return longest


def measure(server, path, body, status, count=20):
    data, done = json.dumps(body, separators=",:").encode(), threading.Event()

    def endless_lines():
        while True:
            with server.send(
                COMPLETE, {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
            ).getresponse() as stream:
                yield from stream

    def large(_):
        response = server.send(path, data).getresponse()
        while response.read(1 << 16):
            pass
        return response.status

    gc.freeze()  # or a collection here would count as the server's delay
    lines = endless_lines()
    next(lines)
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5", encoding="utf-8")  # resets the peak
    before = memory(server, "VmRSS")
    with ThreadPoolExecutor(count + 2) as pool:
        steps = [lambda: (server.ask("/health"), time.sleep(0.005)), lambda: next(lines)]
        waits = [pool.submit(longest_wait, step, done) for step in steps]
        try:
            assert set(pool.map(large, range(count))) == {status}
        finally:
            done.set()
    lines.close()
    health, stream = (each.result() for each in waits)
    added = memory(server, "VmHWM") - before
    print(f"/health waited {health:.3f} s and a stream {stream:.3f} s; {added >> 20} MiB were added")
    assert added < 1e9
    return max(health, stream)


def check(*arguments):
    """A busy machine only adds to a wait, so the least of three counts."""
    assert any(measure(*arguments) < 0.25 for _ in range(3))


@pytest.mark.parametrize("name", LARGE)
def test_a_large_request_holds_up_no_other(server, name):
    check(server, *LARGE[name])


def test_nor_do_many_log_probabilities(server):
    body = {"prompt": [5], "n": 16, "max_tokens": 2000, "ignore_eos": True, "logprobs": 20}
    check(server, COMPLETE, body, 200, 2)
