"""What each format costs a real model in quality, and what it gains a large one in speed."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import kjit
import torch
import transformers
from decoder import Row, bench_8b

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("fp8", "int8", "int6", "int4", "int8-2:4", "int6-2:4", "int4-2:4")
WINDOW, CALIBRATION_WINDOWS = 2048, 34

Windows = list[list[int]]


def windows_of(folder: Path, text: str) -> Windows:
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    return [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]


def log_probabilities(model: kjit.Model, windows: Windows) -> torch.Tensor:
    """Of what follows each token but a window's last."""
    cache, found = kjit.Cache(model, sequences=1, max_context=WINDOW), []
    for tokens in windows:
        sequence, logits = cache.add(), torch.empty(len(tokens), model.vocabulary, device="cuda")
        model.forward(cache, [(sequence, tokens, len(tokens))], out=logits)
        cache.remove(sequence)
        found.append(logits[:-1].log_softmax(-1))
    return torch.cat(found)


def measure(folder: Path) -> list[Row]:
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    manual = windows_of(folder, "\n\n".join(paragraphs))
    calibration, held_out = manual[:CALIBRATION_WINDOWS], manual[CALIBRATION_WINDOWS:]
    licence = windows_of(folder, (Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8"))
    targets = torch.tensor([token for tokens in held_out for token in tokens[1:]], device="cuda")
    plain = kjit.Model(folder)
    exact = [log_probabilities(plain, text) for text in (held_out, licence)]

    def quality(model: kjit.Model) -> Row:
        found = [log_probabilities(model, text) for text in (held_out, licence)]
        return {
            "perplexity": round(float(torch.nn.functional.nll_loss(found[0], targets).exp()), 3),
            "kl": [
                round(float((p.exp() * (p - q)).sum(1).mean()), 5) for p, q in zip(exact, found, strict=True)
            ],
        }

    def quantised(name: str, sequences: Windows | None) -> Row:
        with tempfile.TemporaryDirectory() as out:
            kjit.quantize(folder, out, format=name, calibration=sequences)
            return quality(kjit.Model(out))

    def speed(*flags: str) -> Row:
        return bench_8b("--engine=composed", "--generate=64", *flags)

    return [{"format": "bf16", "gptq": quality(plain), "speed": speed()}] + [
        {
            "format": name,
            "gptq": quantised(name, calibration),
            "nearest": quantised(name, None),
            "speed": speed(f"--format={name}"),
        }
        for name in FORMATS
    ]
