"""Ops with snippets, beside FlexAttention, cuBLASLt's fused GELU and torch.compile."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import kjit
import torch
from case import Case, Contender, Tensors, eager_and_compiled, peer, random, writing
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import rms_norm, silu

TOKENS, QUERY_HEADS, KV_HEADS, DIM, HIDDEN = 8192, 32, 8, 128, 4096
DOCUMENTS = (310, 2050, 777, 1500, 129, 1826, 1100, 500)
HEADS = {"query_heads": QUERY_HEADS, "kv_heads": KV_HEADS, "head_dim": DIM}
ALIBI = {"inputs": {"slope": "f32"}, "score": "score - slope[head] * (query - key)"}
SAME_DOCUMENT = {"inputs": {"document": "i32"}, "mask": "document[query] == document[key]"}
FUSED_NORM = {
    "op": "rowwise",
    "width": HIDDEN,
    "inputs": {"gate": "bf16", "up": "bf16", "weight": "bf16"},
    "body": "float x = silu(gate) * up; return x * rsqrtf(row_mean(x * x) + 1e-6f) * weight;",
}


def slopes() -> torch.Tensor:
    return torch.exp2(-8 * torch.arange(1, QUERY_HEADS + 1, device="cuda") / QUERY_HEADS)


def attention(spec: dict[str, Any], **own: torch.Tensor) -> Contender:
    op = kjit.compile(HEADS | spec)

    def prepare(inputs: Tensors) -> Callable[[], Tensors]:
        arguments = dict(zip(("query", "key_cache", "value_cache"), inputs, strict=True)) | own
        output = torch.empty_like(inputs[0])
        workspace = output.new_empty(op.workspace_bytes(**arguments, output=output), dtype=torch.uint8)
        return writing(op, {"output": output}, workspace=workspace, **arguments)

    return prepare


def flex(mask: Callable[..., torch.Tensor], score: Callable[..., torch.Tensor] | None) -> Contender:
    """Its mask of blocks is made beforehand, and not timed."""
    blocks = create_block_mask(mask, None, None, TOKENS, TOKENS)
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Tensors:
        heads = query.transpose(0, 1)[None], key[None], value[None]
        return [compiled(*heads, score_mod=score, block_mask=blocks, enable_gqa=True)[0].transpose(0, 1)]

    return peer(attend)


def prefill_case(name: str, lengths: tuple[int, ...], ours: Contender, peers: dict[str, Contender]) -> Case:
    return Case(
        "prefill_attention (snippets)",
        f"{name}, {QUERY_HEADS}/{KV_HEADS} x {TOKENS} x {DIM}",
        4 * (QUERY_HEADS + KV_HEADS) * TOKENS * DIM,
        lambda: (random(TOKENS, QUERY_HEADS, DIM), *random(2, KV_HEADS, TOKENS, DIM)),
        ours,
        peers,
        flops=2 * QUERY_HEADS * DIM * sum(length**2 for length in lengths),
    )


def prefill_cases() -> Iterator[Case]:
    prefill, slope = {"op": "prefill_attention"}, slopes()
    document = torch.repeat_interleave(torch.tensor(DOCUMENTS)).int().cuda()
    plain = flex(lambda b, h, query, key: key <= query, None)
    alibi = flex(
        lambda b, h, query, key: key <= query,
        lambda score, b, h, query, key: score - slope[h] * (query - key),
    )
    documents = flex(lambda b, h, query, key: (key <= query) & (document[query] == document[key]), None)
    yield prefill_case("causal", (TOKENS,), attention(prefill), {"FlexAttention": plain})
    yield prefill_case("ALiBi", (TOKENS,), attention(prefill | ALIBI, slope=slope), {"FlexAttention": alibi})
    ours = attention(prefill | SAME_DOCUMENT, document=document)
    yield prefill_case("eight documents", DOCUMENTS, ours, {"FlexAttention": documents})


def decode_case(batch: int) -> Case:
    decode = {"op": "decode_attention"}
    return Case(
        "decode_attention (ALiBi)",
        f"{batch} x {QUERY_HEADS}/{KV_HEADS} x {TOKENS} x {DIM}",
        4 * batch * KV_HEADS * TOKENS * DIM,
        lambda: (random(batch, QUERY_HEADS, DIM), *random(2, batch, KV_HEADS, TOKENS, DIM)),
        attention(decode | ALIBI, slope=slopes()),
        {},
        {"kjit, no snippet": attention(decode)},
        comparable=False,
    )


def gelu_case(function: str) -> Case:
    rows, inputs, outputs = 4096, 1024, 4096
    op = kjit.compile(
        {
            "op": "linear",
            "in_features": inputs,
            "out_features": outputs,
            "bias": True,
            "epilogue": f"{function}(value)",
        }
    )
    return Case(
        "linear (epilogue)",
        f"{rows} x {inputs} to {outputs}, {function}",
        2 * (outputs * inputs + rows * (outputs + inputs)),
        lambda: (random(rows, inputs), random(outputs, inputs) / 32, random(outputs)),
        lambda tensors: writing(
            op, {"y": random(rows, outputs)}, x=tensors[0], weight=tensors[1], bias=tensors[2]
        ),
        {
            "cuBLASLt": peer(
                lambda x, weight, bias: [torch._addmm_activation(bias, x, weight.T, use_gelu=True)]
            )
        },
        flops=2 * rows * outputs * inputs,
    )


def fused_norm_case(rows: int) -> Case:
    op = kjit.compile(FUSED_NORM)
    return Case(
        "rowwise (SiLU-mul and RMSNorm)",
        f"{rows} x {HIDDEN}",
        6 * rows * HIDDEN,
        lambda: (random(rows, HIDDEN), random(rows, HIDDEN), random(HIDDEN)),
        lambda inputs: writing(
            op, {"y": torch.empty_like(inputs[0])}, gate=inputs[0], up=inputs[1], weight=inputs[2]
        ),
        eager_and_compiled(lambda gate, up, weight: [rms_norm(silu(gate) * up, (HIDDEN,), weight, 1e-6)]),
    )


def compile_seconds() -> dict[str, float]:
    """From a spec whose snippet is new to a loaded op."""
    layer = {"in_features": 1024, "out_features": 4096, "epilogue": "gelu(value)"}
    specs: dict[str, dict[str, Any]] = {
        "rowwise": FUSED_NORM,
        "decode_attention": HEADS | ALIBI,
        "prefill_attention": HEADS | ALIBI,
        "linear": layer,
        "quant_linear": layer | {"bits": 4},
        "experts": {
            "experts": 8,
            "top_k": 2,
            "hidden": 1024,
            "intermediate": 512,
            "epilogue": "gelu(gate) * up",
        },
    }

    def seconds(name: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            compiler, start = kjit.Compiler(cache_dir=folder), time.perf_counter()
            compiler.compile(specs[name] | {"op": name})
            return time.perf_counter() - start

    return {name: round(statistics.median(seconds(name) for _ in range(3)), 2) for name in specs}


def cases() -> Iterator[Case]:
    yield from prefill_cases()
    yield from map(decode_case, (1, 16))
    yield from map(gelu_case, ("gelu_tanh", "gelu"))
    yield from map(fused_norm_case, (1, 64, 8192))
