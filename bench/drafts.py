"""What drafts from the context gain a real model where it repeats a text, and cost it where it does not."""

import statistics
import time
from pathlib import Path

import kjit
import transformers
from decoder import Row, test_models

DRAFTS, MOST_TOKENS, RUNS = 7, 256, 9


def measure(folder: Path) -> list[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = kjit.Model(folder)
    plain, drafting = kjit.Decoder(model), kjit.Decoder(model, drafts=DRAFTS)

    def rate(decoder: kjit.Decoder, prompt: list[int]) -> float:
        decoder.reset()
        decoder.prefill(prompt)
        decoder.logits()
        start = time.perf_counter()
        tokens = decoder.generate(max_tokens=MOST_TOKENS)
        return len(tokens) / (time.perf_counter() - start)

    def row(name: str, question: str) -> Row:
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        before = drafting.draft_counts
        rates = [(rate(plain, prompt), rate(drafting, prompt)) for _ in range(RUNS)]
        checked, accepted = (
            (now - then) // RUNS for now, then in zip(drafting.draft_counts, before, strict=True)
        )
        without, with_drafts = map(statistics.median, zip(*rates, strict=True))
        row = {
            "prompt": name,
            "tokens": plain.position - len(prompt),
            "checked": checked,
            "accepted": accepted,
        }
        return row | {"plain": round(without), "drafting": round(with_drafts)}

    questions = ("Why is the sea salty?", "Write a short story about a fox.")
    return [
        row("Repeat a paragraph", f"Repeat this text exactly: {test_models().PASSAGE}"),
        *(row(each, each) for each in questions),
    ]
