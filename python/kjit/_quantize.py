import os
import pathlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kjit import _core, _hub, _interop, _ranks, _samples, _text
from kjit._compiler import Compiler, Path, default_compiler
from kjit._model import Tokens, token_ids

_WINDOW = 2048


@dataclass(frozen=True)
class QuantizeSummary:
    """A layer's relative error is of its output on held-out text or, with none, of its weights."""

    layer_errors: list[float]
    calibration_tokens: int = 0
    held_out_tokens: int = 0
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    seldom_experts: list[list[int]] = field(default_factory=list)  # for each layer; rounded to nearest


def _read(file: Path, folder: Path, most: int) -> list[list[int]]:
    tokenizer = _text.require_tokenizer(pathlib.Path(folder))
    return _samples.read(
        tokenizer, pathlib.Path(file), min(_core.describe_checkpoint(folder)[1], _WINDOW), most
    )


def quantize(
    model: Path,
    out: Path,
    *,
    format: str = "int4",
    calibration: Path | Iterable[Tokens] | None = None,
    calibration_tokens: int = 136 * _WINDOW,
    group_size: int | None = None,
    head: str | None = None,
    progress: Callable[[int, int], object] | None = None,
    device: int | None = None,
    compiler: Compiler = default_compiler,
    group: Any = None,
) -> QuantizeSummary:
    """Writes a model, from a folder or the hub, into a new folder with fewer bits.

    With `calibration` it runs GPTQ on a GPU: that is sequences of token ids, or a file of which it takes up
    to `calibration_tokens`. Without, it rounds to nearest on the CPU. `progress` is called for each layer.
    The ranks of a torch.distributed `group` share out the calibration, and the first one writes.
    """
    folder = _hub.model_folder(model)
    if isinstance(calibration, str | os.PathLike):
        calibration = _read(calibration, folder, calibration_tokens)
    sequences = None if calibration is None else [token_ids(tokens) for tokens in calibration]
    device = _interop.current_device() if device is None else device
    found = _core.quantize(
        compiler._compilers,
        device,
        folder,
        out,
        format,
        group_size,
        head,
        sequences,
        progress or (lambda *_: None),
        None if group is None else _ranks.of_group(group, None if sequences is None else device),
    )
    return QuantizeSummary(found[0]) if sequences is None else QuantizeSummary(*found)
