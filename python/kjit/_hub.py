"""The model hub, through Hugging Face's library. It is imported when first needed."""

import glob
import importlib
import json
import os
import tempfile
from pathlib import Path
from types import ModuleType

from kjit._core import InvalidArgument, Options, Unavailable, check_config

_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"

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

    folder = fetch("config.json", _ADAPTER)
    if _is_adapter(folder):
        return fetch(*_SMALL_FILES, "adapter_model.safetensors") if whole else folder
    check_config(folder)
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


def _is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER).exists() and not (folder / "config.json").exists()


_joined_folders: list[tempfile.TemporaryDirectory[str]] = []  # they last as long as the process


def _join_with_base(adapter: Path, whole: bool) -> Path:
    """A folder of links to both. The adapter's own files, such as a tokenizer, win."""
    try:
        config = json.loads((adapter / _ADAPTER).read_bytes())
        name, revision = os.fspath(config["base_model_name_or_path"]), config.get("revision")
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidArgument(f"{str(adapter / _ADAPTER)!r} names no base model: {error!r}") from None
    base = Path(name) if os.path.isdir(name) else download(name, whole, revision)
    if (base / _ADAPTER).exists():
        raise InvalidArgument(f"the adapter's base model, {name!r}, has an adapter itself")
    _joined_folders.append(tempfile.TemporaryDirectory(prefix="kjit-adapter-"))
    joined = Path(_joined_folders[-1].name)
    own = (file for file in adapter.iterdir() if file.is_file())
    for file_name, file in {file.name: file for file in (*base.iterdir(), *own)}.items():
        (joined / file_name).symlink_to(file.absolute())
    return joined


def model_folder(
    model: str | os.PathLike[str], whole: bool = True, revision: str | None = None
) -> str | os.PathLike[str]:
    if isinstance(model, str) and not os.path.isdir(model):
        model = download(model, whole, revision)
    elif revision is not None:
        raise InvalidArgument(f"revision: it goes with a hub name, and {str(model)!r} is a folder")
    return _join_with_base(Path(model), whole) if _is_adapter(Path(model)) else model


def resolve_names(options: Options) -> None:
    """Puts a folder in the place of each hub name on a command line."""
    for flag in ("model", "against", "draft_model"):
        if name := getattr(options, flag):
            revision = options.revision if flag == "model" else None
            setattr(options, flag, model_folder(name, not options.random_weights, revision))
