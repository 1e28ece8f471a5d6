"""GPU kernels for LLM inference, compiled at run time.

norm = kjit.compile({"op": "rms_norm", "hidden": 4096})
norm(x=x, weight=weight, y=y)
"""

import importlib as _importlib
import typing as _typing

from kjit import _core, _toolkit
from kjit._compiler import Compiler
from kjit._compiler import default_compiler as _default
from kjit._core import (
    CompileError,
    DriverError,
    Error,
    InvalidArgument,
    KernelResources,
    OutOfMemory,
    Unavailable,
)
from kjit._decoder import Decoder
from kjit._gptq import gptq
from kjit._gram import GramAccumulator
from kjit._model import Cache, Model
from kjit._op import Op, list_ops
from kjit._packed import PackedWeights
from kjit._program import Kernel, Module, Program, TunedProgram, tensor_map
from kjit._quantize import QuantizeSummary, quantize
from kjit._scheduler import Reply, Scheduler

if _typing.TYPE_CHECKING:
    from kjit._llm import LLM, Answer
else:

    def __getattr__(name: str) -> object:
        """These two bring asyncio, which would add a third to the time of an import."""
        if name not in ("LLM", "Answer"):
            raise AttributeError(f"module 'kjit' has no attribute {name!r}")
        return getattr(_importlib.import_module("kjit._llm"), name)


__version__ = _core.version()
__all__ = [
    "LLM",
    "Answer",
    "Cache",
    "CompileError",
    "Compiler",
    "Decoder",
    "DriverError",
    "Error",
    "GramAccumulator",
    "InvalidArgument",
    "Kernel",
    "KernelResources",
    "Model",
    "Module",
    "Op",
    "OutOfMemory",
    "PackedWeights",
    "Program",
    "QuantizeSummary",
    "Reply",
    "Scheduler",
    "TunedProgram",
    "Unavailable",
    "compile",
    "gptq",
    "list_ops",
    "quantize",
    "tensor_map",
    "tune",
    "tune_program",
    "write_bundle",
]

_toolkit.add_nvidia_wheels()

compile = _default.compile
tune = _default.tune
tune_program = _default.tune_program
write_bundle = _default.write_bundle
