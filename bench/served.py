"""`kjit serve` at Qwen3-8B's shape: how soon it answers, and what HTTP costs beside the library."""

import asyncio
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import kjit
import torch
import transformers
from decoder import Row, seconds
from safetensors.torch import save_file
from shapes import QWEN3_8B
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CLIENTS, TURNS, PROMPT, GENERATED = 64, 4, 128, 128
VOCABULARY, NAME, END = 151936, "random", "<|end|>"


def random_weights(config: Any) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        shapes = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())

    def made(shape: torch.Size) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        return values.normal_(0, shape[1] ** -0.5) if len(shape) > 1 else values.fill_(1)

    return {name: made(tensor.shape) for name, tensor in shapes.items()}


def write_weights(folder: Path, shape: Row, weights: dict[str, torch.Tensor] | None = None) -> None:
    config = transformers.AutoConfig.for_model(**shape)
    config.save_pretrained(folder)
    save_file(weights or random_weights(config), folder / "model.safetensors")
    torch.cuda.empty_cache()


def write_model(folder: Path) -> None:
    """Random weights, and a tokenizer whose tokens are a space and up to four letters."""
    write_weights(
        folder, QWEN3_8B | {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16", "eos_token_id": 256}
    )
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ("Ġ" + "".join(word) for size in range(1, 5) for word in itertools.product(letters, repeat=size))
    pieces = list(
        itertools.islice(itertools.chain(pre_tokenizers.ByteLevel.alphabet(), [END], words), VOCABULARY)
    )
    merges = [(piece[:-1], piece[-1]) for piece in pieces[257:]]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(folder)


def random_prompt() -> list[int]:
    return random.choices(range(VOCABULARY), k=PROMPT)


@contextmanager
def server(folder: Path, cache: Path | None, *flags: str) -> Iterator[str]:
    command = [
        sys.executable,
        "-m",
        "kjit",
        "serve",
        str(folder),
        "--port=0",
        f"--served-model-name={NAME}",
        *flags,
    ]
    environment = os.environ | ({"KJIT_CACHE_DIR": str(cache)} if cache else {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr or ():
                if found := re.search(r" on (http://\S+): ", line):
                    yield f"{found[1]}/v1/completions"
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("kjit serve did not start")
        finally:
            process.terminate()


def greedy_clients(clients: int, turns: int, tokens: int = GENERATED) -> list[Iterator[Row]]:
    fields = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return [iter([{"prompt": random_prompt()} | fields for _ in range(turns)]) for _ in range(clients)]


async def stream_all(url: str, clients: list[Iterator[Row]]) -> Row:
    """Each client sends a request when its last has ended."""
    firsts: list[float] = []
    gaps: list[float] = []
    counts: list[int] = []
    streamed = {"model": NAME, "stream": True, "stream_options": {"include_usage": True}}

    async def client(session: aiohttp.ClientSession, requests: Iterator[Row]) -> None:
        for body in requests:
            times = [time.perf_counter()]
            async with session.post(url, json=body | streamed, raise_for_status=True) as response:
                async for line in response.content:
                    if not line.startswith(b"data: {"):
                        continue
                    event = json.loads(line[6:])
                    if event["choices"]:
                        times.append(time.perf_counter())
                    else:
                        counts.append(event["usage"]["completion_tokens"])
            firsts.append(times[1] - times[0])
            gaps.extend(later - earlier for earlier, later in itertools.pairwise(times[1:]))

    def milliseconds(times: list[float]) -> list[float]:
        cuts = statistics.quantiles(times, n=100, method="inclusive") if len(times) > 1 else times * 99
        return [round(1e3 * cuts[percentile - 1], 1) for percentile in (50, 99)]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        begin = time.perf_counter()
        await asyncio.gather(*(client(session, requests) for requests in clients))
        rate = round(sum(counts) / (time.perf_counter() - begin), 1)
    return {
        "clients": len(clients),
        "http": rate,
        "first": milliseconds(firsts),
        "between": milliseconds(gaps),
    }


def library_rates(folder: Path, cache: Path) -> list[float]:
    """A Decoder's for one client's requests, and a Scheduler's for those of all."""
    model = kjit.Model(folder, compiler=kjit.Compiler(cache_dir=cache))
    decoder = kjit.Decoder(model)

    def alone() -> None:
        decoder.reset()
        decoder.generate(random_prompt(), max_tokens=GENERATED, end_tokens=[])

    alone()
    rates = [TURNS * GENERATED / sum(seconds(alone) for _ in range(TURNS))]
    with kjit.Scheduler(model, sequences=CLIENTS) as scheduler:
        scheduler.generate([random_prompt() for _ in range(CLIENTS)], max_tokens=8)
        prompts = [random_prompt() for _ in range(CLIENTS * TURNS)]
        rates.append(
            len(prompts)
            * GENERATED
            / seconds(lambda: scheduler.generate(prompts, max_tokens=GENERATED, end_tokens=[]))
        )
    return rates


def measure() -> Row:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        folder, cache = Path(scratch) / "model", Path(scratch) / "cache"
        write_model(folder)
        starts = []
        for _ in range(2):
            begin = time.perf_counter()
            with server(folder, cache) as url:
                asyncio.run(stream_all(url, greedy_clients(1, 1, 16)))
                starts.append(round(time.perf_counter() - begin, 1))
                if len(starts) == 2:
                    asyncio.run(stream_all(url, greedy_clients(CLIENTS, 1, 8)))
                    rows = [
                        asyncio.run(stream_all(url, greedy_clients(clients, TURNS)))
                        for clients in (1, CLIENTS)
                    ]
        for row, rate in zip(rows, library_rates(folder, cache), strict=True):
            row["library"] = round(rate, 1)
    return {"start": starts, "http": rows}
