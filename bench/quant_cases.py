"""quant_linear, against cuBLAS on the same weights in bf16, and GPTQ."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import kjit
import torch
from case import Case, Tensors, invariance, peer, random, writing
from product_cases import INVARIANT_ROWS, LAYERS
from torch.nn.functional import linear

FORMATS = (
    ("INT6 2:4", 6, "2:4", "float", (1, 16, 128, 4096)),
    ("INT4", 4, "none", "float", (1, 16)),
    ("INT4 2:4", 4, "2:4", "float", (1, 16)),
    ("INT6 2:4, int8", 6, "2:4", "int8", (4096,)),
)
PACKED_ROWS = 512  # repeated to make a layer, which saves time on the host


def activations(rows: int, inputs: int, activation: str) -> torch.Tensor:
    """For int8, values that it holds exactly, so that the results can be compared."""
    x = random(rows, inputs)
    if activation == "int8":
        x = (x * 32).round().clamp(-127, 127) / 32
        x[:, 0] = 127 / 32
    return x


def quant_case(
    name: str, weights: kjit.PackedWeights, activation: str, outputs: int, rows: int, **fields: object
) -> Case:
    op = kjit.compile(weights.spec | {"out_features": outputs, "activation": activation, **fields})
    inputs = op.spec["in_features"]
    dense = torch.from_numpy(weights.dequantize()).bfloat16()
    parts = [
        part.cuda() for part in (torch.from_dlpack(weights.weight), torch.from_dlpack(weights.scales), dense)
    ]
    repeats = outputs // PACKED_ROWS

    def ours(tensors: Tensors) -> Callable[[], Tensors]:
        arguments, y = dict(zip(("x", "weight", "scales"), tensors, strict=False)), random(rows, outputs)
        workspace = torch.empty(op.workspace_bytes(**arguments, y=y), dtype=torch.uint8, device="cuda")
        return writing(op, {"y": y}, **arguments, workspace=workspace)

    return Case(
        f"quant_linear ({name})",
        f"{rows} x {inputs} to {outputs}",
        repeats * (parts[0].nbytes + parts[1].nbytes) + 2 * rows * (outputs + inputs),
        lambda: [activations(rows, inputs, activation), *(part.repeat(repeats, 1) for part in parts)],
        ours,
        {"cuBLAS": peer(lambda x, _weight, _scales, weight: [linear(x, weight)])},
        flops=2 * rows * outputs * inputs,
    )


def cases() -> Iterator[Case]:
    for name, bits, sparsity, activation, row_counts in FORMATS:
        for outputs, inputs in LAYERS:
            weights = kjit.PackedWeights.from_floats(
                random(PACKED_ROWS, inputs) / 64,
                bits=bits,
                sparsity=sparsity,
                group_size=128 if activation == "float" else 0,
            )
            yield from (quant_case(name, weights, activation, outputs, rows) for rows in row_counts)
    for outputs, inputs in LAYERS:
        weights = kjit.PackedWeights.from_floats(random(PACKED_ROWS, inputs) / 64, bits=4, sparsity="none")
        for rows in INVARIANT_ROWS:
            yield invariance(partial(quant_case, "INT4", weights, "float", outputs, rows))


def gptq_seconds(inputs: int) -> float:
    """The slower of dense INT4 and INT6 2:4 on 4,096 outputs, once each has been compiled."""
    gram, weight = kjit.GramAccumulator(inputs), random(4096, inputs)
    gram.add(random(2048, inputs))
    times = {}
    for bits, sparsity in ((4, "none"), (6, "2:4")) * 2:
        torch.cuda.synchronize()
        start = time.perf_counter()
        kjit.gptq(weight, gram, bits=bits, sparsity=sparsity)
        times[bits] = time.perf_counter() - start
    return round(max(times.values()), 4)
