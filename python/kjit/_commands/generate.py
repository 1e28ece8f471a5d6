"""`kjit generate`, of a text or as a chat."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kjit import _core, _ranks, _text
from kjit._chat import ChatEncoder, Turn
from kjit._detokenizer import Detokenizer, Pieces

_USUAL_CONTEXT = 8192


def _checked(flag: str, text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise _core.InvalidArgument(f"{flag}: the text is not valid UTF-8") from None


def _speller(pieces: Pieces, before: list[int]) -> Callable[[int | None], str]:
    """Gives the text that a token completes, and with none what is left."""
    detokenizer = Detokenizer(pieces, before)
    return lambda token: detokenizer.finish() if token is None else detokenizer.add(token)


def _show(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except OSError:
        raise _core.Error("the output could not be written") from None


def _lines() -> Iterator[str]:
    lines = _text.turns()
    if not _ranks.is_launched():
        return lines
    return iter(lambda: _ranks.on_first_rank(lambda: next(lines, "")), "")


def run(options: _core.Options) -> int:
    if options.prompt is None and options.trace is not None:
        raise _core.InvalidArgument("--trace needs --prompt or --tokens")
    if options.prompt == "":
        raise _core.InvalidArgument("the prompt is empty")
    _core.check_config(Path(options.model))
    tokenizer = _text.require_tokenizer(Path(options.model), "; give --tokens")
    turns = (
        []
        if options.system is None
        else [{"role": "system", "content": _checked("--system", options.system)}]
    )
    if not tokenizer.chat_template and turns:
        raise _core.InvalidArgument("--system needs a chat template, and the tokenizer has none")
    if options.prompt is None:
        return _chat(options, tokenizer, turns)
    text = _checked("--prompt", options.prompt)
    if options.raw or not tokenizer.chat_template:
        before = prompt = tokenizer.encode(text)
    else:
        encoder = ChatEncoder(tokenizer, options.allow_special_tokens)
        before, prompt = [], encoder.encode([*turns, {"role": "user", "content": text}])
    options.continue_prompt(prompt, tokenizer.eos_token_id, _speller(Pieces(tokenizer), before))
    return 0


class _Chat:
    def __init__(self, options: _core.Options, tokenizer: Any) -> None:
        self._how = options.chosen_draws(tokenizer.eos_token_id)
        self._most_tokens = self._how.most_tokens
        usual = min(_core.describe_checkpoint(options.model)[1], _USUAL_CONTEXT)
        self.decoder = options.load_decoder(options.chosen_context() or usual)
        self._pieces = Pieces(tokenizer)
        self._context: list[int] = []

    def answer(self, prompt: list[int]) -> str:
        # A template may write earlier turns anew, and then the context is of no use.
        if len(prompt) <= len(self._context) or prompt[: len(self._context)] != self._context:
            self.decoder.reset()
        self._how.max_tokens = min(self._most_tokens, self.decoder.max_context - len(prompt))
        spell, parts = _speller(self._pieces, []), []

        def say(token: int | None) -> bool:
            parts.append(spell(token))
            _show(parts[-1])
            return True

        tokens = self.decoder.generate(prompt[self.decoder.position :], self._how, say)
        say(None)
        _show("\n")
        if not self._how.is_end(tokens[-1]):
            print(
                f"kjit: the answer was cut off after {len(tokens)} tokens, by --max-tokens or --max-context",
                file=sys.stderr,
            )
        self._context = prompt + tokens
        return "".join(parts)


def _chat(options: _core.Options, tokenizer: Any, turns: list[Turn]) -> int:
    if not tokenizer.chat_template:
        raise _core.InvalidArgument("a chat needs a chat template, and the tokenizer has none; give --prompt")
    chat, encoder, status = _Chat(options, tokenizer), ChatEncoder(tokenizer, options.allow_special_tokens), 0
    for line in _lines():
        asked = [*turns, {"role": "user", "content": line}]
        if len(prompt := encoder.encode(asked)) < (most := chat.decoder.max_context):
            turns = [*asked, {"role": "assistant", "content": chat.answer(prompt)}]
            continue
        status = 2
        message = f"with this turn the chat has {len(prompt)} tokens, and --max-context is {most}"
        print(f"kjit: the context is full: {message}", file=sys.stderr)
    return status
