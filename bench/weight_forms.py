"""What bf12 and the exact head gain and cost, and how the older targets' code keeps up."""

import os

from decoder import Row, bench, format_flags, shape_of
from shapes import QWEN3_8B

NEITHER = {"KJIT_BF12": "0", "KJIT_EXACT_HEAD": "0"}


def row_of(config: Row, weights: str) -> Row:
    def rate(key: str, variables: dict[str, str], *flags: str) -> int:
        found = bench(config, *format_flags(weights), *flags, environment=os.environ | variables)
        return round(float(found[key]))

    long_prompt = "--prompt=2048", "--generate=1"
    return {
        "weights": weights,
        "prefill": [rate("prefill", each, *long_prompt) for each in (NEITHER, {})],
        "decode": [rate("decode", each) for each in (NEITHER, {"KJIT_BF12": "0"}, {})],
        "sm_86": rate("decode", {}, "--arch=sm_86"),
    }


def measure() -> list[Row]:
    small = shape_of("qwen3_5 0.8B")
    shapes = ("Qwen3-8B", QWEN3_8B, "int4"), ("Qwen3.5-0.8B", small, "int4, int8")
    return [
        {"shape": name} | row_of(config, weights)
        for name, config, quantised in shapes
        for weights in ("bf16", quantised)
    ]
