from typing import Any

from kjit import _core, _interop
from kjit._compiler import Compiler, Path, default_compiler


class _Packed:
    """Shows an accumulator's memory to other libraries, and keeps it alive for them."""

    def __init__(self, native: _core.Gram, stream: int) -> None:
        self._native = native
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (native.address(stream), False),
            "shape": (native.columns * (native.columns + 1) // 2,),
            "typestr": "<f4",
            "stream": stream or 1,  # the protocol's name for the default stream
        }


class GramAccumulator:
    """H = the sum of XᵀX over batches X, kept on the GPU as its packed upper triangle in float32.

    Calls take effect in the order in which they are made, whatever their streams. Those that read H wait for
    the GPU, and raise InvalidArgument if a batch was not finite.
    """

    def __init__(
        self, columns: int, *, device: int | None = None, compiler: Compiler = default_compiler
    ) -> None:
        device = _interop.current_device() if device is None else device
        self._held: _core.Gram | None = _core.Gram.create(compiler._compilers, device, columns)

    @classmethod
    def load(
        cls, path: Path, *, device: int | None = None, compiler: Compiler = default_compiler
    ) -> "GramAccumulator":
        """As `save` left it."""
        device = _interop.current_device() if device is None else device
        loaded = cls.__new__(cls)
        loaded._held = _core.Gram.load(compiler._compilers, device, path)
        return loaded

    @staticmethod
    def bytes_for(columns: int) -> int:
        """The device memory that H takes."""
        return _core.Gram.bytes_for(columns)

    @property
    def columns(self) -> int:
        return self._native.columns

    @property
    def rows(self) -> int:
        """How many rows have been added. Set it after changing H through `packed`."""
        return self._native.rows

    @rows.setter
    def rows(self, rows: int) -> None:
        self._native.rows = rows

    def add(self, x: object, *, stream: object = None) -> None:
        """x is [..., columns] of bfloat16, float16 or float32, on the GPU or on the host."""
        handle = self._stream(stream, x)
        self._native.add(handle, _interop.export("gram: x", x, handle, written=False))

    def merge(self, other: "GramAccumulator", *, stream: object = None) -> None:
        """Adds the H and the rows of another on the same GPU."""
        self._native.merge(self._stream(stream), other._native)

    def reset(self, *, stream: object = None) -> None:
        self._native.reset(self._stream(stream))

    def read(self, out: Any = None, *, first_row: int = 0, stream: object = None) -> Any:
        """The symmetric H from `first_row` on, as a new NumPy array of float64.

        Or as many rows as fill `out`, which is float64 on the host or float32 on the GPU.
        """
        if out is None:
            import numpy

            out = numpy.empty((min(max(self.columns - first_row, 0), self.columns), self.columns))
        handle = self._stream(stream, out)
        if _interop.is_on_gpu(out):
            self._native.read_to_device(
                handle, _interop.export("gram: out", out, handle, written=True), first_row
            )
        else:
            self._native.read_to_host(handle, out, first_row)
        return out

    def take(self, *, stream: object = None) -> Any:
        """Reads all of H and closes the accumulator."""
        full = self.read(stream=stream)
        self.close()
        return full

    def close(self) -> None:
        """Gives H's memory back to the device, once no tensor made from `packed` is left."""
        self._held = None

    def packed(self, *, stream: object = None) -> object:
        """H itself, for `torch.as_tensor` or `cupy.asarray` to share. It is not checked for being finite."""
        return _Packed(self._native, self._stream(stream))

    def save(self, path: Path, *, stream: object = None) -> None:
        """Writes a safetensors file. If that fails, any old file stays as it was."""
        self._native.save(self._stream(stream), path)

    @property
    def _native(self) -> _core.Gram:
        if self._held is None:
            raise _core.InvalidArgument("gram: this accumulator has been taken or closed")
        return self._held

    def _stream(self, stream: object, tensor: object = None) -> int:
        if stream is not None:
            return _interop.stream_handle(stream)
        if _interop.is_on_gpu(tensor):
            return _interop.current_stream([tensor])
        return _interop.library_stream(self._native.device)
