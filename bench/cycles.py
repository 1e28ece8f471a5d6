"""What speculative decoding costs, with random weights. Their drafts are all wrong, so this says no more."""

import json
from typing import NamedTuple

from decoder import Row, bench, format_flags
from shapes import QWEN3_8B

QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
}
SHAPES = {"Qwen3-8B": QWEN3_8B, "Qwen3.5-27B": QWEN3_5_27B}


class Cycle(NamedTuple):
    shape: str
    weights: str
    drafter: str | None
    drafts: int
    batch: int = 1
    prompt: int = 128


CYCLES = [
    Cycle("Qwen3-8B", "int4, int8", "DFlash", 7),
    Cycle("Qwen3-8B", "bf16", "DFlash", 7),
    Cycle("Qwen3-8B", "fp8", "DFlash", 7, batch=32),
    Cycle("Qwen3.5-27B", "int4, int8", "MTP", 3),
    Cycle("Qwen3-8B", "int4", None, 4, prompt=16384),
]
DFLASH = ["--drafter=dflash", "--drafts=7"]
WRONG_LOADS = [("int4, int8", 1), ("bf16", 1), ("bf16", 32), ("bf16", 512)]


def milliseconds(cycle: Cycle) -> Row:
    flags = [f"--{name}={value}" for name, value in list(cycle._asdict().items())[2:] if value]
    found = bench(SHAPES[cycle.shape], "--generate=64", *format_flags(cycle.weights), *flags)
    return {
        "step": 1e3 * cycle.batch / found["decode"],
        "verify": 1e3 / found["checks_per_second"],
        "cycle": found.get("cycle_milliseconds"),
    }


def share_kept(weights: str, clients: int) -> float:
    """Of the plain rate, when the loop may stop drafting."""
    load = [*format_flags(weights), f"--batch={clients}", f"--requests={max(clients, 4)}", "--generate=256"]
    plain, drafting = (bench(QWEN3_8B, *load, *flags)["output"] for flags in ([], DFLASH))
    return float(drafting / plain)


def measure() -> Row:
    return {
        "cycles": [each._asdict() | milliseconds(each) for each in CYCLES],
        "wrong": [
            {"weights": weights, "clients": clients, "share": share_kept(weights, clients)}
            for weights, clients in WRONG_LOADS
        ],
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
