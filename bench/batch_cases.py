"""Ragged batches: attention beside FlashAttention 3 if vLLM is installed, sampling and the recurrences."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import kjit
import torch
from case import Case, Contender, Tensors, peer, random, vllm_module, writing

PAGE, QUERY_HEADS, KV_HEADS, DIM = 16, 32, 8, 128

# Each sequence's new tokens and keys.
MIXES = {
    "16 x 512 of 512": [(512, 512)] * 16,
    "1 x 4096 of 4096": [(4096, 4096)],
    "1 x 2048 of 8192": [(2048, 8192)],
    "64 x 4 of 2048": [(4, 2048)] * 64,
    "1 x 1024 of 1024, 127 x 1 of 1500": [(1024, 1024)] + [(1, 1500)] * 127,
}
SKEWED = {"1 x 4 of 32768, 31 x 1 of 500": [(4, 32768)] + [(1, 500)] * 31}


def integers(values: Any) -> torch.Tensor:
    return torch.tensor(list(values), device="cuda", dtype=torch.int32)


def with_workspace(
    op: kjit.Op, shared: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor], **inputs: torch.Tensor
) -> Callable[[], Tensors]:
    """Calls share one workspace, as the peers' do through PyTorch's allocator."""
    if not shared:
        shared["workspace"] = torch.empty(
            op.workspace_bytes(**inputs, **outputs), device="cuda", dtype=torch.uint8
        )
    return writing(op, outputs, **shared, **inputs)


def flash_attention_3() -> Any:
    module = vllm_module("vllm_flash_attn")
    return module and module.flash_attn_varlen_func


def attention_case(kind: str, name: str, sequences: list[tuple[int, int]]) -> Case:
    new, keys = zip(*sequences, strict=True)
    offsets, lengths = integers([0, *accumulate(new)]), integers(keys)
    pages = [-(-length // PAGE) for length in keys]
    table = torch.nn.utils.rnn.pad_sequence(
        integers(torch.randperm(sum(pages))).split(pages), batch_first=True
    )
    output = random(sum(new), QUERY_HEADS, DIM)

    def ours(**fields: object) -> Contender:
        heads = {"query_heads": QUERY_HEADS, "kv_heads": KV_HEADS, "head_dim": DIM, "page_size": PAGE}
        op = kjit.compile({"op": "prefill_attention", **heads, **fields})
        shared: dict[str, torch.Tensor] = {}
        return lambda tensors: with_workspace(
            op,
            shared,
            {"output": torch.empty_like(output) if fields else output},
            query=tensors[0],
            key_cache=tensors[1].transpose(1, 2),
            value_cache=tensors[2].transpose(1, 2),
            offsets=offsets,
            lengths=lengths,
            page_table=table,
        )

    batch = {
        "max_seqlen_q": max(new),
        "cu_seqlens_q": offsets,
        "max_seqlen_k": max(keys),
        "seqused_k": lengths,
    }
    theirs = flash_attention_3()
    flash = peer(lambda *tensors: [theirs(*tensors, **batch, block_table=table, causal=True, fa_version=3)])
    return Case(
        f"prefill_attention ({kind})",
        name,
        4 * DIM * (sum(keys) * KV_HEADS + sum(new) * QUERY_HEADS),
        lambda: (random(*output.shape), *random(2, sum(pages), PAGE, KV_HEADS, DIM)),
        ours(),
        {"FlashAttention 3": flash} if theirs else {},
        {"kjit, invariant": ours(batch_invariant=True)},
        flops=sum(2 * QUERY_HEADS * DIM * count * (2 * length - count + 1) for count, length in sequences),
    )


def cut_in_torch(
    logits: torch.Tensor, temperatures: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor
) -> torch.Tensor:
    ordered, order = (logits / temperatures[:, None]).sort(descending=True)
    ranks = torch.arange(logits.shape[1], device="cuda")
    shares = ordered.masked_fill((ranks >= top_ks[:, None]) & (top_ks[:, None] > 0), -torch.inf).softmax(-1)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= top_ps[:, None], 0)
    return order.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True))


def sample_case(rows: int, name: str, top_ks: list[int]) -> Case:
    """The draws differ, so their outputs are not compared."""
    vocabulary = 128256
    op = kjit.compile({"op": "sample", "vocabulary": vocabulary})
    settings = {
        "temperatures": torch.rand(rows, device="cuda") + 0.5,
        "top_ks": integers(top_ks * rows)[:rows],
        "top_ps": torch.rand(rows, device="cuda") * 0.19 + 0.8,
    }
    shared: dict[str, torch.Tensor] = {}
    seeds, tokens = integers(range(rows)), integers(range(rows))
    return Case(
        "sample",
        f"{rows} x {vocabulary}, {name}",
        4 * rows * vocabulary,
        lambda: [2 * torch.randn(rows, vocabulary, device="cuda")],
        lambda tensors: with_workspace(
            op, shared, {"tokens": tokens}, logits=tensors[0], seeds=seeds, **settings
        ),
        {"PyTorch eager": peer(lambda logits: [cut_in_torch(logits, **settings)])},
        comparable=False,
    )


def delta_case(sequences: int, tokens_each: int) -> Case:
    """At Qwen3.5-4B's heads."""
    tokens, key_heads, heads = sequences * tokens_each, 16, 32
    offsets, slots = integers(range(0, tokens + 1, tokens_each)), integers(torch.randperm(sequences))
    inputs = {
        "query": random(tokens, key_heads, DIM),
        "key": random(tokens, key_heads, DIM),
        "value": random(tokens, heads, DIM),
        "a": random(tokens, heads),
        "b": random(tokens, heads),
        "a_log": random(heads).float(),
        "dt_bias": random(heads).float(),
    }

    def ours(**fields: object) -> Contender:
        shape = {"key_heads": key_heads, "value_heads": heads, "key_dim": DIM, "value_dim": DIM}
        op = kjit.compile({"op": "delta_rule", **shape, **fields})
        shared: dict[str, torch.Tensor] = {}
        outputs = {"output": random(tokens, heads, DIM)}
        return lambda tensors: with_workspace(
            op, shared, outputs, state=tensors[0].clone(), offsets=offsets, slots=slots, **inputs
        )

    return Case(
        "delta_rule",
        f"{sequences} x {tokens_each}",
        8 * sequences * heads * DIM * DIM,
        lambda: [torch.randn(sequences, heads, DIM, DIM, device="cuda")],
        ours(),
        {},
        {"kjit, invariant": ours(batch_invariant=True)},
    )


def mamba_case(sequences: int, tokens_each: int) -> Case:
    """At Nemotron 3 Nano's heads."""
    tokens, heads, groups, head_dim = sequences * tokens_each, 64, 8, 64
    op = kjit.compile(
        {"op": "mamba2", "heads": heads, "groups": groups, "head_dim": head_dim, "state_dim": DIM}
    )
    arguments = (
        {"offsets": integers(range(0, tokens + 1, tokens_each)), "slots": integers(torch.randperm(sequences))}
        | {name: random(tokens, groups, DIM) for name in ("b", "c")}
        | {name: random(heads).float() for name in ("a_log", "dt_bias", "d")}
        | {"x": random(tokens, heads, head_dim), "dt": random(tokens, heads)}
    )
    return Case(
        "mamba2",
        f"{sequences} x {tokens_each}",
        8 * sequences * heads * head_dim * DIM,
        lambda: [torch.randn(sequences, heads, head_dim, DIM, device="cuda")],
        lambda tensors: writing(
            op, {"y": random(tokens, heads, head_dim)}, state=tensors[0].clone(), **arguments
        ),
        {},
    )


def cases() -> Iterator[Case]:
    yield from (attention_case("paged", *mix) for mix in MIXES.items())
    yield from (attention_case("skewed", *mix) for mix in SKEWED.items())
    for rows in (1, 128):
        yield sample_case(rows, "top-k of 20 to 100", [50, 20, 100, 40])
        yield sample_case(rows, "top-p alone", [0])
    yield sample_case(128, "top-k of 0 to 1000", [0, 1, 40, 200, 1000])
    yield from (delta_case(*shape) for shape in ((128, 1), (32, 4), (4, 500)))
    yield from (mamba_case(*shape) for shape in ((128, 1), (32, 4), (4, 500)))
