"""A tokenizer, as the server uses it. Any thread may encode."""

from functools import partial
from typing import Any

import jinja2

from kjit import _core
from kjit._chat import ChatEncoder
from kjit._detokenizer import Pieces
from kjit._server import Settings
from kjit._server.bodies import ChatBody, Refusal
from kjit._server.grammars import Grammars

_WINDOW = 1 << 15  # characters
_TOKENS_OF_A_CUT = 16  # that cutting a text in two may add, at most


class Vocabulary:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer = tokenizer
        own_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.end_tokens = list(dict.fromkeys(own_end + settings.end_tokens))
        self.pieces = Pieces(tokenizer)
        self.grammars = Grammars(tokenizer, settings.vocabulary, self.end_tokens)
        self._chat = ChatEncoder(tokenizer, settings.allow_special_tokens)

    def encode(self, text: str, max_context: int) -> list[int]:
        self._require_fit(text, "prompt", max_context)
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_chat(self, body: ChatBody, max_context: int) -> list[int]:
        if not self._tokenizer.chat_template:
            raise Refusal("this model has no chat template; use /v1/completions", "messages")
        options = body.chat_template_kwargs.model_dump(exclude_none=True) if body.chat_template_kwargs else {}
        admit = partial(self._require_fit, field="messages", max_context=max_context)
        try:
            return self._chat.encode([message.turn() for message in body.messages], admit, **options)
        except jinja2.TemplateError as error:
            raise Refusal(f"the model's chat template refuses them: {error}", "messages") from None
        except _core.InvalidArgument as error:
            raise Refusal(str(error), "messages") from None

    def _require_fit(self, text: str, field: str, max_context: int) -> None:
        """Tokenising takes 150 bytes for each of the text's, so a long one is first counted in pieces."""
        if len(text.encode()) <= max(8 * _WINDOW, max_context):
            return
        least = 0
        for start in range(0, len(text), _WINDOW):
            tokens = self._tokenizer.encode(
                text[start : start + _WINDOW], add_special_tokens=False, verbose=False
            )
            if (least := least + len(tokens) - _TOKENS_OF_A_CUT) >= max_context:
                message = f"{len(text)} characters do not fit a context of {max_context} tokens"
                raise Refusal(message, field, code="context_length_exceeded")
