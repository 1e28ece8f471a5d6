"""How tokens are drawn, by a Decoder and by a Scheduler."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, TypeVar

from kjit._model import Tokens, token_ids

Struct = TypeVar("Struct")


class LogProbs(NamedTuple):
    """Under the softmax of the model's logits, before any penalty, mask or temperature."""

    log_prob: float
    likeliest: list[tuple[int, float]]


class Draw(TypedDict, total=False):
    """As for the `sample` op, but greedy by default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None


class Sampling(Draw, total=False):
    """None asks for a default, or for a random `seed`.

    `log_probs` asks for each token's, and those of so many of the likeliest. `mask` is called before each
    draw, with the token drawn before or None. It returns a buffer of ceil(vocabulary / 32) words, in which
    bit t % 32 of word t // 32 allows token t.
    """

    max_tokens: int | None
    min_tokens: int | None
    logit_bias: dict[int, float] | None
    seed: int | None
    end_tokens: Tokens | None
    stop_token_ids: Tokens | None
    ignore_eos: bool
    log_probs: int | None
    mask: Callable[[int | None], Any] | None


def filled(struct: Struct, **fields: object) -> Struct:
    for name, value in fields.items():
        setattr(struct, name, value)
    return struct


def with_sampling(struct: Struct, settings: dict[str, Any], usual_ends: list[int]) -> Struct:
    if unknown := settings.keys() - Sampling.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in settings.items() if value is not None or name == "seed"}
    ends = token_ids(given.pop("end_tokens", usual_ends))
    ends = ([] if given.pop("ignore_eos", False) else ends) + token_ids(given.pop("stop_token_ids", ()))
    return filled(struct, **given, end_tokens=ends)
