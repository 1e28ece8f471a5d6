"""The Scheduler under many requests at once: beside vLLM, if that is installed, and with batch_invariant."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from decoder import Row, bench, shape_of
from shapes import QWEN3_8B

LOADS = {"bf16": [(1024, 128), (160, 1000)], "fp8": [(1024, 128)]}
INVARIANT_LOADS = (200, 128, 128), (200, 1000, 250)


def rate(config: Row, requests: int, prompt: int, generate: int, *flags: str) -> int:
    sizes = f"--requests={requests}", f"--prompt={prompt}", f"--generate={generate}"
    return round(float(bench(config, *sizes, *flags)["output"]))


def vllm_rates(weights: str) -> Row | None:
    """In a process of its own, which gives the memory back."""
    if importlib.util.find_spec("vllm") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(QWEN3_8B), encoding="utf-8")
        script, result = Path(__file__).with_name("vllm_loads.py"), Path(folder) / "result.json"
        subprocess.run(
            [sys.executable, script, folder, weights, json.dumps(LOADS[weights]), result], check=True
        )
        return dict(json.loads(result.read_bytes()))


def measure_loads(weights: str) -> list[Row]:
    flags = [] if weights == "bf16" else [f"--format={weights}"]
    rows = [
        {
            "weights": weights,
            "requests": requests,
            "tokens": tokens,
            "kjit": rate(QWEN3_8B, requests, tokens, tokens, *flags),
        }
        for requests, tokens in LOADS[weights]
    ]
    if peer := vllm_rates(weights):
        for row, theirs in zip(rows, peer["rates"], strict=True):
            row |= {"vllm": theirs, "vllm_version": peer["version"], "vllm_start": peer["start"]}
    return rows


def measure_invariance() -> list[Row]:
    shapes = {
        "Llama-3.2-1B": shape_of("llama 1B"),
        "Qwen3.5-0.8B": shape_of("qwen3_5 0.8B"),
    }
    return [
        {
            "shape": shape,
            "load": load,
            "usual": rate(config, *load),
            "invariant": rate(config, *load, "--batch-invariant"),
        }
        for shape, config in shapes.items()
        for load in INVARIANT_LOADS
    ]


def measure() -> Row:
    return {
        "gpu": torch.cuda.get_device_name(),
        "loads": [row for weights in LOADS for row in measure_loads(weights)],
        "invariance": measure_invariance(),
    }
