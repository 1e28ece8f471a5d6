"""vLLM's Marlin and Machete, if it is installed, on kjit's dense INT4 weights."""

from collections.abc import Callable
from typing import Any

import torch
from case import vllm_module

# A peer's prepared weights and scales, and the layer that takes x and those.
Prepared = tuple[list[torch.Tensor], Callable[..., torch.Tensor]]


def _int4_type() -> Any:
    return vllm_module("_C_stable_libtorch") and vllm_module("scalar_type").scalar_types.uint4b8.id


def prepare(integers: torch.Tensor, scales: torch.Tensor) -> dict[str, Prepared]:
    """From [outputs, inputs] and [outputs, groups], on the GPU."""
    if (int4 := _int4_type()) is None:
        return {}
    ops, (outputs, inputs) = torch.ops._C, integers.shape
    fields = (integers.int() + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(
        8, device="cuda", dtype=torch.int32
    )
    words, by_group = fields.sum(2, dtype=torch.int32).T, scales.T.bfloat16().contiguous()
    none = torch.empty(0, device="cuda", dtype=torch.int32)
    locks = none.new_zeros(torch.cuda.get_device_properties().multi_processor_count)

    def marlin(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        absent, sizes = [None] * 5, (len(x), outputs, inputs)
        return ops.marlin_gemm(
            x, None, weight, None, scale, *absent, locks, int4, *sizes, True, False, True, False
        )

    def machete(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return ops.machete_mm(x, weight, int4, None, scale, None, inputs // len(scale), None, None, None)

    for_marlin = [
        ops.gptq_marlin_repack(words.contiguous(), none, inputs, outputs, 4, False),
        by_group.view(-1, 8, 8).mT.reshape(-1, outputs),
    ]
    peers: dict[str, Prepared] = {"Marlin": (for_marlin, marlin)}
    if torch.cuda.get_device_capability() == (9, 0):
        peers["Machete"] = (
            [ops.machete_prepack_B(words, torch.bfloat16, int4, torch.bfloat16), by_group],
            machete,
        )
    return peers
