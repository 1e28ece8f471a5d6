"""kjit's attention as a back end of transformers. It takes the masks that `sdpa` takes."""

import functools
import json
from typing import Any

import torch
import transformers

import kjit
from kjit import _interop


@functools.cache
def _compiled(spec: str, device: int) -> kjit.Op:
    return kjit.compile(spec, device=device)


def _in_rows(x: torch.Tensor) -> torch.Tensor:
    """With rows that start on 16 bytes."""
    fits = x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in x.stride()[:-1])
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _table(name: str, x: torch.Tensor, keys: int) -> tuple[str, torch.Tensor]:
    """How a snippet reads a tensor that broadcasts to [batch, heads, tokens, keys], and what it reads."""
    x = x[tuple(slice(None if step else 1) for step in x.stride()[:3])][..., :keys]
    indices = "sequence", "head", f"query - {name}.size(-1) + {name}.size(-2)", "key"
    read = ", ".join(index if size > 1 else "0" for index, size in zip(indices, x.shape, strict=True))
    return f"{name}({read})", x.expand(-1, -1, -1, keys).contiguous()


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    soft_cap: float,
    causal: bool,
) -> torch.Tensor:
    batch, heads, tokens, dim = query.shape
    keys = key.shape[2]
    spec: dict[str, Any] = {
        "dtype": _interop.dtype_name(query.dtype),
        "query_heads": heads,
        "kv_heads": key.shape[1],
        "head_dim": dim,
        "scale": scale,
        "soft_cap": soft_cap,
        "sinks": sinks is not None,
        "inputs": {},
    }
    output = query.new_empty(batch, tokens, heads, value.shape[3])
    arguments = {
        "query": _in_rows(query.transpose(1, 2).flatten(0, 1)),
        "key_cache": _in_rows(key),
        "value_cache": _in_rows(value),
        "output": output.flatten(0, 1),
        "sinks": None if sinks is None else sinks.float().contiguous(),
    }
    if tokens == 1 and value.shape[3] == dim:
        spec["op"] = "decode_attention"
    else:
        spec |= {"op": "prefill_attention", "causal": causal, "value_dim": value.shape[3]}
        arguments["offsets"] = torch.arange(0, (batch + 1) * tokens, tokens, device=query.device)
    for name, table in (("given_mask", mask), ("given_bias", bias)):
        if table is None:
            continue
        read, arguments[name] = _table(name, table, keys)
        spec["inputs"][name] = _interop.dtype_name(table.dtype)
        if table.dtype == torch.bool:
            spec["mask"] = read
        else:
            spec["score"] = f"{spec.get('score', 'score')} + {read}"
    op = _compiled(json.dumps(spec), query.device.index)
    op(**arguments, workspace=query.new_empty(op.workspace_bytes(**arguments), dtype=torch.uint8))
    return output


# As a custom op, it stays whole under torch.compile, and a backward pass through it is refused.
_attend_op = torch.library.custom_op("kjit_transformers::attend", _attend, mutates_args=())
_attend_op.register_fake(
    lambda query, key, value, *_: query.new_empty(
        query.shape[0], query.shape[2], query.shape[1], value.shape[3]
    )
)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    if dropout:
        raise kjit.InvalidArgument("kjit's attention has no dropout; call the model's eval()")
    if others.get("output_attentions"):
        raise kjit.InvalidArgument("kjit's attention does not serve output_attentions; eager does")
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        raise kjit.InvalidArgument(
            f"kjit's attention needs bf16 or f16 on a GPU, got {query.dtype} on {query.device}"
        )
    tokens, keys = query.shape[2], key.shape[2]
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and attention_mask is None and tokens > 1)
    if causal:  # any further keys are a static cache's empty places
        key, value = key[:, :, :tokens], value[:, :, :tokens]

    def rows(x: torch.Tensor | None, first: int) -> torch.Tensor | None:
        return x if x is None or x.shape[2] == 1 else x[:, :, first : first + keys]

    # Positions count among the keys, so a call has no more tokens than keys. Cross-attention may bring more.
    parts = [
        _attend_op(
            query[:, :, first : first + keys],
            key,
            value,
            rows(attention_mask, first),
            rows(position_bias, first),
            s_aux,
            scaling,
            softcap or 0.0,
            causal,
        )
        for first in (range(0, tokens, keys) if tokens > keys else [0])
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1), None


def register(name: str) -> None:
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()["sdpa"])
