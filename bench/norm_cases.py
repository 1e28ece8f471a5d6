"""rms_norm, rope and qkv_postprocess. The peers are given their sines and cosines."""

from collections.abc import Callable, Iterator

import kjit
import torch
from case import Case, Tensors, eager_and_compiled, random, writing
from torch.nn.functional import rms_norm

HIDDEN, QUERY_HEADS, KV_HEADS, DIM = 4096, 32, 8, 128
EPSILON = 1e-6
TOKENS = (1, 64, 8192)


def cos_and_sin(tokens: int) -> Tensors:
    frequencies = 10000 ** (-torch.arange(0, DIM, 2, device="cuda", dtype=torch.float64) / DIM)
    angles = torch.arange(tokens, device="cuda")[:, None, None] * frequencies
    return angles.cos().float(), angles.sin().float()


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def norm_case(rows: int) -> Case:
    op = kjit.compile({"op": "rms_norm", "hidden": HIDDEN})
    return Case(
        "rms_norm",
        f"{rows} x {HIDDEN}",
        4 * rows * HIDDEN,
        lambda: (random(rows, HIDDEN), random(HIDDEN)),
        lambda inputs: writing(op, {"y": torch.empty_like(inputs[0])}, x=inputs[0], weight=inputs[1]),
        eager_and_compiled(lambda x, weight: [rms_norm(x, (HIDDEN,), weight, EPSILON)]),
    )


def rope_case(tokens: int) -> Case:
    op = kjit.compile({"op": "rope", "heads": QUERY_HEADS, "head_dim": DIM})
    return Case(
        "rope",
        f"{tokens} x {QUERY_HEADS} x {DIM}",
        4 * tokens * QUERY_HEADS * DIM,
        lambda: (random(tokens, QUERY_HEADS, DIM), *cos_and_sin(tokens)),
        lambda inputs: writing(op, {"y": torch.empty_like(inputs[0])}, x=inputs[0]),
        eager_and_compiled(lambda x, cos, sin: [rotate(x, cos, sin)]),
    )


def qkv_in_torch(
    packed: torch.Tensor,
    query_weight: torch.Tensor,
    key_weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
) -> Tensors:
    query, key, value = packed.unflatten(1, (-1, DIM)).split([QUERY_HEADS, KV_HEADS, KV_HEADS], 1)
    return (
        rotate(rms_norm(query, (DIM,), query_weight, EPSILON), cos, sin),
        rotate(rms_norm(key, (DIM,), key_weight, EPSILON), cos, sin),
        rms_norm(value, (DIM,), None, EPSILON),
    )


def qkv_case(tokens: int) -> Case:
    op = kjit.compile(
        {"op": "qkv_postprocess", "query_heads": QUERY_HEADS, "kv_heads": KV_HEADS, "head_dim": DIM}
    )
    heads = {"query": QUERY_HEADS, "key": KV_HEADS, "value": KV_HEADS}
    width = sum(heads.values()) * DIM

    def ours(inputs: Tensors) -> Callable[[], Tensors]:
        outputs = {name: random(tokens, count, DIM) for name, count in heads.items()}
        return writing(op, outputs, packed=inputs[0], query_weight=inputs[1], key_weight=inputs[2])

    return Case(
        "qkv_postprocess",
        f"{tokens} x {QUERY_HEADS}/{KV_HEADS} x {DIM}",
        4 * tokens * width,
        lambda: (random(tokens, width), random(DIM), random(DIM), *cos_and_sin(tokens)),
        ours,
        eager_and_compiled(qkv_in_torch),
    )


def cases() -> Iterator[Case]:
    for make in (norm_case, rope_case, qkv_case):
        yield from map(make, TOKENS)
