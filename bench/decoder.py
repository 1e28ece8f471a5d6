"""A whole model of Qwen3.5-0.8B's shape with random weights, beside transformers, by the wall clock."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kjit
import torch
import transformers

PROMPT, LONG_PROMPT, GENERATED = 520, 32768, 128

Rates = dict[str, int]  # tokens a second


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_rates(run: Callable[[], tuple[float, float]], repeats: int) -> Rates:
    run()
    prefill, decode = zip(*(run() for _ in range(repeats)), strict=True)
    return {"prefill": round(statistics.median(prefill)), "decode": round(statistics.median(decode))}


def kjit_rates(decoder: kjit.Decoder, length: int, repeats: int) -> Rates:
    prompt = torch.randint(decoder.vocabulary, (length,)).tolist()

    def run() -> tuple[float, float]:
        decoder.reset()
        times = [time.perf_counter()]
        decoder.generate(
            prompt,
            max_tokens=GENERATED + 1,
            end_tokens=[],
            on_token=lambda _: times.append(time.perf_counter()),
        )
        decoder.logits()  # so that the next run does not wait for this one's last step
        return length / (times[1] - times[0]), GENERATED / (times[-1] - times[1])

    return median_rates(run, repeats)


def transformers_rates(folder: Path, steps: int = 16) -> Rates:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")

    def generating(count: int) -> float:
        return seconds(lambda: model.generate(prompt, max_new_tokens=count, do_sample=False).tolist())

    def run() -> tuple[float, float]:
        first = generating(1)
        return PROMPT / first, steps / (generating(steps + 1) - first)

    return median_rates(run, 3)


def measure(folder: Path) -> dict[str, object]:
    decoder = kjit.Decoder(folder, max_context=LONG_PROMPT + GENERATED + 1)
    command = [sys.executable, "-m", "kjit", "generate", str(folder), "--tokens=1,2,3", "--max-tokens=1"]
    starts = [seconds(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(3)]
    return {
        "rates": {
            f"kjit, {PROMPT:,} tokens": kjit_rates(decoder, PROMPT, 7),
            f"kjit, {LONG_PROMPT:,} tokens": kjit_rates(decoder, LONG_PROMPT, 3),
            f"transformers {transformers.__version__}, {PROMPT:,} tokens": transformers_rates(folder),
        },
        "first_token_seconds": round(statistics.median(starts), 2),
    }


def measure_random_model() -> dict[str, object]:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "python" / "tests"))
    import models

    with tempfile.TemporaryDirectory() as folder:
        return measure(models.save_random("qwen3_5 0.8B", Path(folder), "cuda"))


if __name__ == "__main__":
    print(measure_random_model())
