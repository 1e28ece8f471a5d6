"""Attention beside cuDNN and FlashAttention 2, and merge_attention beside PyTorch."""

from collections.abc import Callable, Iterator

import kjit
import torch
from case import Case, Contender, Tensors, eager_and_compiled, peer, random, writing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

PAGE = 16

# batch, query heads, KV heads, keys, dim
SHAPES = (
    (1, 32, 32, 2048, 128),
    (1, 32, 8, 2048, 128),
    (1, 64, 8, 2048, 128),
    (1, 16, 1, 2048, 128),
    (1, 32, 8, 32768, 128),
    (1, 8, 2, 8192, 256),
    (16, 32, 8, 4096, 128),
    (64, 64, 8, 4096, 128),
    (256, 32, 8, 512, 128),
)


def backend(which: SDPBackend) -> Contender:
    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Tensors:
        with sdpa_kernel(which):
            return [scaled_dot_product_attention(query[:, :, None], key, value, enable_gqa=True)]

    return peer(attend)


def in_pages(cache: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    in_order = cache.unflatten(2, (-1, PAGE)).transpose(1, 2).flatten(0, 1)
    return in_order[table.flatten().argsort()].contiguous()


def ours(lengths: bool = False, paged: bool = False, fp8: bool = False) -> Contender:
    """Its calls share one output and one workspace, as the peers' do through PyTorch's allocator."""
    shared: dict[str, torch.Tensor] = {}

    def prepare(inputs: Tensors) -> Callable[[], Tensors]:
        query, key, value = inputs
        batch, kv_heads, keys, dim = key.shape
        spec = {
            "op": "decode_attention",
            "query_heads": query.shape[1],
            "kv_heads": kv_heads,
            "head_dim": dim,
        }
        op = kjit.compile(spec | {"page_size": PAGE if paged else 0, "cache_dtype": "e4m3" if fp8 else None})
        arguments = {"query": query}
        if lengths:
            arguments["lengths"] = torch.full((batch,), keys, device="cuda", dtype=torch.int32)
        if paged:
            table = torch.randperm(batch * keys // PAGE, device="cuda", dtype=torch.int32).view(batch, -1)
            arguments["page_table"], key, value = table, in_pages(key, table), in_pages(value, table)
        dtype = torch.float8_e4m3fn if fp8 else key.dtype
        arguments |= {"key_cache": key.to(dtype), "value_cache": value.to(dtype)}
        if not shared:
            shared["output"] = torch.empty_like(query)
            size = op.workspace_bytes(**arguments, **shared)
            shared["workspace"] = torch.empty(size, device="cuda", dtype=torch.uint8)
        return writing(op, {"output": shared["output"]}, workspace=shared["workspace"], **arguments)

    return prepare


def attention_case(shape: tuple[int, int, int, int, int], fp8: bool = False) -> Case:
    batch, query_heads, kv_heads, keys, dim = shape

    def cache() -> torch.Tensor:
        values = random(batch, kv_heads, keys, dim)
        return values.to(torch.float8_e4m3fn).to(values.dtype) if fp8 else values

    return Case(
        "decode_attention (FP8)" if fp8 else "decode_attention",
        f"{batch} x {query_heads}/{kv_heads} x {keys} x {dim}",
        (2 if fp8 else 4) * batch * kv_heads * keys * dim,
        lambda: (random(batch, query_heads, dim), cache(), cache()),
        ours(fp8=fp8),
        {
            "cuDNN": backend(SDPBackend.CUDNN_ATTENTION),
            "FlashAttention 2": backend(SDPBackend.FLASH_ATTENTION),
        },
        {
            "kjit, lengths": ours(lengths=True, fp8=fp8),
            "kjit, pages": ours(lengths=True, paged=True, fp8=fp8),
        },
    )


def causal(which: SDPBackend) -> Contender:
    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Tensors:
        with sdpa_kernel(which):
            heads = query.transpose(0, 1)[None], key[None], value[None]
            return [scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)[0].transpose(0, 1)]

    return peer(attend)


def prefill_case(shape: tuple[int, int, int, int]) -> Case:
    query_heads, kv_heads, tokens, dim = shape
    op = kjit.compile(
        {"op": "prefill_attention", "query_heads": query_heads, "kv_heads": kv_heads, "head_dim": dim}
    )
    return Case(
        "prefill_attention",
        f"1 x {query_heads}/{kv_heads} x {tokens} x {dim}",
        4 * (query_heads + kv_heads) * tokens * dim,
        lambda: (random(tokens, query_heads, dim), *random(2, kv_heads, tokens, dim)),
        lambda inputs: writing(
            op,
            {"output": torch.empty_like(inputs[0])},
            query=inputs[0],
            key_cache=inputs[1],
            value_cache=inputs[2],
        ),
        {"cuDNN": causal(SDPBackend.CUDNN_ATTENTION), "FlashAttention 2": causal(SDPBackend.FLASH_ATTENTION)},
        flops=2 * query_heads * tokens * tokens * dim,
    )


def merge_in_torch(parts: torch.Tensor, part_lse: torch.Tensor) -> Tensors:
    return [(parts * part_lse.softmax(0)[..., None]).sum(0).to(parts.dtype)]


def merge_case(batch: int) -> Case:
    parts, heads, dim = 8, 32, 128
    op = kjit.compile({"op": "merge_attention", "heads": heads, "head_dim": dim})
    return Case(
        "merge_attention",
        f"{parts} x {batch} x {heads} x {dim}",
        2 * (parts + 1) * batch * heads * dim,
        lambda: (random(parts, batch, heads, dim), random(parts, batch, heads).float()),
        lambda inputs: writing(
            op, {"output": random(batch, heads, dim)}, parts=inputs[0], part_lse=inputs[1]
        ),
        eager_and_compiled(merge_in_torch),
    )


def cases() -> Iterator[Case]:
    yield from map(attention_case, SHAPES)
    yield attention_case((64, 64, 8, 4096, 128), fp8=True)
    yield from map(prefill_case, ((8, 2, 520, 256), (32, 8, 4096, 128)))
    yield from map(merge_case, (1, 256))
