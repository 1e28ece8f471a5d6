"""Makes PyTorch custom ops, which a compiled graph can hold: `torch.ops.kjit.<name>`, and users' kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import kjit
from kjit._op import list_ops, ops_by_spec

_library = torch.library.Library("kjit", "DEF")
_TYPES = {
    "input": "Tensor?",
    "output": "Tensor(a{}!)?",
    "integer": "SymInt?",
    "number": "float?",
    "flag": "bool",
}


def _parameters(kinds: Mapping[str, str]) -> list[str]:
    return [f"{_TYPES[kind].format(index)} {name}" for index, (name, kind) in enumerate(kinds.items())]


def _register(name: str, kinds: Mapping[str, str], declares: bool) -> None:
    """If its specs declare tensors, those follow its own as two lists."""

    def run(spec: str, *values: Any) -> None:
        op = ops_by_spec.get(spec) or kjit.compile(spec)
        arguments = dict(zip(kinds, values, strict=False))
        for names, tensors in zip((op._inputs, op._outputs), values[len(kinds) :], strict=False):
            arguments.update(zip(names, tensors, strict=True))
        op._execute(None, arguments)

    declared = ["Tensor[] inputs", "Tensor(b!)[] outputs"] if declares else []
    _library.define(f"{name}({', '.join(['str spec', *_parameters(kinds), *declared])}) -> ()")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kjit::{name}", lambda *_: None, lib=_library)


_NAMES = {op["op"]: tuple(op["arguments"]) for op in list_ops()}
_DECLARING = {op["op"] for op in list_ops() if any(field["name"] == "inputs" for field in op["fields"])}
for _op in list_ops():
    _register(_op["op"], _op["arguments"], _op["op"] in _DECLARING)


def call(
    name: str,
    spec: str,
    stream: object,
    arguments: dict[str, Any],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
) -> None:
    if stream is not None:
        raise kjit.InvalidArgument(f"{name}: under torch.compile, calls take PyTorch's current stream")
    for argument in arguments:
        if argument not in _NAMES[name] + inputs + outputs:
            raise kjit.InvalidArgument(f"{name}: unknown argument {argument}")
    for argument in inputs + outputs:
        if arguments.get(argument) is None:
            raise kjit.InvalidArgument(f"{name}: {argument} is missing")
    declared = (
        [[arguments[each] for each in names] for names in (inputs, outputs)] if name in _DECLARING else []
    )
    getattr(torch.ops.kjit, name)(spec, *[arguments.get(argument) for argument in _NAMES[name]], *declared)


def kernel_op(
    name: str, kernel: Callable[..., None], kinds: Sequence[str], launch: Mapping[str, object]
) -> Callable[..., None]:
    """What the kernel takes as a pointer to const is an input, and any other tensor is changed."""
    if "unknown" in kinds:
        raise kjit.InvalidArgument(
            f"{name}: parameter {kinds.index('unknown') + 1} is not plainly a pointer or a number"
        )
    if name.count("::") != 1:
        raise kjit.InvalidArgument(f"expected a name such as library::op, got {name!r}")

    def run(*arguments: object) -> None:
        kernel(*arguments, **{key: how(*arguments) if callable(how) else how for key, how in launch.items()})

    named = {f"argument{number}": kind for number, kind in enumerate(kinds, 1)}
    op: Callable[..., None] = torch.library.custom_op(
        name,
        run,
        mutates_args=[argument for argument, kind in named.items() if kind == "output"],
        schema=f"({', '.join(_parameters(named))}) -> ()",
    )
    return op
