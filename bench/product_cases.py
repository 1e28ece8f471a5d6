"""linear and gram, against cuBLAS."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial

import kjit
import torch
from case import Case, Tensors, invariance, peer, random, writing
from torch.nn.functional import linear

LAYERS = ((4096, 4096), (28672, 4096), (4096, 14336))
ROWS = (1, 16, 128, 520, 4096)
INVARIANT_ROWS = (1, 128)  # where tiles are usually split
BATCHES = ((2048, 4096), (2048, 14336), (8192, 4096))

# From cublas_api.h and library_types.h.
PLAIN, TRANSPOSED, LOWER, F32, BF16, COMPUTE_F32, ANY_ALGORITHM = 0, 1, 0, 0, 14, 68, -1


def linear_case(outputs: int, inputs: int, rows: int, **fields: object) -> Case:
    op = kjit.compile({"op": "linear", "in_features": inputs, "out_features": outputs, **fields})
    return Case(
        "linear",
        f"{rows} x {inputs} to {outputs}",
        2 * (outputs * inputs + rows * (outputs + inputs)),
        lambda: (random(rows, inputs), random(outputs, inputs) / 64),
        lambda tensors: writing(op, {"y": random(rows, outputs)}, x=tensors[0], weight=tensors[1]),
        {"cuBLAS": peer(lambda x, weight: [linear(x, weight)])},
        flops=2 * rows * outputs * inputs,
    )


def cublas_gram(tensors: Tensors) -> Callable[[], Tensors]:
    """PyTorch has neither syrk nor a bf16 product that adds to f32 in place."""
    cublas = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
    rows, n = tensors[0].shape
    full = torch.zeros(n, n, device="cuda")
    x, h = ctypes.c_void_p(tensors[0].data_ptr()), ctypes.c_void_p(full.data_ptr())
    one = ctypes.byref(ctypes.c_float(1))

    def call() -> Tensors:
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        if tensors[0].dtype == torch.float32:
            status = cublas.cublasSsyrk_v2(handle, LOWER, PLAIN, n, rows, one, x, n, one, h, n)
        else:
            operands = (one, x, BF16, n, x, BF16, n, one, h, F32, n)
            status = cublas.cublasGemmEx(
                handle, PLAIN, TRANSPOSED, n, n, rows, *operands, COMPUTE_F32, ANY_ALGORITHM
            )
        if status != 0:
            raise SystemExit(f"cuBLAS failed with status {status}")
        return [full]

    return call


def gram_case(dtype: str, rows: int, columns: int) -> Case:
    op = kjit.compile({"op": "gram", "dtype": dtype, "columns": columns})
    element = torch.float32 if dtype == "f32" else torch.bfloat16
    entries = columns * (columns + 1) // 2

    def ours(tensors: Tensors) -> Callable[[], Tensors]:
        arguments = {"x": tensors[0], "packed": torch.zeros(entries, device="cuda")}
        workspace = torch.empty(op.workspace_bytes(**arguments), dtype=torch.uint8, device="cuda")

        def call() -> Tensors:
            op(**arguments, workspace=workspace)
            return [arguments["packed"]]

        return call

    return Case(
        f"gram ({dtype})",
        f"{rows} x {columns}",
        rows * columns * element.itemsize + 8 * entries,
        lambda: [torch.randn(rows, columns, device="cuda", dtype=element)],
        ours,
        {"cublasSsyrk" if dtype == "f32" else "cublasGemmEx": cublas_gram},
        flops=2 * rows * entries,
        as_ours=lambda full: full[torch.ones_like(full, dtype=torch.bool).triu()],
    )


def cases() -> Iterator[Case]:
    yield from (linear_case(*layer, rows) for layer in LAYERS for rows in ROWS)
    yield from (invariance(partial(linear_case, *layer, rows)) for layer in LAYERS for rows in INVARIANT_ROWS)
    yield from (gram_case(dtype, *batch) for dtype in ("bf16", "f32") for batch in BATCHES)
