"""From a query to its prompts' tokens and the rules of its answers. Any thread may do that."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kjit import _text
from kjit._detokenizer import Pieces
from kjit._server import Refusal, Settings
from kjit._server.chat_template import ChatTemplate
from kjit._server.constraints import Grammar, grammar_of
from kjit._server.grammars import Grammars
from kjit._server.query import Chat, Query
from kjit._server.reader import Reader

_WINDOW = 1 << 15  # characters
_TOKENS_OF_A_CUT = 16  # that cutting a text in two may add, at most


class Prepared(NamedTuple):
    query: Query
    prompts: list[list[int]]
    grammar: Grammar | None
    make_reader: Callable[[], Reader] | None


class Vocabulary:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        """It takes up to a second, and holds the GIL, so it is made before the server listens."""
        self._tokenizer = tokenizer
        own_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.end_tokens = list(dict.fromkeys(own_end + settings.end_tokens))
        self.start_tokens = _text.start_tokens(tokenizer)
        self.pieces = Pieces(tokenizer)
        self._template = template = ChatTemplate(tokenizer, settings.allow_special_tokens)
        self._spelling = template.dialect and template.dialect.spelling
        # A marker of reasoning or of a call is text to a grammar and a reader, even if its token is special.
        self.without_markers = {
            token: text
            for token, text in self.pieces.special.items()
            if token not in template.markers or token in self.end_tokens
        }
        tokens = self.pieces.first(settings.vocabulary)
        markers = [
            self._spelling and self._spelling.tags and "<",
            self._spelling and self._spelling.first,
            template.thinking and template.thinking.close,
        ]
        self.grammars = Grammars(
            [None if token in self.without_markers else piece for token, piece in enumerate(tokens)],
            self.end_tokens,
            "".join(marker[0] for marker in markers if marker),
        )

    def prepare(self, query: Query, max_context: int) -> Prepared:
        if not isinstance(chat := query.source, Chat):
            prompts = [self.encode(each, max_context) if isinstance(each, str) else each for each in chat]
            return Prepared(query, prompts, grammar_of(query.format), None)
        tokens, text = self.encode_chat(chat, query.source_field, max_context)
        template, begun = self._template.reads(chat), self._template.begun(chat, text)
        reader = partial(Reader, template, begun, chat.callable_tools()) if template else None
        is_reasoning = bool(reader and reader([], True).is_reasoning)
        thinking = self._template.thinking if is_reasoning or self._template.may_think(chat, text) else None
        grammar = grammar_of(query.format, chat, self._spelling, thinking, is_reasoning)
        triggers = grammar.triggers if grammar else []
        make_reader = partial(reader, triggers, chat.parallel_calls) if reader else None
        return Prepared(query, [tokens], grammar, make_reader)

    def encode(self, text: str, max_context: int, add_special_tokens: bool = True) -> list[int]:
        self._require_fit(text, "prompt", max_context)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(self, chat: Chat, field: str, max_context: int) -> tuple[list[int], str]:
        texts: list[str] = []

        def admit(text: str) -> None:
            self._require_fit(text, field, max_context)
            texts.append(text)

        try:
            return self._template.encode(chat, admit), texts[0]
        except Refusal as error:
            raise error if error.field else Refusal(str(error), field) from None

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(self._known(tokens), clean_up_tokenization_spaces=False))

    def names(self, tokens: list[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(tokens))

    def _known(self, tokens: list[int]) -> list[int]:
        if max(tokens, default=0) >= len(self._tokenizer):
            raise Refusal(f"expected token ids below {len(self._tokenizer)}", "tokens")
        return tokens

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
