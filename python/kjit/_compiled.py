from functools import cached_property

from kjit import _core


class Compiled:
    """What the compiler made of a spec or a program."""

    def __init__(self, binary: _core.Binary) -> None:
        self._binary = binary

    @property
    def key(self) -> str:
        """The cache key, as `kjit inspect` takes it."""
        return self._binary.key()

    @property
    def arch(self) -> str:
        return self._binary.arch()

    @property
    def origin(self) -> str:
        """Where it came from: "nvrtc", "memory", "disk" or "bundle"."""
        return self._binary.origin()

    @property
    def resources(self) -> list[_core.KernelResources]:
        """Each kernel's registers, static shared memory, stack and spills."""
        return self._binary.kernels()

    @property
    def source(self) -> str:
        """The generated Config, the source and its headers. The toolkit's are only named."""
        return self._binary.source()

    @property
    def log(self) -> str:
        return self._binary.log()

    @property
    def ptx(self) -> str:
        return self._binary.ptx()

    @cached_property
    def sass(self) -> str:
        """Runs nvdisasm, and raises Unavailable if there is none."""
        return self._binary.sass()

    @property
    def cubins(self) -> list[bytes]:
        """One, unless an op's kernels were compiled side by side."""
        return self._binary.cubins()

    @property
    def cubin(self) -> bytes:
        return self.cubins[0]
