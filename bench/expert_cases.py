"""Qwen3-30B-A3B's experts and DeepSeek's latent attention, beside vLLM's kernels if that is installed."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import kjit
import torch
from batch_cases import integers, with_workspace
from case import Case, Contender, Tensors, peer, random, vllm_module

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
TOKENS = (1, 16, 128, 4096)
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "INT4": {"bits": 4, "group_size": 128},
    "FP8": {"bits": 8, "group_size": 128, "fp8": True},
}
LATENT, ROTARY, PAGE = 512, 64, 16
FLASH_MLA_PAGE = 64  # the only size that it takes
SCALE = 192**-0.5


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

    theirs = None if fields else vllm_module("model_executor.layers.fused_moe.fused_moe")
    used = 1 - (1 - TOP_K / EXPERTS) ** tokens
    return Case(
        f"experts ({name})",
        f"{tokens} x {TOP_K} of {EXPERTS}, {HIDDEN} to {INTERMEDIATE}",
        round(used * sum(stack.nbytes for stack in stacks.values())) + 4 * tokens * HIDDEN,
        make_inputs,
        lambda own: with_workspace(
            op, shared, {"y": torch.empty_like(own[0])}, x=own[0], weights=own[1], chosen=own[2], **stacks
        ),
        {"vLLM": peer(lambda x, *routing: [theirs.fused_experts(x, *stacks.values(), *routing)])}
        if theirs
        else {},
        flops=6 * tokens * TOP_K * HIDDEN * INTERMEDIATE,
    )


def flash_mla(table: torch.Tensor, lengths: torch.Tensor) -> dict[str, Contender]:
    """It gets the same keys in pages of its own. It plans once, outside the timed calls."""
    module = vllm_module("third_party.flashmla.flash_mla_interface")
    if module is None:
        return {}
    plan = module.get_mla_metadata()[0]

    def contender(inputs: Tensors) -> Callable[[], Tensors]:
        query = inputs[0].unflatten(0, (len(table), -1))
        in_order = inputs[1][table].view(-1, FLASH_MLA_PAGE, 1, LATENT + ROTARY)
        order = torch.randperm(len(in_order), device="cuda")
        cache, its_table = in_order[order], order.argsort().int().view(len(table), -1)
        return lambda: module.flash_mla_with_kvcache(
            query, cache, its_table, lengths, LATENT, plan, softmax_scale=SCALE, causal=True
        )[:1]

    return {"FlashMLA": contender}


def latent_case(batch: int, tokens: int, heads: int, keys: int) -> Case:
    op = kjit.compile({"op": "latent_attention", "heads": heads, "page_size": PAGE, "scale": SCALE})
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
        flash_mla(table, batches["lengths"]),
        flops=batch * heads * (width + LATENT) * tokens * (2 * keys - tokens + 1),
    )


def cases() -> Iterator[Case]:
    for name, fields in FORMATS.items():
        stacks = expert_weights(fields)
        yield from (experts_case(name, fields, stacks, tokens) for tokens in TOKENS)
    for batch, tokens, heads in ((1, 1, 16), (128, 1, 16), (128, 4, 16), (1, 1, 128), (128, 1, 128)):
        yield latent_case(batch, tokens, heads, 4096)
