"""Text and the model hub, through Hugging Face's libraries. They are imported when first needed."""

import glob
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kjit import _ranks, _samples, _text
from kjit._chat import ChatEncoder
from kjit._core import InvalidArgument, Ranks, ServerSettings, Unavailable, check_config
from kjit._detokenizer import Detokenizer, Pieces

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_INDEX = "model.safetensors.index.json"

# The tokenizer's files and the terms, which go with a quantised copy too.
_SMALL_FILES = (
    "*.json",
    "*.jinja",
    "*.txt",
    "*.md",
    "*.model",
    "*.py",
    "[Ll][Ii][Cc][Ee][Nn]*",
    "NOTICE*",
    "COPYING*",
)


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(
            f"this needs the Python package {module}, which cannot be imported: {error}"
        ) from error


def download(name: str, whole: bool = True) -> Path:
    """The weights come only once the config is known to be served."""
    hub = require("huggingface_hub")

    def fetch(*patterns: str, nested: bool = False) -> Path:
        try:
            return Path(
                hub.snapshot_download(
                    name, allow_patterns=list(patterns), ignore_patterns=[] if nested else ["*/*"]
                )
            )
        except Exception as error:  # the hub's errors have no common base
            raise InvalidArgument(f"{name!r} is no folder, and the hub did not give it: {error}") from error

    check_config(folder := fetch("config.json"))
    if not whole:
        return folder
    fetch(*_SMALL_FILES)
    shards = map(glob.escape, _shards_in(folder / _INDEX))
    return fetch(*shards, "model.safetensors", "mtp.safetensors", "additional_chat_templates/*", nested=True)


def _shards_in(index: Path) -> list[str]:
    if not index.exists():
        return []
    try:
        return sorted({str(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"{str(index)!r} has no weight_map that can be read: {error!r}") from None


def model_folder(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    return download(model) if isinstance(model, str) and not os.path.isdir(model) else model


def load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return None
    transformers = require("transformers")
    # The class that a folder names would build a tokenizer of its own kind, whatever tokenizer.json says.
    whole = (folder / "tokenizer.json").exists()
    loader = transformers.PreTrainedTokenizerFast if whole else transformers.AutoTokenizer
    return loader.from_pretrained(folder, trust_remote_code=False)


class Language:
    """What the command calls. lib/cli/language.hpp describes the methods."""

    download = staticmethod(download)

    def __init__(self) -> None:
        self._tokenizer: Any = None
        self._token_pieces: Pieces
        self._detokenizer: Detokenizer
        self._pieces: Iterator[list[int]] = iter(())
        self._turns = _text.turns()

    def join_ranks(self, first_device: int | None) -> tuple[Ranks, int] | None:
        return _ranks.join_launch(first_device) if _ranks.is_launched() else None

    def open_tokenizer(self, folder: Path) -> bool:
        self._tokenizer = load_tokenizer(folder)
        if self._tokenizer is not None:
            self._token_pieces = Pieces(self._tokenizer)
        return self._tokenizer is not None

    def shares_tokens(self, folder: Path) -> bool:
        other = load_tokenizer(folder)
        return other is None or bool(other.get_vocab() == self._tokenizer.get_vocab())

    def encode(self, text: str, as_prompt: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=as_prompt)
        self._detokenizer = Detokenizer(self._token_pieces, tokens)
        return tokens

    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode_chat(self, messages: list[tuple[str, str]], allow_special_tokens: bool) -> list[int]:
        self._detokenizer = Detokenizer(self._token_pieces, [])
        turns = [{"role": role, "content": text} for role, text in messages]
        return ChatEncoder(self._tokenizer, allow_special_tokens).encode(turns)

    def read_turn(self) -> str | None:
        if _ranks.is_launched():
            return _ranks.on_first_rank(lambda: next(self._turns, None))
        return next(self._turns, None)

    def start_tokens(self) -> list[int]:
        return _text.start_tokens(self._tokenizer)

    def open_text(self, file: Path) -> None:
        self._pieces = _text.tokens_of_file(self._tokenizer, file)

    def read_tokens(self) -> list[int]:
        return next(self._pieces, [])

    def read_samples(self, file: Path, window: int, most: int) -> list[list[int]]:
        return _samples.read(self._tokenizer, file, window, most)

    def end_token(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    def decode(self, token: int | None) -> str:
        return self._detokenizer.finish() if token is None else self._detokenizer.add(token)

    def record(
        self,
        folder: Path,
        prompts: list[list[int]],
        most_generated: int,
        end_tokens: list[int],
        device: int | None,
    ) -> str:
        require("torch")
        require("transformers")
        from kjit import _transformers

        return _transformers.record(folder, prompts, most_generated, end_tokens, device)

    def serve(self, settings: ServerSettings) -> None:
        from kjit import _server

        _server.run(settings)
