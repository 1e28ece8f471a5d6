"""What each format costs a real model in quality, and what it gains a large one in speed."""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import kjit
import torch
import transformers
from decoder import QWEN3_8B, Row, both_engines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("fp8", "int8", "int6", "int4", "int8-2:4", "int6-2:4", "int4-2:4")
WINDOW, CALIBRATION_WINDOWS = 2048, 34

Windows = list[list[int]]


def windows_of(folder: Path, text: str) -> Windows:
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    return [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]


def log_probabilities(model: kjit.Model, tokens: list[int]) -> torch.Tensor:
    """Of what follows each token but the last."""
    cache = kjit.Cache(model, sequences=1, max_context=WINDOW)
    logits = torch.empty(len(tokens), model.vocabulary, device="cuda")
    model.forward(cache, [(cache.add(), tokens, len(tokens))], out=logits)
    return logits[:-1].log_softmax(-1)


def loss_and_kl(model: kjit.Model, plain: kjit.Model, windows: Windows) -> tuple[float, float]:
    loss = kl = 0.0
    for tokens in windows:
        exact, found = log_probabilities(plain, tokens), log_probabilities(model, tokens)
        loss -= float(found[range(len(found)), tokens[1:]].sum())
        kl += float((exact.exp() * (exact - found)).sum())
    predicted = sum(len(tokens) - 1 for tokens in windows)
    return loss / predicted, kl / predicted


def measure(folder: Path) -> list[Row]:
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    manual = windows_of(folder, "\n\n".join(paragraphs))
    calibration, held_out = manual[:CALIBRATION_WINDOWS], manual[CALIBRATION_WINDOWS:]
    licence = windows_of(folder, (Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8"))
    plain = kjit.Model(folder)

    def quality(model: kjit.Model) -> Row:
        (loss, kl), (_, other_kl) = (loss_and_kl(model, plain, text) for text in (held_out, licence))
        return {"perplexity": round(math.exp(loss), 3), "kl": [round(kl, 5), round(other_kl, 5)]}

    def quantised(name: str, sequences: Windows | None) -> Row:
        with tempfile.TemporaryDirectory() as out:
            kjit.quantize(folder, out, format=name, calibration=sequences)
            return quality(kjit.Model(out))

    def speed(name: str) -> Row:
        return both_engines(QWEN3_8B, name, 1)

    return [{"format": "bf16", "gptq": quality(plain), "speed": speed("bf16")}] + [
        {
            "format": name,
            "gptq": quantised(name, calibration),
            "nearest": quantised(name, None),
            "speed": speed(name),
        }
        for name in FORMATS
    ]
