"""From messages to a prompt's tokens, in which only the chat template writes control tokens."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from kjit._core import InvalidArgument

Turn = dict[str, Any]

_PROBE = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _control_tokens(tokenizer: Any, more_marks: Iterable[str]) -> dict[str, int]:
    """The special ones, and those that mark turns without being called so, as DeepSeek's do."""
    written = "".join(more_marks)
    for turns in (_PROBE, _PROBE[1:]):
        with contextlib.suppress(Exception):  # a template may refuse a system turn, in any way
            written += tokenizer.apply_chat_template(turns, tokenize=False)

    def marks_turns(text: str) -> bool:
        return text.startswith(("<", "[")) and text in written and not text.endswith("think>")

    added = tokenizer.added_tokens_decoder.items()
    return {each.content: token for token, each in added if each.special or marks_turns(each.content)}


class ChatEncoder:
    def __init__(
        self, tokenizer: Any, allow_special_tokens: bool = False, more_marks: Iterable[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._controls = {} if allow_special_tokens else _control_tokens(tokenizer, more_marks)
        self._control_ids = set(self._controls.values())
        self._spellings = _any_of(self._controls)
        self._openings = _any_of({text[0] for text in self._controls})
        self._secret = secrets.token_hex(8)
        self._masks = re.compile(f"{self._secret}([0-9]+)x")
        self._plain, self._own_ids = self._plain_tokenizer()

    def _plain_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """One that knows the control tokens only by secret names, and its added tokens' real ids."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None or not self._controls:
            return None, {}
        plain = type(backend)(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = {
            token: type(each)(
                self._secret_name(each.content) if each.content in self._controls else each.content,
                single_word=each.single_word,
                lstrip=each.lstrip,
                rstrip=each.rstrip,
                normalized=each.normalized,
            )
            for token, each in backend.get_added_tokens_decoder().items()
        }
        plain.add_tokens(list(added.values()))
        return plain, {plain.token_to_id(each.content): token for token, each in added.items()}

    def _secret_name(self, control: str) -> str:
        return f"<{self._secret}:{self._controls[control]}>"

    def encode(
        self, turns: list[Turn], admit: Callable[[str], None] = lambda _: None, /, **options: Any
    ) -> list[int]:
        """By default up to where the assistant answers. `admit` may refuse the text first."""
        given = {"conversation": turns, "add_generation_prompt": True} | options

        def render(shown: dict[str, Any]) -> str:
            return str(self._tokenizer.apply_chat_template(**shown, tokenize=False))

        text = render(given)
        admit(text)
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not self._controls:
            return tokens
        # With no character left that could begin one, the control tokens are the template's own.
        blunt = self._masked(given, self._openings)
        blunt_text = text if blunt == given else render(blunt)
        own = [self._controls[each] for each in self._spellings.findall(blunt_text)]
        if self._has_only(own, tokens):
            return tokens
        # A template may look for other tags in a message, so those stay if they can.
        for masked in (render(self._masked(given, self._spellings)), blunt_text) if self._plain else ():
            if self._has_only(own, tokens := self._encode_masked(masked)):
                return tokens
        raise InvalidArgument("a message spells a special token, and this tokenizer cannot take that as text")

    def _masked(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: f"{self._secret}{ord(found[0][0])}x{found[0][1:]}", value)
        if isinstance(value, dict):
            return {self._masked(key, pattern): self._masked(each, pattern) for key, each in value.items()}
        return [self._masked(each, pattern) for each in value] if isinstance(value, list) else value

    def _encode_masked(self, text: str) -> list[int]:
        text = self._spellings.sub(lambda found: self._secret_name(found[0]), text)
        text = self._masks.sub(lambda found: chr(int(found[1])), text)
        [encoded] = self._plain.encode_batch_fast(
            [text], add_special_tokens=False
        )  # which lets go of the GIL
        return [self._own_ids.get(token, token) for token in encoded.ids]

    def _has_only(self, own: list[int], tokens: list[int]) -> bool:
        unknown = self._tokenizer.unk_token_id  # which stands for any rare character too
        found = [token for token in tokens if token in self._control_ids and token != unknown]
        return found == [token for token in own if token != unknown]
