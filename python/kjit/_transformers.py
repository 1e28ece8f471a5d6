"""Runs a model in transformers, for the parity gate."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from kjit import _core

_TOP_LOGITS = 8


class Oracle:
    """A model in float32, and again in bfloat16."""

    def __init__(self, folder: Path, device: int | None) -> None:
        self._device = torch.device("cpu") if device is None else torch.device("cuda", device)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_images = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
        # Its usual attention leaves the cap out.
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        self._exact, self._rounded = (
            kind.from_pretrained(
                folder, dtype=dtype, attn_implementation=attention, trust_remote_code=False
            ).to(self._device)
            for dtype in (torch.float32, torch.bfloat16)
        )

    def run(
        self, prompt: Sequence[int], most: int, end_tokens: Collection[int] = ()
    ) -> tuple[list[int], torch.Tensor, float]:
        """Greedy tokens and their logits in float32, and bfloat16's largest error on those tokens."""
        tokens: list[int] = []
        steps, error = [], 0.0
        exact = rounded = None
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # its convolutions would use TF32
            while len(tokens) < most and not (tokens and tokens[-1] in end_tokens):
                fed = torch.tensor([tokens[-1:] or list(prompt)], device=self._device)
                exact, rounded = self._feed(self._exact, fed, exact), self._feed(self._rounded, fed, rounded)
                steps.append(exact.logits[0, -1].cpu())
                if not (exact.logits.isfinite().all() and rounded.logits.isfinite().all()):
                    raise _core.Error(f"step {len(tokens)}: transformers' logits are not finite")
                error = max(error, float((rounded.logits - exact.logits).abs().max()))
                tokens.append(int(steps[-1].argmax()))
        return tokens, torch.stack(steps), error

    @staticmethod
    def _feed(model: Any, tokens: torch.Tensor, previous: Any) -> Any:
        # The cache goes back in under the name that it came out with, which depends on the release.
        cache = {name: value for name, value in (previous or {}).items() if name != "logits"}
        return model(tokens, use_cache=True, logits_to_keep=1, **cache)


def record(
    folder: Path, prompts: list[list[int]], most_generated: int, end_tokens: list[int], device: int | None
) -> str:
    """A corpus, but for its prompts' text and the hashes."""
    oracle = Oracle(folder, device)
    items, largest_error = [], 0.0
    for index, prompt in enumerate(prompts):
        tokens, logits, error = oracle.run(prompt, most_generated, end_tokens)
        largest_error = max(largest_error, error)
        top = logits.topk(min(_TOP_LOGITS, logits.shape[1]))
        steps = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        items.append(
            {
                "id": index,
                "prompt_token_ids": prompt,
                "generated_token_ids": tokens,
                "top_logits": [{"token_ids": ids, "logits": values} for ids, values in steps],
            }
        )
    corpus = {
        "format": "kjit-corpus",
        "version": 1,
        "gpu": "cpu" if device is None else torch.cuda.get_device_name(device),
        "source": "transformers",
        "versions": {
            "kjit": _core.version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
        "n_prompts": len(items),
        "n_gen": most_generated,
        "logit_bound": 2 * largest_error,
        "items": items,
    }
    return json.dumps(corpus, allow_nan=False)
