"""Streams, devices and tensors of other libraries. None of them is imported here."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from kjit._core import InvalidArgument

_DLPACK_GPU_TYPES = (2, 13)  # device memory and managed memory
_DLPACK_DEFAULT_STREAM = 1


def _library_of(value: object) -> str:
    roots = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    return next((name for name in ("torch", "cupy", "jax", "jaxlib") if name in roots), "")


def dtype_name(value: object) -> str | None:
    """Of a library's dtype."""
    is_dtype = any(base.__name__ == "dtype" for base in type(value).__mro__)
    return str(value).removeprefix("torch.") if is_dtype else None


def current_device() -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch is not None and torch.cuda.is_initialized() else 0


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int) and stream >= 0:
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InvalidArgument(f"stream: expected a CUDA stream or its handle, got {stream!r}")


def current_stream(values: Iterable[Any]) -> int:
    """The stream of the first value whose library has a current one, or else the default stream."""
    for value in values:
        library = _library_of(value)
        if library == "torch" and getattr(value, "is_cuda", False):
            return stream_handle(sys.modules["torch"].cuda.current_stream(value.device))
        if library == "cupy":
            return stream_handle(sys.modules["cupy"].cuda.get_current_stream(value.device.id))
    return 0


def library_stream(device: int) -> int:
    """For a call without tensors: PyTorch's current stream on `device`, or CuPy's, or the default one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return stream_handle(torch.cuda.current_stream(device))
    return 0 if cupy is None else stream_handle(cupy.cuda.get_current_stream(device))


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_GPU_TYPES


def _own_device(value: Any, library: str) -> Any:
    """PyTorch exports only from the current GPU, and CuPy orders only that one's stream."""
    if library == "torch" and is_on_gpu(value):
        return sys.modules["torch"].cuda.device(value.device)
    return value.device if library == "cupy" else nullcontext()


def export(name: str, value: Any, stream: int, written: bool) -> object:
    """A tensor's DLPack capsule, once its library has made `stream` wait for it. Other values pass."""
    if not hasattr(value, "__dlpack__"):
        return value
    library = _library_of(value)
    if written and library.startswith("jax"):
        raise InvalidArgument(f"{name}: a JAX array is immutable, so it cannot be an output")
    if library == "torch":
        value = value.detach()
    try:
        consumer = (stream or _DLPACK_DEFAULT_STREAM) if is_on_gpu(value) else None
        with _own_device(value, library):
            try:
                return value.__dlpack__(stream=consumer, max_version=(1, 0))
            except TypeError:  # from before DLPack 1
                return value.__dlpack__(stream=consumer)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgument(f"{name}: {error}") from error
