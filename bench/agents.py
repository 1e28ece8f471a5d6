"""What structured output costs a server's clients, and how soon a Scheduler has a trainer's weights."""

import asyncio
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import kjit
import served
import transformers
from decoder import Row, seconds
from shapes import QWEN3_8B

CLIENTS, FEW, TURNS, GENERATED = 128, 16, 3, 256
LLAMA_3_2_1B = {
    "model_type": "llama",
    "vocab_size": 49152,  # SmolLM2's
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}

# A random model closes no string by itself, and this list is longer than any answer.
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "biography": {"type": "string", "maxLength": 200},
    "active": {"type": "boolean"},
}
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}


async def rates(url: str, following: int, stream: bool, schema: Row = PEOPLE) -> tuple[float, float]:
    """Tokens a second, of all clients and of all but the first few. The first `following` have a schema."""
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}}

    async def client(session: aiohttp.ClientSession, index: int) -> float:
        for _ in range(TURNS):
            body = {
                "prompt": random.choices(range(100, 49152), k=32),
                "max_tokens": GENERATED,
                "stream": stream,
            }
            body |= wanted if index < following else {"ignore_eos": True}
            async with session.post(url, json=body, raise_for_status=True) as response:
                if b'"finish_reason": "length"' not in (answer := await response.read()):
                    raise SystemExit(f"an answer ended early: {answer[-300:]!r}")
        return time.perf_counter() - begin

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        begin = time.perf_counter()
        times = await asyncio.gather(*(client(session, index) for index in range(CLIENTS)))
    each = TURNS * GENERATED
    return CLIENTS * each / max(times), (CLIENTS - FEW) * each / max(times[FEW:])


def structured_output(folder: Path, real_model: Path) -> list[Row]:
    served.write_weights(folder, LLAMA_3_2_1B)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / name, folder)
    rows = []
    with served.server(folder, None) as url:
        asyncio.run(rates(url, FEW, False))
        for stream in (False, True):
            runs = [[asyncio.run(rates(url, count, stream)) for count in (0, CLIENTS, FEW)] for _ in range(3)]
            plain, following, mixed = (
                [round(statistics.median(each)) for each in zip(*kind, strict=True)]
                for kind in zip(*runs, strict=True)
            )
            rows.append({"stream": stream, "all": [plain[0], following[0]], "others": [plain[1], mixed[1]]})
    return rows


def new_weights(folder: Path) -> Row:
    """In seconds. It fails unless the bits are then those of a fresh load."""

    def rollout(scheduler: kjit.Scheduler) -> object:
        reply = scheduler.submit(
            range(300), max_tokens=64, temperature=1, seed=1, log_probs=2, ignore_eos=True
        )
        return reply.result(), reply.log_probs, reply.cached_tokens

    served.write_weights(folder, QWEN3_8B)
    weights = served.random_weights(transformers.AutoConfig.for_model(**QWEN3_8B))
    with kjit.Scheduler(folder) as scheduler:
        old = rollout(scheduler)
        times = {"update": seconds(lambda: scheduler.update_weights(weights))}
        updated = rollout(scheduler)
        times |= {"sleep": seconds(scheduler.sleep), "wake_up": seconds(scheduler.wake_up)}
        woken = rollout(scheduler)
    served.write_weights(folder, QWEN3_8B, weights)
    with kjit.Scheduler(folder) as fresh:
        if not old != updated == woken == rollout(fresh):
            raise SystemExit("new weights differ from a fresh load of them")
    return {name: round(value, 3) for name, value in times.items()}


def measure(real_model: Path) -> Row:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        rows = structured_output(Path(scratch) / "small", real_model)
        return {"structured": rows, "weights": new_weights(Path(scratch) / "large")}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
