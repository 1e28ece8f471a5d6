"""Users' own kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from os import PathLike
from typing import Any

from kjit import _core, _interop
from kjit._compiled import Compiled

Extents = int | Sequence[int]


def config_items(config: object) -> dict[str, object]:
    """Of a mapping or a dataclass, with a library's dtypes by their names."""
    if is_dataclass(config) and not isinstance(config, type):
        config = {member.name: getattr(config, member.name) for member in fields(config)}
    if not isinstance(config, Mapping):
        raise _core.InvalidArgument(f"config: expected a mapping or a dataclass, got {config!r}")
    return {name: _interop.dtype_name(value) or value for name, value in config.items()}


def tensor_map(tensor: object, box: Sequence[int], *, swizzle: int = 0, l2_promotion: int = 0) -> bytes:
    """A CUtensorMap, to pass to a kernel. `box` is what one copy takes, in the order of the tensor's axes."""
    exported = _interop.export("tensor map", tensor, _interop.current_stream([tensor]), False)
    return _core.tensor_map(exported, list(box), swizzle, l2_promotion)


@dataclass(frozen=True)
class Program:
    """CUDA C++. `kernels` names templates to instantiate, such as "reduce<float, 256>".

    Each item of `config`, a mapping or a dataclass, becomes a member of `struct Config`: a bool, an int, a
    float (as f32) or a list of them as a constant, and a dtype or its name as a type.
    """

    source: str
    config: object = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    include_dirs: Sequence[str | PathLike[str]] = ()
    options: Sequence[str] = ()
    name: str = "kernel.cu"
    kernels: Sequence[str] = ()

    def _native(self) -> _core.Program:
        return _core.Program(
            self.name,
            self.source,
            config_items(self.config),
            dict(self.headers),
            self.include_dirs,
            self.options,
            self.kernels,
        )


def _three(name: str, extents: Extents) -> list[int]:
    given = list(extents) if isinstance(extents, Sequence) else [extents]
    if not 1 <= len(given) <= 3:
        raise _core.InvalidArgument(f"{name}: expected 1 to 3 extents, got {extents!r}")
    return given + [1] * (3 - len(given))


class Kernel:
    def __init__(self, native: _core.Kernel, name: str, device: int) -> None:
        self._native = native
        self._name = name
        self._device = device

    def __call__(
        self,
        *arguments: object,
        grid: Extents,
        block: Extents,
        shared_bytes: int = 0,
        cluster: Extents = 1,
        cooperative: bool = False,
        dependent: bool = False,
        strided: bool = False,
        stream: object = None,
    ) -> None:
        """Launches it. A tensor is passed as its address, None as a null pointer, and bytes as a struct."""
        config = _core.LaunchConfig(
            _three("grid", grid),
            _three("block", block),
            shared_bytes,
            _three("cluster", cluster),
            cooperative,
            dependent,
            strided,
        )
        handle = None if stream is None else _interop.stream_handle(stream)
        if not self._native.launch(list(arguments), config, self._device, handle, False):
            handle = _interop.current_stream(arguments) if handle is None else handle
            exported = [
                _interop.export(f"{self._name}: parameter {number}", value, handle, False)
                for number, value in enumerate(arguments, 1)
            ]
            self._native.launch(exported, config, self._device, handle, True)

    def torch_op(self, name: str, **launch: object) -> Callable[..., None]:
        """Registers it as a PyTorch custom op, "library::name", which takes the kernel's arguments.

        `launch` has `grid`, `block` and the like. Each may be a function of those arguments.
        """
        from kjit import _torch

        return _torch.kernel_op(name, self, self._native.parameter_kinds(self._device), launch)


class Module(Compiled):
    """A compiled Program."""

    def __init__(self, compilers: _core.Compilers, program: Program, arch: str | None, device: int) -> None:
        self._program = program._native()
        super().__init__(_core.compile_program(compilers, self._program, arch, device))
        self._compilers = compilers
        self._device = device
        self._kernels: dict[str, Kernel] = {}

    def kernel(self, name: str) -> Kernel:
        """Loads a kernel on the GPU, by its name in C++. A template is compiled now if it was not before."""
        if name not in self._kernels:
            native = _core.Kernel(self._compilers, self._program, name)
            native.load(self._device)
            self._kernels[name] = Kernel(native, name, self._device)
        return self._kernels[name]


@dataclass(frozen=True)
class TunedProgram:
    """The best config and its module. `candidates` has each one's `score` in microseconds, or its
    `rejection`; it is empty if the result was a stored one."""

    config: Mapping[str, object]
    module: Module
    candidates: list[dict[str, Any]]
