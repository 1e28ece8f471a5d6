"""The KV cache in FP8, and prefixes in host memory. Usage: caches.py SMOLLM2_FOLDER"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import kjit
import loads
import served
import torch
import transformers
from decoder import Row, bench, seconds
from shapes import QWEN3_8B

LLAMA_3_1_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
DTYPES = ("bf16", "e4m3")
LONG_PROMPT, WINDOW, EVICTED = 16384, 8192, 32000
TOKEN_BYTES = 36 * 2 * 8 * 128 * 2  # in a cache of Qwen3-8B
PUBLISHED = {(2048, 128): 28312, (1000, 1000): 15220}  # by TensorRT-LLM


def long_context() -> list[Row]:
    flags = "--format=int4", f"--prompt={LONG_PROMPT}"
    runs = (bench(QWEN3_8B, *flags, f"--cache-dtype={dtype}") for dtype in DTYPES)
    return [
        {"dtype": run["cache_dtype"], "prefill": round(run["prefill"]), "decode": round(run["decode"])}
        for run in runs
    ]


def bursts() -> list[Row]:
    flags = "--format=fp8", "--cache-dtype=e4m3"
    return [
        {
            "requests": requests,
            "tokens": tokens,
            "published": theirs,
            "kjit": loads.rate(LLAMA_3_1_8B, requests, tokens, tokens, *flags),
        }
        for (requests, tokens), theirs in PUBLISHED.items()
    ]


def divergence(folder: Path) -> Row:
    """Of an FP8 cache from one in bf16, over a window of Python's manual."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode("\n".join(topics.values()), truncation=True, max_length=WINDOW)
    model = kjit.Model(folder)

    def log_probs(dtype: str) -> torch.Tensor:
        cache = kjit.Cache(model, sequences=1, max_context=WINDOW, dtype=dtype)
        logits = torch.empty(WINDOW, model.vocabulary, device="cuda")
        model.forward(cache, [(cache.add(), tokens, WINDOW)], out=logits)
        return logits.log_softmax(1)

    exact, rounded = map(log_probs, DTYPES)
    each = (exact.exp() * (exact - rounded)).sum(1)
    return {
        "kl": round(float(each.mean()), 5),
        "kl_at_end": round(float(each[-1024:].mean()), 5),
        "same_top": round(float((exact.argmax(1) == rounded.argmax(1)).float().mean()), 3),
    }


def copy_rate() -> float:
    host = torch.empty(1 << 31, dtype=torch.uint8, pin_memory=True)
    on_gpu = host.cuda()
    return len(host) / min(seconds(lambda: on_gpu.copy_(host)) for _ in range(3))


def restore(folder: Path) -> Row:
    """Two contexts take turns in a cache that has room for one."""
    contexts = [random.choices(range(served.VOCABULARY), k=EVICTED + 1) for _ in range(2)]
    room = EVICTED + 256
    with kjit.Scheduler(
        kjit.Model(folder), sequences=4, tokens=room, host_cache_bytes=20 << 30, engine="composed"
    ) as scheduler:

        def ask(prompt: list[int], tokens: int = 1) -> tuple[float, object]:
            begin = time.perf_counter()
            reply = scheduler.submit(prompt, max_tokens=tokens, log_probs=5, temperature=0, end_tokens=[])
            reply.result()
            return time.perf_counter() - begin, reply.log_probs

        computed, _, (kept, expected) = (ask(contexts[0]) for _ in range(3))
        ask(contexts[1], 100)
        back, found = ask(contexts[0])
    if found != expected:
        raise SystemExit("a context came back with other bits")
    size = EVICTED * TOKEN_BYTES
    return {
        "computed": round(computed[0], 3),
        "seconds": round(back, 3),
        "rate": round(size / (back - kept) / 1e9, 1),
        "copy_rate": round(copy_rate() / 1e9, 1),
    }


def measure(real_model: Path) -> Row:
    found = {"long": long_context(), "bursts": bursts()} | divergence(real_model)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        served.write_weights(Path(scratch), QWEN3_8B)
        return {"fp8_cache": found, "host_cache": restore(Path(scratch))}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
