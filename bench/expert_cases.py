"""Qwen3-30B-A3B's experts, beside vLLM's if that is installed, and DeepSeek's latent attention."""

import importlib
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import kjit
import torch
from batch_cases import integers, with_workspace
from case import Case, Tensors, peer, random

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
TOKENS = (1, 16, 128, 4096)
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "INT4": {"bits": 4, "group_size": 128},
    "FP8": {"bits": 8, "group_size": 128, "fp8": True},
}
LATENT, ROTARY, PAGE = 512, 64, 16


def fused_experts() -> Any:
    try:
        return importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe").fused_experts
    except ImportError:
        return None


def expert_weights(fields: dict[str, Any]) -> dict[str, torch.Tensor]:
    shapes = {"gate_up": (2 * INTERMEDIATE, HIDDEN), "down": (HIDDEN, INTERMEDIATE)}
    if not fields:
        return {name: random(EXPERTS, *shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    stacks = {}
    for name, shape in shapes.items():
        floats = torch.randn(shape) * shape[1] ** -0.5
        packed = kjit.PackedWeights.from_floats(floats, sparsity="none", gated=name == "gate_up", **fields)
        for key, array in ((name, packed.weight), (f"{name}_scales", packed.scales)):
            stacks[key] = torch.from_dlpack(array).cuda().repeat(EXPERTS, 1, 1)
    return stacks


def experts_case(name: str, fields: dict[str, Any], stacks: dict[str, torch.Tensor], tokens: int) -> Case:
    """Each set of inputs has its own routing, which is uniform."""
    sizes = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "intermediate": INTERMEDIATE}
    op = kjit.compile(
        {"op": "experts", **sizes, **fields, "activation": "fp8" if "fp8" in fields else "float"}
    )
    shared: dict[str, torch.Tensor] = {}

    def make_inputs() -> Tensors:
        weights, chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
        return random(tokens, HIDDEN), weights / TOP_K, chosen.int()

    theirs = None if fields else fused_experts()
    used = 1 - (1 - TOP_K / EXPERTS) ** tokens
    return Case(
        f"experts ({name})",
        f"{tokens} x {TOP_K} of {EXPERTS}, {HIDDEN} to {INTERMEDIATE}",
        round(used * sum(stack.nbytes for stack in stacks.values())) + 4 * tokens * HIDDEN,
        make_inputs,
        lambda own: with_workspace(
            op, shared, {"y": torch.empty_like(own[0])}, x=own[0], weights=own[1], chosen=own[2], **stacks
        ),
        {"vLLM": peer(lambda x, *routing: [theirs(x, *stacks.values(), *routing)])} if theirs else {},
        flops=6 * tokens * TOP_K * HIDDEN * INTERMEDIATE,
    )


def latent_case(batch: int, tokens: int, heads: int, keys: int, **fields: object) -> Case:
    op = kjit.compile(
        {"op": "latent_attention", "heads": heads, "page_size": PAGE, "scale": 192**-0.5, **fields}
    )
    pages, width = batch * keys // PAGE, LATENT + ROTARY
    table = integers(torch.randperm(pages).tolist()).view(batch, -1)
    batches = {"offsets": integers([0, *accumulate([tokens] * batch)]), "lengths": integers([keys] * batch)}
    outputs = {"output": random(batch * tokens, heads, LATENT)}
    shared: dict[str, torch.Tensor] = {}
    return Case(
        "latent_attention",
        f"{batch} x {tokens} x {heads} heads, of {keys}",
        2 * batch * (keys * width + tokens * heads * (width + LATENT)),
        lambda: (random(batch * tokens, heads, width), random(pages, PAGE, width)),
        lambda own: with_workspace(
            op, shared, outputs, query=own[0], cache=own[1], page_table=table, **batches
        ),
        {},
        flops=batch * heads * (width + LATENT) * tokens * (2 * keys - tokens + 1),
    )


def cases() -> Iterator[Case]:
    for name, fields in FORMATS.items():
        stacks = expert_weights(fields)
        yield from (experts_case(name, fields, stacks, tokens) for tokens in TOKENS)
    for batch, tokens, heads in ((1, 1, 16), (128, 1, 16), (128, 4, 16), (1, 1, 128), (128, 1, 128)):
        yield latent_case(batch, tokens, heads, 4096)
