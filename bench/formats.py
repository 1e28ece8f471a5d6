"""What each format costs a real model in quality, and what it gains a large one in speed."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import kjit
import torch
import transformers
from decoder import Row, both_engines
from shapes import QWEN3_8B

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FOUR_BITS = ("int4", "nvfp4", "mxfp4")
FORMATS = ("fp8", "int8", "int6", *FOUR_BITS, "int8-2:4", "int6-2:4", "int4-2:4")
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


class Judge:
    """Of one model's quantised forms."""

    def __init__(self, folder: Path) -> None:
        paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
        manual = windows_of(folder, "\n\n".join(paragraphs))
        licence = (Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8")
        self.folder, self.plain = folder, kjit.Model(folder)
        self.calibration = manual[:CALIBRATION_WINDOWS]
        self.texts = manual[CALIBRATION_WINDOWS:], windows_of(folder, licence)

    def quality(self, model: kjit.Model) -> Row:
        (loss, kl), (_, other_kl) = (loss_and_kl(model, self.plain, text) for text in self.texts)
        return {"perplexity": round(math.exp(loss), 3), "kl": [round(kl, 5), round(other_kl, 5)]}

    def quantised(self, name: str, sequences: Windows | None) -> Row:
        with tempfile.TemporaryDirectory() as out:
            kjit.quantize(self.folder, out, format=name, calibration=sequences)
            return self.quality(kjit.Model(out))

    def rows(self, names: Iterable[str]) -> list[Row]:
        return [{"format": "bf16", "gptq": self.quality(self.plain)}] + [
            {
                "format": name,
                "gptq": self.quantised(name, self.calibration),
                "nearest": self.quantised(name, None),
            }
            for name in names
        ]


def measure(folder: Path) -> list[Row]:
    return [row | {"speed": both_engines(QWEN3_8B, row["format"], 1)} for row in Judge(folder).rows(FORMATS)]
