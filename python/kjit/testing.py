"""The comparator and the timer that kjit's ops meet, for any kernel. Importing this imports PyTorch."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kjit import _core, _interop
from kjit._core import InvalidArgument, Parity

__all__ = ["Parity", "Timing", "benchmark", "check"]

Tensors = Mapping[str, torch.Tensor]

_ROTATED_BYTES = 400e6
_LEAST_CALLS = 16
_REPLAYS = 7


def _doubles(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float64).flatten().contiguous()


def _expected(reference: Callable[..., Any], inputs: Tensors, outputs: Tensors) -> dict[str, torch.Tensor]:
    given = reference(
        **{
            name: x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
            for name, x in inputs.items()
        }
    )
    results = (
        dict.fromkeys(outputs, given) if isinstance(given, torch.Tensor) and len(outputs) == 1 else given
    )
    if not isinstance(results, Mapping):
        raise InvalidArgument(
            f"reference: it must give a dict of {', '.join(outputs)}, got {type(given).__name__}"
        )
    for name, result in results.items():
        if name in outputs and result.shape != outputs[name].shape:
            raise InvalidArgument(
                f"reference: {name} has shape {list(result.shape)}, not {list(outputs[name].shape)}"
            )
    return {name: _doubles(result) for name, result in results.items()}


def check(
    kernel: Callable[..., object],
    inputs: Tensors,
    outputs: Tensors,
    *,
    reference: Callable[..., Any] | None = None,
    composed: Callable[..., object] | None = None,
    tolerance: float | None = None,
    strided: bool = False,
) -> Parity:
    """Calls `kernel(**tensors)` on guarded copies of `inputs`, and on outputs of NaN like `outputs`.

    It compares those with `reference(**inputs)`, which computes in float64, or with what `composed` writes
    when it is called as the kernel is. A name in both mappings is updated in place. The result is true if the
    kernel passed.
    """
    if (reference is None) == (composed is None):
        raise InvalidArgument("give either a reference or composed")
    operands = [
        (
            name,
            str(_interop.dtype_name(x.dtype)),
            list(x.shape),
            _doubles(x) if name in inputs else None,
            name in outputs,
        )
        for name, x in {**outputs, **inputs}.items()
    ]
    device = next((x.device.index for x in (*inputs.values(), *outputs.values()) if x.is_cuda), None)

    def on_shared(function: Callable[..., object], shared: Mapping[str, object]) -> None:
        function(**{name: torch.from_dlpack(x) for name, x in shared.items()})

    return _core.check(
        _interop.current_device() if device is None else device,
        operands,
        partial(on_shared, kernel),
        {} if reference is None else _expected(reference, inputs, outputs),
        None if composed is None else partial(on_shared, composed),
        tolerance,
        strided,
    )


@dataclass(frozen=True)
class Timing:
    """The median time of one call, and the size of its tensors."""

    microseconds: float
    bytes: int

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.microseconds * 1e6


def _copies_for(size: int) -> int:
    """Enough to outrun the L2 cache."""
    return min(max(int(_ROTATED_BYTES / max(size, 1)) + 1, 2), 256)


def _timer(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """Gives a function that times one call in microseconds, from a graph that holds each in turn."""
    for call in calls[:2]:
        call()
    repeated = list(calls) * -(-_LEAST_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in repeated:
            call()

    def microseconds() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1e3 / len(repeated))

    return microseconds


def benchmark(kernel: Callable[..., object], /, **tensors: torch.Tensor) -> Timing:
    """Times `kernel(**tensors)` on copies of them. It is captured in a graph, so it must not wait."""
    size = sum(x.nbytes for x in tensors.values())
    copies = [{name: x.clone() for name, x in tensors.items()} for _ in range(_copies_for(size))]
    microseconds = _timer([partial(kernel, **copy) for copy in copies])
    return Timing(statistics.median(microseconds() for _ in range(_REPLAYS)), size)
