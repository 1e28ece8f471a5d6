import warnings
from weakref import WeakKeyDictionary

from kjit import _core, _interop
from kjit._compiler import Compiler, default_compiler
from kjit._gram import GramAccumulator
from kjit._packed import PackedWeights, format_json

_USUAL_DAMPING = 0.01

# For each GPU, since cuBLAS and cuSOLVER are slow to start.
_quantizers: WeakKeyDictionary[Compiler, dict[int, _core.Gptq]] = WeakKeyDictionary()


def gptq(
    weight: object,
    gram: GramAccumulator,
    *,
    bits: int = 6,
    sparsity: str = "none",
    group_size: int = 128,
    dtype: object = None,
    compiler: Compiler = default_compiler,
    zero_points: bool = False,
    fp8: bool = False,
    scale_dtype: object = None,
    gated: bool = False,
    fp4: bool = False,
) -> PackedWeights:
    """Rounds a weight on the GPU so that its outputs change least on the inputs that `gram` has seen.

    It waits for the GPU, where the result stays. A RuntimeWarning says if H needed more damping.
    """
    device = gram._native.device
    by_device = _quantizers.setdefault(compiler, {})
    if device not in by_device:
        by_device[device] = _core.Gptq.create(compiler._compilers, device)
    native, damping = by_device[device].quantize(
        _interop.export("gptq: weight", weight, 0, written=False),
        gram._native,
        format_json(weight, dtype, bits, sparsity, group_size, zero_points, fp8, scale_dtype, gated, fp4),
    )
    if damping != _USUAL_DAMPING:
        warnings.warn(f"gptq: H needed a damping of {damping:g}", RuntimeWarning, stacklevel=2)
    return PackedWeights(native)
