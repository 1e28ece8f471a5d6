"""Whole models with random weights, on both engines and beside transformers, by the wall clock."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import kjit
import torch
import transformers
from shapes import GEMMA4_26B, GEMMA4_31B, GPT_OSS_20B, GPT_OSS_120B, NEMOTRON_NANO, QWEN3_8B, QWEN3_30B

PROMPT, LONG_PROMPT, GENERATED, MOST_IN_PASS = 520, 32768, 128, 16
PUBLISHED = "mxfp4 experts"  # the weights that a config itself names
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}

Row = dict[str, Any]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_rates(run: Callable[[], tuple[float, float]], repeats: int) -> tuple[int, int]:
    """Of prefill and of decode, in tokens a second."""
    run()
    prefill, decode = zip(*(run() for _ in range(repeats)), strict=True)
    return round(statistics.median(prefill)), round(statistics.median(decode))


def kjit_rates(decoder: kjit.Decoder, length: int, draw: Row) -> Row:
    prompt = torch.randint(decoder.vocabulary, (length,)).tolist()

    def run() -> tuple[float, float]:
        decoder.reset()
        times = [time.perf_counter()]
        decoder.generate(
            prompt,
            max_tokens=GENERATED + 1,
            end_tokens=[],
            on_token=lambda _: times.append(time.perf_counter()),
            **draw,
        )
        decoder.logits()  # so that the next run does not wait for this one's last step
        return length / (times[1] - times[0]), GENERATED / (times[-1] - times[1])

    rates: Row = {}
    for engine in ("composed", "megakernel"):
        decoder.use_engine(engine)
        if decoder.engine == engine:
            rates["prefill"], rates[engine] = median_rates(run, 5)
    return rates


def transformers_rates(folder: Path, steps: int = 16) -> Row:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")

    def generating(count: int) -> float:
        return seconds(lambda: model.generate(prompt, max_new_tokens=count, do_sample=False).tolist())

    def run() -> tuple[float, float]:
        first = generating(1)
        return PROMPT / first, steps / (generating(steps + 1) - first)

    prefill, decode = median_rates(run, 3)
    return {"version": transformers.__version__, "prefill": prefill, "decode": decode}


def first_token_seconds(folder: Path) -> Row:
    command = [sys.executable, "-m", "kjit", "generate", str(folder), "--tokens=1,2,3", "--max-tokens=1"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KJIT_CACHE_DIR": cache}
        cold, *warm = (
            seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=environment))
            for _ in range(4)
        )
    return {"cold": round(cold, 1), "warm": round(statistics.median(warm), 2)}


def measure(shape: str, folder: Path, runs: list[tuple[int, Row]]) -> list[Row]:
    decoder = kjit.Decoder(folder, max_context=max(length for length, _ in runs) + GENERATED + 1)
    return [
        {"shape": shape, "prompt": length, "sampled": bool(draw)} | kjit_rates(decoder, length, draw)
        for length, draw in runs
    ]


def bench(config: Row, *flags: str, environment: dict[str, str] | None = None) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config), encoding="utf-8")
        command = [sys.executable, "-m", "kjit", "bench", "--model", folder, "--random-weights", "--json"]
        found = json.loads(
            subprocess.run([*command, *flags], check=True, stdout=subprocess.PIPE, env=environment).stdout
        )
    return {key.removesuffix("_tokens_per_second"): value for key, value in found.items() if key != "device"}


def format_flags(weights: str) -> list[str]:
    """`weights` names the layers' format, and after a comma the head's."""
    formats = zip(("--format", "--head"), weights.split(", "), strict=False)
    return [f"{flag}={name}" for flag, name in formats if name not in ("bf16", PUBLISHED)]


def both_engines(config: Row, weights: str, batch: int, check_drafts: bool = False) -> Row:
    flags = [f"--batch={batch}", "--generate=64", *format_flags(weights)]
    composed = bench(config, "--engine=composed", *flags)
    row = {"weights": weights, "batch": batch, "weight_bytes": composed["weight_bytes"]}
    row |= {"prefill": composed["prefill"], "composed": composed["decode"]}
    if batch <= MOST_IN_PASS:
        # A lone request has the megakernel anyway, and its drafts take the engine that they do in use.
        found = bench(config, *flags, "--drafts=4" if check_drafts else "--engine=megakernel")
        if found["engine"] != "megakernel":
            raise SystemExit(f"the megakernel cannot run {weights} here")
        row["megakernel"] = found["decode"]
        if check_drafts:
            row["check"] = found["decode"] / found["checks_per_second"]
    return row


def cold_seconds(config: Row, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KJIT_CACHE_DIR": cache}
        return round(seconds(lambda: bench(config, "--generate=1", *flags, environment=environment)), 1)


def measure_batches(small: Row) -> Row:
    large_runs = {"bf16": (1, 8, 16, 128), "fp8": (1, 16), "int4": (1, 2, 8, 16)}
    small_runs = {"int4, int8": (1, 8), "int6-2:4, int8": (1,)}
    expert_runs = {"bf16": (1, 2, 128), "int4": (1, 2, 128)}
    shapes = (
        ("Qwen3-8B", QWEN3_8B, large_runs),
        ("Qwen3.5-0.8B", small, small_runs),
        ("Qwen3-30B-A3B", QWEN3_30B, expert_runs),
        ("Gemma 4 31B", GEMMA4_31B, {"fp8": (1,)}),
        ("Gemma 4 26B-A4B", GEMMA4_26B, {"bf16": (1, 128)}),
        ("Nemotron 3 Nano", NEMOTRON_NANO, {"bf16": (1, 128)}),
        ("gpt-oss-20b", GPT_OSS_20B, {PUBLISHED: (1, 128)}),
        ("gpt-oss-120b", GPT_OSS_120B, {PUBLISHED: (1, 128)}),
    )
    drafting = bench(QWEN3_8B, "--batch=32", "--drafts=3", "--generate=64")
    return {
        "batch_check": drafting["decode"] / drafting["batch"] / drafting["checks_per_second"],
        "batches": [
            {"shape": shape}
            | both_engines(config, weights, batch, check_drafts=batch == 1 and shape.startswith("Qwen"))
            for shape, config, runs in shapes
            for weights, batches in runs.items()
            for batch in batches
        ],
        "scoring": bench(QWEN3_8B, "--engine=composed", "--prompt=2048", "--generate=1", "--score"),
        "cold_int4_seconds": cold_seconds(QWEN3_8B, "--format=int4"),
    }


def test_models() -> ModuleType:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "python" / "tests"))
    return importlib.import_module("models")


def shape_of(name: str) -> Row:
    return dict(transformers.AutoConfig.for_model(**test_models().CONFIGS[name]).to_dict())


def measure_random_models() -> Row:
    models = test_models()
    results: Row = {"rates": []} | measure_batches(shape_of("qwen3_5 0.8B"))
    shapes: list[tuple[str, str, list[tuple[int, Row]]]] = [
        ("Qwen3.5-0.8B", "qwen3_5 0.8B", [(PROMPT, {}), (PROMPT, SAMPLED), (LONG_PROMPT, {})]),
        ("Llama-3.2-1B", "llama 1B", [(32, {}), (PROMPT, {})]),
        ("Qwen3.5-4B", "qwen3_5 4B", [(PROMPT, {})]),
    ]
    for shape, config, runs in shapes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = models.save_random(config, Path(scratch), "cuda")
            if not results["rates"]:
                results["transformers"] = transformers_rates(folder)
                results["first_token_seconds"] = first_token_seconds(folder)
            results["rates"] += measure(shape, folder, runs)
    return results


if __name__ == "__main__":
    print(measure_random_models())
