"""Loads as users bring them, over HTTP, at Qwen3-8B's shape: `kjit serve`, and vLLM if that is installed."""

import asyncio
import importlib.metadata
import importlib.util
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import aiohttp
import served
from decoder import Row
from vllm_loads import OFFLINE

# A client sends its requests in turn. Clients that have the same iterator share those out.
Clients = list[Iterator[Row]]

PERSON = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "admin": {"type": "boolean"},
}
PEOPLE = {
    "type": "array",
    "minItems": 200,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}
IN_SCHEMA: Row = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}},
    "ignore_eos": False,
}


def ids(dice: Random, count: int) -> list[int]:
    return dice.choices(range(300, 40000), k=count)


def request(prompt: list[int], tokens: int, fields: Row | None = None) -> Row:
    usual = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True}
    return {"prompt": prompt, "max_tokens": tokens} | usual | (fields or {})


def alike(dice: Random, count: int, prompt: int, tokens: int, fields: Row | None = None) -> Clients:
    return [iter([request(ids(dice, prompt), tokens, fields)]) for _ in range(count)]


def chats(dice: Random, clients: int, requests: int) -> Clients:
    def length(median: int, most: int) -> int:
        return min(max(int(median * dice.lognormvariate(0, 0.8)), 8), most)

    return clients * [
        iter([request(ids(dice, length(700, 6000)), length(180, 700)) for _ in range(requests)])
    ]


def agents(dice: Random) -> Clients:
    system = ids(dice, 4000)
    histories = [system + ids(dice, 8000 + 4 * 700) for _ in range(8)]
    return [iter([request(each[: 12000 + 700 * turn], 120) for turn in range(5)]) for each in histories]


def questions(dice: Random) -> Clients:
    document = ids(dice, 8000)
    return [iter([request(document + ids(dice, 50), 128)]) for _ in range(128)]


def warm_up(dice: Random) -> Clients:
    ending_in_turn = [client for tokens in range(4, 52) for client in alike(dice, 1, 300, tokens)]
    return ending_in_turn + alike(dice, 1, 9000, 4) + alike(dice, 1, 40, 8, IN_SCHEMA)


LOADS: dict[str, Callable[[Random], Clients]] = {
    "chat_1": lambda dice: [itertools.chain(*alike(dice, 2, 1000, 200))],
    "chat_8": lambda dice: chats(dice, 8, 16),
    "chat_64": lambda dice: chats(dice, 64, 192),
    "long_32k": lambda dice: alike(dice, 1, 32000, 128),
    "agents": agents,
    "shared_8k": questions,
    "rollouts": lambda dice: alike(dice, 24, 300, 500, {"n": 8, "temperature": 1, "top_p": 1}),
    "json_32": lambda dice: alike(dice, 32, 300, 200, IN_SCHEMA),
}


def measure_loads(url: str) -> list[Row]:
    asyncio.run(served.stream_all(url, warm_up(Random(0))))
    return [asyncio.run(served.stream_all(url, load(Random(name)))) for name, load in LOADS.items()]


async def wait_for(url: str, process: subprocess.Popen[bytes]) -> None:
    async with aiohttp.ClientSession() as session:
        while process.poll() is None:
            try:
                async with session.get(url, raise_for_status=True):
                    return
            except aiohttp.ClientError:
                await asyncio.sleep(0.5)
    raise SystemExit("vllm serve did not start")


@contextmanager
def vllm_server(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--host=127.0.0.1"]
    command += [f"--port={port}", f"--served-model-name={served.NAME}", "--max-num-seqs=256"]
    with subprocess.Popen(command, stdout=sys.stderr, env=os.environ | OFFLINE) as process:
        try:
            asyncio.run(wait_for(f"http://127.0.0.1:{port}/health", process))
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            process.terminate()


def measure() -> Row:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        served.write_model(Path(scratch))
        with served.server(Path(scratch), None) as url:
            found: Row = {"names": [*LOADS], "kjit": measure_loads(url)}
        if importlib.util.find_spec("vllm") is not None:
            with vllm_server(Path(scratch)) as url:
                found |= {"vllm": measure_loads(url), "vllm_version": importlib.metadata.version("vllm")}
    return {"http_loads": found}


if __name__ == "__main__":
    print(json.dumps(measure()))
