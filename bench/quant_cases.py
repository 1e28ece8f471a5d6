"""quant_linear, against cuBLAS on the same weights in bf16 and against low-bit peers, and GPTQ."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import kjit
import torch
import vllm_layers
from case import Case, Contender, Tensors, invariance, peer, random, writing
from product_cases import INVARIANT_ROWS, LAYERS
from torch.nn.functional import linear

FORMATS = (
    ("INT6 2:4", 6, "2:4", "float", (1, 16, 128, 4096)),
    ("INT4", 4, "none", "float", (1, 16, 128, 4096)),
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
        {"cuBLAS": peer(lambda x, _weight, _scales, weight, *_: [linear(x, weight)])},
        flops=2 * rows * outputs * inputs,
    )


def with_vllm(case: Case, peers: dict[str, vllm_layers.Prepared]) -> Case:
    """Their weights follow the case's own inputs, so that they rotate too."""

    def contender(index: int, layer: Callable[..., torch.Tensor]) -> Contender:
        return peer(lambda x, *rest: [layer(x, *rest[3 + 2 * index : 5 + 2 * index])])

    return replace(
        case,
        make_inputs=lambda: [
            *case.make_inputs(),
            *(part.clone() for parts, _ in peers.values() for part in parts),
        ],
        peers=case.peers
        | {name: contender(index, layer) for index, (name, (_, layer)) in enumerate(peers.items())},
    )


def fp8_case(weights: kjit.PackedWeights, outputs: int, rows: int) -> Case:
    """Both are given x in FP8. With blocks the peer needs rows in fours, so it gets more of them."""
    op = kjit.compile(weights.spec | {"out_features": outputs, "activation": "fp8"})
    inputs, blocks, padded = op.spec["in_features"], op.spec["group_size"] != 0, -(-rows // 4) * 4
    codes, scales = (torch.from_numpy(part) for part in weights.unpack())
    theirs = codes, scales[:: 128 if blocks else 1]
    parts = [
        part.cuda().repeat(outputs // PACKED_ROWS, 1)
        for part in (*map(torch.from_dlpack, (weights.weight, weights.scales)), *theirs)
    ]

    def make_inputs() -> Tensors:
        x_scales = torch.rand(scales.shape[1], padded, device="cuda") / 32 + 1 / 32
        return [
            (32 * random(padded, inputs)).to(torch.float8_e4m3fn),
            x_scales,
            *(part.clone() for part in parts),
        ]

    def ours(tensors: Tensors) -> Callable[[], Tensors]:
        x, x_scales, weight, weight_scales = tensors[:4]
        return writing(
            op,
            {"y": random(rows, outputs)},
            x=x[:rows],
            x_scales=x_scales,
            weight=weight,
            scales=weight_scales,
        )

    def scaled_mm(x: torch.Tensor, x_scales: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        given, weight = padded if blocks else rows, rest[2].view(torch.float8_e4m3fn)
        x_scales = x_scales.T if blocks else x_scales[0, :rows, None]
        return [torch._scaled_mm(x[:given], weight.T, x_scales, rest[3].T, out_dtype=torch.bfloat16)[:rows]]

    return Case(
        f"quant_linear (FP8, a scale for each {'block' if blocks else 'row'})",
        f"{rows} x {inputs} to {outputs}",
        parts[0].nbytes + parts[1].nbytes + rows * (2 * outputs + inputs),
        make_inputs,
        ours,
        {"_scaled_mm": peer(scaled_mm)},
        flops=2 * rows * outputs * inputs,
    )


def fp8_cases() -> Iterator[Case]:
    for group_size in (0, 128):
        for outputs, inputs in LAYERS:
            codes = (64 * random(PACKED_ROWS, inputs)).to(torch.float8_e4m3fn)
            scales = (
                torch.rand(PACKED_ROWS // 128, inputs // (group_size or inputs)).repeat_interleave(128, 0)
                / 4096
            )
            weights = kjit.PackedWeights.from_integers(
                codes, scales, bits=8, sparsity="none", group_size=group_size, fp8=True, scale_dtype="f32"
            )
            yield from (fp8_case(weights, outputs, rows) for rows in (1, 16, 128, 4096))


def cases() -> Iterator[Case]:
    for name, bits, sparsity, activation, row_counts in FORMATS:
        for outputs, inputs in LAYERS:
            weights = kjit.PackedWeights.from_floats(
                random(PACKED_ROWS, inputs) / 64,
                bits=bits,
                sparsity=sparsity,
                group_size=128 if activation == "float" else 0,
            )
            whole = (
                torch.from_numpy(part).cuda().repeat(outputs // PACKED_ROWS, 1) for part in weights.unpack()
            )
            peers = vllm_layers.prepare(*whole) if name == "INT4" else {}
            for rows in row_counts:
                yield with_vllm(quant_case(name, weights, activation, outputs, rows), peers)
    if torch.cuda.get_device_capability() >= (9, 0):
        yield from fp8_cases()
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
