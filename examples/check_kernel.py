"""Checks a fused SiLU-mul and RMSNorm against a function and against separate ops, and times it."""

import kjit
import torch
from kjit import testing
from torch.nn.functional import rms_norm, silu

ROWS, WIDTH = 512, 4096


def exact(gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return rms_norm(silu(gate) * up, [WIDTH], weight, 1e-6)


def separate(gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor, y: torch.Tensor) -> None:
    kjit.compile({"op": "rms_norm", "hidden": WIDTH})(x=silu(gate) * up, weight=weight, y=y)


def main() -> None:
    fused = kjit.compile(
        {
            "op": "rowwise",
            "width": WIDTH,
            "inputs": {"gate": "bf16", "up": "bf16", "weight": "bf16"},
            "body": "float x = silu(gate) * up; return x * rsqrtf(row_mean(x * x) + 1e-6f) * weight;",
        }
    )
    gate, up, y = torch.randn(3, ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    inputs = {"gate": gate, "up": up, "weight": torch.rand_like(y[0])}
    # The separate ops round three times.
    reports = (
        testing.check(fused, inputs, {"y": y}, reference=exact),
        testing.check(fused, inputs, {"y": y}, composed=separate, tolerance=3 * 2**-8),
    )
    print(*reports, testing.benchmark(fused, **inputs, y=y), sep="\n")
    raise SystemExit(not all(reports))


if __name__ == "__main__":
    main()
