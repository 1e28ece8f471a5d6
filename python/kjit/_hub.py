"""The model hub, through Hugging Face's library. It is imported when first needed."""

import glob
import importlib
import json
import os
from pathlib import Path
from types import ModuleType

from kjit._core import InvalidArgument, Options, Unavailable, check_config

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


def download(name: str, whole: bool = True, revision: str | None = None) -> Path:
    """The weights come only once the config is known to be served."""
    hub = require("huggingface_hub")

    def fetch(*patterns: str, nested: bool = False) -> Path:
        try:
            return Path(
                hub.snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns=[] if nested else ["*/*"],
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


def model_folder(
    model: str | os.PathLike[str], whole: bool = True, revision: str | None = None
) -> str | os.PathLike[str]:
    if isinstance(model, str) and not os.path.isdir(model):
        return download(model, whole, revision)
    if revision is not None:
        raise InvalidArgument(f"revision: it goes with a hub name, and {str(model)!r} is a folder")
    return model


def resolve_names(options: Options) -> None:
    """Puts a folder in the place of each hub name on a command line."""
    for flag in ("model", "against", "draft_model"):
        if name := getattr(options, flag):
            revision = options.revision if flag == "model" else None
            setattr(options, flag, model_folder(name, not options.random_weights, revision))
