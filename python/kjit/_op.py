import json
import sys
from typing import Any

from kjit import _core, _interop
from kjit._compiled import Compiled


def list_ops() -> list[dict[str, Any]]:
    """Each op's fields, defaults, tuning and arguments, as from `kjit list --json`."""
    ops: list[dict[str, Any]] = json.loads(_core.describe_ops())
    return ops


_ARGUMENT_KINDS = {op["op"]: op["arguments"] for op in list_ops()}

# By their specs as planned, which is how a torch.compile graph refers to them.
ops_by_spec: dict[str, "Op"] = {}


def _torch_is_loaded() -> bool:
    return "torch" in sys.modules


# The mark of torch.compiler.assume_constant_result. Tracing sys.modules fails, since tracing changes it.
vars(_torch_is_loaded)["_dynamo_marked_constant"] = True


def _is_traced() -> bool:
    if not _torch_is_loaded():
        return False
    import torch

    return bool(torch.compiler.is_compiling())


class Op(Compiled):
    """A compiled spec. Call it with its tensors by name, outputs included."""

    def __init__(self, native: _core.Op) -> None:
        super().__init__(native.binary)
        self._native = native
        self._spec_json = native.spec
        self._name: str = self.spec["op"]
        self._inputs, self._outputs = (tuple(self.spec.get(field, ())) for field in ("inputs", "outputs"))
        ops_by_spec[self._spec_json] = self

    @property
    def spec(self) -> dict[str, Any]:
        """The spec with every default filled in, its tuning included."""
        spec: dict[str, Any] = json.loads(self._spec_json)
        return spec

    def __call__(self, *, stream: object = None, **arguments: object) -> None:
        """Queues the op on `stream`, or on the current stream of the tensors' library."""
        if _is_traced():
            from kjit import _torch

            return _torch.call(self._name, self._spec_json, stream, arguments, self._inputs, self._outputs)
        self._execute(stream, arguments)

    def workspace_bytes(self, **arguments: object) -> int:
        """How large a `workspace` these arguments need. It never shrinks as their shapes grow."""
        size = self._native.workspace_bytes(arguments, False)
        if size is None:
            size = self._native.workspace_bytes(
                self._export(arguments, _interop.current_stream(arguments.values())), True
            )
        return size or 0

    def _execute(self, stream: object, arguments: dict[str, object]) -> None:
        handle = None if stream is None else _interop.stream_handle(stream)
        if not self._native.call(arguments, handle, False):
            handle = _interop.current_stream(arguments.values()) if handle is None else handle
            self._native.call(self._export(arguments, handle), handle, True)

    def _export(self, arguments: dict[str, object], stream: int) -> dict[str, object]:
        kinds = _ARGUMENT_KINDS[self._name] | dict.fromkeys(self._outputs, "output")
        return {
            name: _interop.export(f"{self._name}: {name}", value, stream, kinds.get(name) == "output")
            for name, value in arguments.items()
        }

    def __repr__(self) -> str:
        return f"<kjit.Op {self._spec_json} for {self.arch}>"
