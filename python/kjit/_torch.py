"""Makes each op a PyTorch custom op, `torch.ops.kjit.<name>`, which a compiled graph can hold."""

from collections.abc import Mapping
from typing import Any

import torch

import kjit
from kjit._op import list_ops, ops_by_spec

_library = torch.library.Library("kjit", "DEF")


def _schema(name: str, kinds: Mapping[str, str]) -> str:
    parameters = ["str spec"]
    for index, (argument, kind) in enumerate(kinds.items()):
        types = {"input": "Tensor", "output": f"Tensor(a{index}!)", "integer": "SymInt", "number": "float"}
        parameters.append(f"{types[kind]}? {argument}")
    return f"{name}({', '.join(parameters)}) -> ()"


def _register(name: str, kinds: Mapping[str, str]) -> None:
    def run(spec: str, *values: object) -> None:
        op = ops_by_spec.get(spec) or kjit.compile(spec)
        op._execute(None, dict(zip(kinds, values, strict=True)))

    _library.define(_schema(name, kinds))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kjit::{name}", lambda *_: None, lib=_library)


_NAMES = {op["op"]: tuple(op["arguments"]) for op in list_ops()}
for _op in list_ops():
    _register(_op["op"], _op["arguments"])


def call(name: str, spec: str, stream: object, arguments: dict[str, Any]) -> None:
    if stream is not None:
        raise kjit.InvalidArgument(f"{name}: under torch.compile, calls take PyTorch's current stream")
    for argument in arguments:
        if argument not in _NAMES[name]:
            raise kjit.InvalidArgument(f"{name}: unknown argument {argument}")
    getattr(torch.ops.kjit, name)(spec, *[arguments.get(argument) for argument in _NAMES[name]])
