"""A tokenizer, as the server uses it. The slow methods may be called on any thread."""

import json
import re
import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import jinja2
import llguidance

from kjit._server.bodies import ChatBody, Refusal

Mask = Callable[[int | None], bytes]

# A model that may choose its whitespace can go on writing nothing else.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, end_tokens: list[int], max_context: int) -> None:
        self.tokenizer, self._size, self._max_context = tokenizer, size, max_context
        own_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.end_tokens = list(dict.fromkeys(own_end + end_tokens))
        self._lock = threading.Lock()
        self.piece = cache(self._piece)

    def encode(self, text: str, field: str, special_tokens: bool = True) -> list[int]:
        if len(text) > self._max_context and len(text) > self._max_context * self._longest_piece:
            message = f"{len(text)} characters cannot fit a context of {self._max_context} tokens"
            raise Refusal(message, field, code="context_length_exceeded")
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def encode_chat(self, body: ChatBody) -> list[int]:
        if not self.tokenizer.chat_template:
            raise Refusal("this model has no chat template; use /v1/completions", "messages")
        options = body.chat_template_kwargs.model_dump(exclude_none=True) if body.chat_template_kwargs else {}
        turns = [message.turn() for message in body.messages]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **options
            )
        except jinja2.TemplateError as error:
            raise Refusal(f"the model's chat template refuses them: {error}", "messages") from None
        return self.encode(text, "messages", special_tokens=False)

    def masks(self, schema: dict[str, Any], count: int) -> list[Mask]:
        """So many, each for one reply that is to follow the schema."""
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_JSON_STYLE)
            with self._lock:
                tokenizer = self._grammar_tokenizer
        except ValueError as error:
            raise Refusal(str(error), "response_format") from None
        first = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        first.compute_bitmask()
        if first.is_error():
            raise Refusal(first.get_error()[:1000], "response_format")
        return [self._mask(first.deep_copy()) for _ in range(count)]

    def _mask(self, matcher: llguidance.LLMatcher) -> Mask:
        def allowed(latest: int | None) -> bytes:
            if latest is not None:
                matcher.consume_token(latest)
            bits = matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(matcher.get_error()[:1000])
            return bits[: 4 * -(-self._size // 32)]

        return allowed

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        if not self.end_tokens or not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError("it needs a model with a tokenizer.json and an end token")
        size = max(self._size, len(self.tokenizer))
        return llguidance.LLTokenizer(
            self.tokenizer.backend_tokenizer.to_str(), n_vocab=size, eos_token=self.end_tokens
        )

    @cached_property
    def _longest_piece(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        lead = self.tokenizer.encode("a", add_special_tokens=False)
        before, after = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (lead, [*lead, token])
        )
        text: str = after[len(before) :]
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        name = self.tokenizer.convert_ids_to_tokens(token)
        if match := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(match[1])
        return bytes(map(_BYTES.__getitem__, name)) if set(name) <= _BYTES.keys() else text.encode()


# A byte-level tokenizer names the bytes that do not print by the characters from 256 on.
_PRINTED = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)))
}
