"""vLLM's /tokenize and /detokenize."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

from kjit._server import Json, Refusal
from kjit._server.bodies import MANY, Addressed
from kjit._server.routes.chat import Conversation, Message
from kjit._server.routes.completions import are_tokens
from kjit._server.vocabulary import Vocabulary


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Annotated[list[Message], MANY] = Field(default_factory=list)
    add_special_tokens: bool | None = None  # type: ignore[assignment]
    return_token_strs: bool = False

    def answer(self, vocabulary: Vocabulary, max_context: int) -> Json:
        if (self.prompt is None) != bool(self.messages):
            raise Refusal("expected either this or messages", "prompt")
        if self.prompt is not None:
            tokens = vocabulary.encode(self.prompt, max_context, self.add_special_tokens is not False)
        elif self.add_special_tokens:
            raise Refusal("the chat template writes them", "add_special_tokens")
        else:
            tokens = vocabulary.encode_chat(self.chat(), "messages", max_context)[0]
        names = iter(vocabulary.names(tokens)) if self.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": max_context,
            "tokens": iter(tokens),
            "token_strs": names,
        }


def _tokens(value: Any) -> Any:
    if value != [] and not are_tokens(value):
        raise ValueError("expected a list of token ids")
    return value


class DetokenizeBody(Addressed):
    tokens: Annotated[list[int], pydantic.PlainValidator(_tokens)]

    def answer(self, vocabulary: Vocabulary, max_context: int) -> Json:
        if len(self.tokens) > (most := max(max_context, 1 << 16)):
            raise Refusal(f"it may have {most} ids", "tokens")
        return {"prompt": vocabulary.decode(self.tokens)}
