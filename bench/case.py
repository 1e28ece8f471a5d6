"""What a comparison consists of."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import kjit
import torch

Tensors = Sequence[torch.Tensor]

# Takes one set of inputs, and gives a call that computes the outputs from them.
Contender = Callable[[Tensors], Callable[[], Tensors]]


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    bytes_moved: int
    make_inputs: Callable[[], Tensors]
    kjit: Contender
    peers: dict[str, Contender]
    variants: dict[str, Contender] = field(default_factory=dict)  # other ways to call kjit
    flops: int = 0
    comparable: bool = True
    as_ours: Callable[[torch.Tensor], torch.Tensor] = lambda output: output  # a peer's, in kjit's layout


def invariance(make: Callable[..., Case]) -> Case:
    """What `batch_invariant` costs, for a case that takes its spec's fields."""
    usual, invariant = make(), make(batch_invariant=True)
    return replace(
        usual,
        op=f"{usual.op.split()[0]} (batch_invariant)",
        peers={},
        variants={"kjit, invariant": invariant.kjit},
    )


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def writing(op: kjit.Op, outputs: dict[str, torch.Tensor], **inputs: torch.Tensor) -> Callable[[], Tensors]:
    def call() -> Tensors:
        op(**inputs, **outputs)
        return list(outputs.values())

    return call


def vllm_module(name: str) -> Any:
    """None if vLLM is not installed."""
    try:
        return importlib.import_module(f"vllm.{name}")
    except ImportError:
        return None


def peer(function: Callable[..., Tensors]) -> Contender:
    return lambda inputs: lambda: function(*inputs)


def eager_and_compiled(function: Callable[..., Tensors]) -> dict[str, Contender]:
    return {"PyTorch eager": peer(function), "torch.compile": peer(torch.compile(function, dynamic=False))}
