"""What speculative decoding costs, with random weights. Their drafts are all wrong, so this says no more."""

import json

from decoder import QWEN3_8B, QWEN3_30B, Row, bench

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
INT4 = ["--format=int4", "--head=int8"]
DFLASH = ["--drafter=dflash", "--drafts=7"]
CYCLES = [
    ("Qwen3-8B, INT4; DFlash, 7 drafts", QWEN3_8B, [*INT4, *DFLASH]),
    ("Qwen3-8B, bf16; DFlash, 7 drafts", QWEN3_8B, DFLASH),
    ("Qwen3-8B, FP8; DFlash, 7 drafts", QWEN3_8B, ["--format=fp8", "--batch=32", *DFLASH]),
    ("Qwen3.5-27B, INT4; MTP, 3 drafts", QWEN3_5_27B, [*INT4, "--drafter=mtp", "--drafts=3"]),
    ("Qwen3-8B, INT4; 4 drafts", QWEN3_8B, [*INT4, "--prompt=16384", "--drafts=4"]),
    ("Qwen3-30B-A3B, INT4; 4 drafts", QWEN3_30B, ["--format=int4", "--drafts=4"]),
]


def cycle(name: str, config: Row, flags: list[str]) -> Row:
    found = bench(config, "--generate=64", *flags)
    times = {
        "step": 1e3 * found["batch"] / found["decode"],
        "check": 1e3 / found["checks_per_second"],
        "cycle": found.get("cycle_milliseconds"),
    }
    return {"name": name, "batch": found["batch"], "prompt": found["prompt"]} | times


def share_kept(clients: int) -> float:
    """Of the plain rate, when the loop may stop drafting."""
    load = [f"--batch={clients}", f"--requests={max(clients, 2)}", "--generate=256"]
    plain, drafting = (bench(QWEN3_8B, *load, *flags)["output"] for flags in ([], DFLASH))
    return float(drafting / plain)


def measure() -> Row:
    return {
        "cycles": [cycle(*each) for each in CYCLES],
        "wrong": {str(each): share_kept(each) for each in (1, 32, 512)},
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
