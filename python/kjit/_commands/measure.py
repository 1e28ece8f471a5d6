"""`kjit perplexity`, and the texts that `quantize` and `corpus build` measure a model on."""

import itertools
import json
from pathlib import Path

from kjit import _core, _hub, _samples, _text

_USUAL_WINDOW = 2048


def perplexity(options: _core.Options) -> int:
    folders = [Path(name) for name in (options.model, options.against) if name is not None]
    longest = min(_core.describe_checkpoint(folder)[1] for folder in folders)
    given = str(min(longest, _USUAL_WINDOW)) if options.window is None else options.window
    window = _core.count_of("--window", given, 2, longest, "the model's max_position_embeddings")
    tokenizer = _text.require_tokenizer(folders[0])
    for folder in folders[1:]:
        if (other := _text.load_tokenizer(folder)) is not None and other.get_vocab() != tokenizer.get_vocab():
            raise _core.InvalidArgument(f"--against: the tokenizer of {str(folder)!r} has other tokens")
    pieces = _text.tokens_of_file(tokenizer, Path(options.text))
    if (first := next(pieces, None)) is None:
        raise _core.InvalidArgument(f"{options.text!r} has no text")

    model, *against = map(options.load_model, folders)
    scorer = _core.Scorer(model, against[0] if against else None, window, _text.start_tokens(tokenizer))
    for piece in itertools.chain([first], pieces):
        scorer.add(piece)
    tokens, value, divergence, same_top = scorer.finish()
    if options.json:
        result = {"perplexity": value, "tokens": tokens, "window": window}
        print(
            json.dumps(result | ({"kl": divergence, "top1": same_top} if against else {}), indent=2),
            flush=True,
        )
        return 0
    print(f"perplexity {value:.4f} over {tokens} tokens, in windows of {window}", flush=True)
    if against:
        print(
            f"KL divergence {divergence:.4g} nats a token; the top tokens agree {same_top:.2%} of the time",
            flush=True,
        )
    return 0


def add_calibration(options: _core.Options) -> None:
    if options.cpu:
        raise _core.InvalidArgument("--calibration: GPTQ needs a GPU, so it does not go with --cpu")
    most = _core.count_of(
        "--calibration-tokens", options.calibration_tokens, 1, _core.most_calibration_tokens, ""
    )
    window = min(_core.describe_checkpoint(options.model)[1], _USUAL_WINDOW)
    tokenizer = _text.require_tokenizer(Path(options.model))
    options.sequences = _samples.read(tokenizer, Path(options.calibration or ""), window, most)
    if not options.sequences:
        raise _core.InvalidArgument(f"{options.calibration!r} has no text")


def add_corpus_prompts(options: _core.Options) -> None:
    folder = Path(options.model)
    end_tokens = _core.describe_checkpoint(folder)[2]
    if (tokenizer := _text.load_tokenizer(folder)) is not None:
        options.sequences = [
            tokenizer.encode(text, add_special_tokens=False) for text in _core.corpus_texts()
        ]
    options.sequences = options.corpus_prompts()
    if options.transformers:
        _hub.require("torch")
        _hub.require("transformers")
        from kjit import _transformers

        device = None if options.cpu or _core.device_count() == 0 else options.device
        steps = _core.count_of("--steps", options.steps, 1, 2**31 - 1, "")
        options.recorded = _transformers.record(folder, options.sequences, steps, end_tokens, device)
