"""What drafts from the context gain a real model where it repeats a text, and cost it where it does not."""

import json
import statistics
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kjit
import served
import transformers
from decoder import Row, test_models

DRAFTS, MOST_TOKENS, RUNS = 7, 256, 9


def median_rate(run: Callable[[], float]) -> int:
    return round(statistics.median(run() for _ in range(RUNS)))


def decoder_rate(decoder: kjit.Decoder, prompt: list[int]) -> float:
    decoder.reset()
    decoder.prefill(prompt)
    decoder.logits()
    start = time.perf_counter()
    tokens = decoder.generate(max_tokens=MOST_TOKENS)
    return len(tokens) / (time.perf_counter() - start)


def client_rate(url: str, prompt: list[int]) -> float:
    """From a stream's first token to its last, since the decoder's rate has no prefill either."""
    body = {"prompt": prompt, "max_tokens": MOST_TOKENS, "temperature": 0, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as lines:
        *chunks, (_, usage) = ((time.perf_counter(), line) for line in lines if line.startswith(b"data: {"))
    return float(json.loads(usage[6:])["usage"]["completion_tokens"] - 1) / (chunks[-1][0] - chunks[0][0])


def measure(folder: Path) -> list[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = kjit.Model(folder)
    plain, drafting = kjit.Decoder(model), kjit.Decoder(model, drafts=DRAFTS)

    def row(name: str, question: str, urls: list[str]) -> Row:
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        before = drafting.draft_counts
        rates = [median_rate(partial(decoder_rate, each, prompt)) for each in (plain, drafting)]
        checked, accepted = (
            (now - then) // RUNS for now, then in zip(drafting.draft_counts, before, strict=True)
        )
        return {
            "prompt": name,
            "tokens": plain.position - len(prompt),
            "checked": checked,
            "accepted": accepted,
            "decoder": rates,
            "served": [median_rate(partial(client_rate, url, prompt)) for url in urls],
        }

    questions = {"Repeat a paragraph": f"Repeat this text exactly: {test_models().PASSAGE}"}
    questions |= {each: each for each in ("Why is the sea salty?", "Write a short story about a fox.")}
    with (
        served.server(folder, None, "--cache-tokens=16384") as plain_url,
        served.server(folder, None, "--cache-tokens=16384", f"--drafts={DRAFTS}") as drafting_url,
    ):
        return [row(name, question, [plain_url, drafting_url]) for name, question in questions.items()]
