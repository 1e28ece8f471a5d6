"""One layer's step for a mixed batch, as one graph: serving_step.cpp in Python, on PyTorch's tensors."""

from dataclasses import dataclass

import kjit
import torch

QUERY_HEADS, KV_HEADS, DIM = 32, 8, 128
PAGE_SIZE, PAGES_EACH, BATCH = 16, 8, 3
MOST_TOKENS = 64  # of a step


@dataclass
class Request:
    prompt: int
    cached: int = 0


def page_of(sequence: int, index: int) -> int:
    return index * BATCH + sequence


def schedule(requests: list[Request]) -> dict[str, list[int]]:
    """A step takes what fits of each prompt, and one token of a request that is past it."""
    offsets = [0]
    positions: list[int] = []
    slots: list[int] = []
    for sequence, request in enumerate(requests):
        count = min(max(request.prompt - request.cached, 1), MOST_TOKENS - len(positions))
        new = range(request.cached, request.cached + count)
        positions += new
        slots += (page_of(sequence, at // PAGE_SIZE) * PAGE_SIZE + at % PAGE_SIZE for at in new)
        offsets.append(len(positions))
        request.cached += count
    padding = MOST_TOKENS - len(positions)
    return {
        "offsets": offsets,
        "lengths": [request.cached for request in requests],
        "positions": positions + [0] * padding,
        "slots": slots + [-1] * padding,  # padding is not stored
    }


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, device="cuda", dtype=dtype)


def main() -> None:
    heads = {"query_heads": QUERY_HEADS, "kv_heads": KV_HEADS, "head_dim": DIM}
    qkv = kjit.compile(
        {"op": "qkv_postprocess", **heads, "normalize_value": False, "weight": "none", "write_cache": True}
    )
    attention = kjit.compile({"op": "prefill_attention", **heads, "page_size": PAGE_SIZE})

    packed = zeros(MOST_TOKENS, (QUERY_HEADS + 2 * KV_HEADS) * DIM)
    query, output = zeros(2, MOST_TOKENS, QUERY_HEADS, DIM)
    keys, values = zeros(2, BATCH * PAGES_EACH, KV_HEADS, PAGE_SIZE, DIM)
    sizes = {"offsets": BATCH + 1, "lengths": BATCH, "positions": MOST_TOKENS, "slots": MOST_TOKENS}
    batch = {name: zeros(size, dtype=torch.int32) for name, size in sizes.items()}
    pages = [[page_of(sequence, index) for index in range(PAGES_EACH)] for sequence in range(BATCH)]

    shared = {"query": query, "key_cache": keys, "value_cache": values}
    attend = shared | {
        "output": output,
        "offsets": batch["offsets"],
        "lengths": batch["lengths"],
        "page_table": torch.tensor(pages, device="cuda"),
    }
    workspace = zeros(attention.workspace_bytes(**attend), dtype=torch.uint8)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        qkv(packed=packed, positions=batch["positions"], slots=batch["slots"], **shared)
        attention(workspace=workspace, **attend)

    requests = [Request(5), Request(100), Request(40)]
    for _ in range(4):
        step = schedule(requests)
        for name, numbers in step.items():
            batch[name].copy_(torch.tensor(numbers))
        # In place of a projection: queries and keys of zero, and a value that is the token's position.
        packed[:, -KV_HEADS * DIM :] = batch["positions"][:, None]
        graph.replay()

        # All keys weigh the same, so a token gets the mean of the positions up to its own.
        tokens = step["offsets"][-1]
        if not torch.equal(output[:tokens, 0, 0].float(), batch["positions"][:tokens] / 2):
            raise SystemExit("a token's result is not the mean of its values")
        counts = batch["offsets"].diff().tolist()
        print(", ".join(f"{new} new of {keys}" for new, keys in zip(counts, step["lengths"], strict=True)))


if __name__ == "__main__":
    main()
