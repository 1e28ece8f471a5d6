import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, overload

from kjit import _core, _interop
from kjit._op import Op
from kjit._program import Module, Program, TunedProgram, config_items

Spec = Mapping[str, Any] | str
Path = str | PathLike[str]


def _plain(value: Any) -> object:
    """What JSON has no form for: an array or a scalar of a tensor library, or PyTorch's name for a dtype."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if name := _interop.dtype_name(value):
        return name
    raise TypeError(f"it cannot hold {value!r}")


def _spec_json(spec: Spec) -> str:
    try:
        return spec if isinstance(spec, str) else json.dumps(dict(spec), default=_plain, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _core.InvalidArgument(f"a spec is a dict of JSON values: {error}") from error


class Compiler:
    """Compiles with options of its own. What is left out comes from the environment."""

    def __init__(
        self,
        *,
        cache_dir: Path | None = None,
        cache_bytes: int | None = None,
        bundles: Sequence[Path] | None = None,
        no_compile: bool | None = None,
        record: Path | None = None,
        tuning_dir: Path | None = None,
        gpu_model: str | None = None,
        line_info: bool | None = None,
        arch: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self" and value is not None}
        options = _core.CompilerOptions()
        for name, value in given.items():
            try:
                setattr(options, name, value)
            except TypeError:
                raise _core.InvalidArgument(f"{name} cannot be {value!r}") from None
        self._compilers = _core.Compilers(options)
        self._arch = arch

    @overload
    def compile(self, what: Spec, *, device: int | None = None, arch: str | None = None) -> Op: ...
    @overload
    def compile(self, what: Program, *, device: int | None = None, arch: str | None = None) -> Module: ...

    def compile(
        self, what: Spec | Program, *, device: int | None = None, arch: str | None = None
    ) -> Op | Module:
        """Compiles a spec or a Program, and loads it on `device`, or PyTorch's current GPU, or the first.

        With `arch` it only compiles, and touches no driver. So it does with no GPU, for sm_90a.
        """
        if arch is None and device is None and _core.device_count() == 0:
            arch = self._arch or "sm_90a"
        device = _interop.current_device() if device is None else device
        if isinstance(what, Program):
            return Module(self._compilers, what, arch, device)
        return Op(_core.Op(self._compilers, _spec_json(what), arch, device))

    def tune(
        self,
        spec: Spec,
        sizes: Sequence[Mapping[str, int]] = (),
        *,
        device: int | None = None,
        store: bool = True,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> dict[str, Any]:
        """Finds the fastest plan at `sizes`, for later compiles and bundles. The best candidate is first."""
        device = _interop.current_device() if device is None else device
        text = _core.tune(
            self._compilers, _spec_json(spec), device, [dict(size) for size in sizes], store, progress
        )
        result: dict[str, Any] = json.loads(text)
        return result

    def tune_program(
        self,
        program: Program,
        configs: Iterable[object],
        launch: Callable[[Module, Mapping[str, Any], int], object],
        check: Callable[[Callable[[], None]], object],
        *,
        problem: str = "",
        again: bool = False,
        device: int | None = None,
    ) -> TunedProgram:
        """Finds the fastest of `configs` that passes, each added to the program's own, and stores that.

        `launch(module, config, stream)` queues one run on `stream`, and must not wait. `check(run)` resets
        the outputs, calls `run()`, and says whether they are right. A later call with the same program,
        configs and `problem` takes the stored result, unless told to time them `again`.
        """
        gpu = _interop.current_device() if device is None else device
        candidates = [config_items(config) for config in configs]

        @functools.cache
        def module(index: int) -> Module:
            config = config_items(program.config) | candidates[index]
            return self.compile(dataclasses.replace(program, config=config), device=gpu)

        best, results = _core.tune_program(
            self._compilers,
            program._native(),
            candidates,
            gpu,
            lambda index, stream: launch(module(index), candidates[index], stream),
            lambda run: bool(check(run)),
            problem,
            again,
        )
        return TunedProgram(candidates[best], module(best), json.loads(results))

    def write_bundle(self, folder: Path, contents: Iterable[Spec | Program], archs: Sequence[str]) -> int:
        """Builds specs and Programs for each target into a bundle, and returns how many kernels it holds."""
        items = list(contents)
        specs = [_spec_json(item) for item in items if not isinstance(item, Program)]
        programs = [item._native() for item in items if isinstance(item, Program)]
        return _core.write_bundle(
            self._compilers, folder, specs, programs, [archs] if isinstance(archs, str) else archs
        )


default_compiler = Compiler()
