import json
from collections.abc import Callable
from typing import Any

from kjit import _core, _interop
from kjit._compiler import Path, _spec_json

_DLPACK_HOST, _DLPACK_GPU = 1, 2


def format_json(
    like: object,
    dtype: object,
    bits: int,
    sparsity: str,
    group_size: int,
    zero_points: bool,
    fp8: bool,
    scale_dtype: object,
    gated: bool,
    fp4: bool,
) -> str:
    """Unless it is given, the dtype is float16 for a tensor of that, and otherwise bfloat16."""
    if dtype is None:
        dtype = "f16" if str(getattr(like, "dtype", "")).removeprefix("torch.") == "float16" else "bf16"
    numbers = {"bits": bits, "sparsity": sparsity, "zero_points": zero_points, "fp8": fp8, "fp4": fp4}
    scales = {"group_size": group_size, "scale_dtype": scale_dtype}
    return _spec_json({"dtype": dtype, "swiglu": gated} | numbers | scales)


def _on_host(name: str, tensor: Any) -> object:
    if hasattr(tensor, "cpu"):
        tensor = tensor.detach().cpu().contiguous()
    return _interop.export(name, tensor, 0, written=False)


def _e4m3_values(codes: Any) -> Any:
    exponent = codes >> 3 & 15
    magnitude = ((codes & 7) + 8 * (exponent > 0)) * 2.0 ** (exponent.clip(1) - 10)
    return (magnitude * (1 - 2 * (codes < 0))).astype("float32")


def _e2m1_values(codes: Any) -> Any:
    exponent = codes >> 1 & 3
    magnitude = ((codes & 1) + 2 * (exponent > 0)) * 2.0 ** (exponent.clip(1) - 2)
    return (magnitude * (1 - 2 * (codes > 7))).astype("float32")


class _Shared:
    """Memory that is complete and never changes, so it needs no stream."""

    def __init__(self, capsule: Callable[[], object], device: int | None) -> None:
        self._capsule = capsule
        self._device = device

    def __dlpack__(self, **_options: object) -> object:
        return self._capsule()

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_HOST, 0) if self._device is None else (_DLPACK_GPU, self._device)


class PackedWeights:
    """A layer's weights as integers, FP8 or FP4, and scales, on the host or a GPU. They never change."""

    def __init__(self, native: _core.PackedWeights) -> None:
        self._native = native

    @classmethod
    def from_floats(
        cls,
        weight: object,
        *,
        bits: int = 6,
        sparsity: str = "none",
        group_size: int = 128,
        dtype: object = None,
        zero_points: bool = False,
        fp8: bool = False,
        scale_dtype: object = None,
        gated: bool = False,
        fp4: bool = False,
    ) -> "PackedWeights":
        """Rounds to nearest, on the host. 2:4 keeps the largest two of four."""
        text = format_json(
            weight, dtype, bits, sparsity, group_size, zero_points, fp8, scale_dtype, gated, fp4
        )
        return cls(_core.PackedWeights.from_floats(_on_host("weight", weight), text))

    @classmethod
    def from_integers(
        cls,
        integers: object,
        scales: object,
        *,
        bits: int = 6,
        sparsity: str = "none",
        group_size: int = 128,
        dtype: object = None,
        zeros: object = None,
        fp8: bool = False,
        scale_dtype: object = None,
        gated: bool = False,
        fp4: bool = False,
        row_scales: object = None,
    ) -> "PackedWeights":
        """From [out_features, in_features] and, for scales and zeros, [out_features, groups], unrounded.

        FP4's integers are its codes, 0 to 15. NVFP4 may also have [out_features] of `row_scales`.
        """
        text = format_json(
            scales, dtype, bits, sparsity, group_size, zeros is not None, fp8, scale_dtype, gated, fp4
        )
        return cls(
            _core.PackedWeights.from_integers(
                _on_host("integers", integers),
                _on_host("scales", scales),
                text,
                None if zeros is None else _on_host("zeros", zeros),
                None if row_scales is None else _on_host("row_scales", row_scales),
            )
        )

    @classmethod
    def load(cls, path: Path) -> "PackedWeights":
        """As `save` left them, on the host."""
        return cls(_core.PackedWeights.load(path))

    def save(self, path: Path) -> None:
        """Writes a safetensors file. If that fails, any old file stays as it was."""
        self._native.save(path)

    def to_device(self, device: int | None = None) -> "PackedWeights":
        """A copy on `device`, or on PyTorch's current GPU. It is freed in the default stream's order."""
        return PackedWeights(self._native.to_device(_interop.current_device() if device is None else device))

    def to_host(self) -> "PackedWeights":
        return PackedWeights(self._native.to_host())

    def unpack(self) -> tuple[Any, Any]:
        """NumPy arrays: the integers, FP8's bytes or FP4's codes in int8, and the scales in float32."""
        return self._native.unpack()

    def unpack_zeros(self) -> Any:
        """The zero points, shaped as the scales, or None."""
        return self._native.unpack_zeros() if self.spec["zero_points"] else None

    def unpack_row_scales(self) -> Any:
        """NVFP4's scale for each row, as [rows, 1], or None."""
        return self._native.unpack_row_scales() if self.spec["group_size"] == 16 else None

    def dequantize(self) -> Any:
        """The weights, in float32."""
        (integers, scales), zeros = self.unpack(), self.unpack_zeros()

        def spread(groups: Any) -> Any:
            return groups.repeat(self.spec["group_size"] or 1, axis=1)[:, : integers.shape[1]]

        if self.spec["fp4"]:
            of_rows = self.unpack_row_scales()
            return _e2m1_values(integers) * spread(scales if of_rows is None else scales * of_rows)
        numbers = _e4m3_values(integers) if self.spec["fp8"] else integers.astype("float32")
        return (numbers if zeros is None else numbers - spread(zeros)) * spread(scales)

    @property
    def spec(self) -> dict[str, Any]:
        """The `quant_linear` that takes these weights."""
        spec: dict[str, Any] = json.loads(self._native.spec())
        return spec

    @property
    def device(self) -> int | None:
        """None for the host."""
        return None if self._native.device() < 0 else self._native.device()

    @property
    def weight(self) -> object:
        """The op's argument of this name. Other libraries can share it through DLPack, but must not write."""
        return _Shared(self._native.weight, self.device)

    @property
    def scales(self) -> object:
        """Likewise."""
        return _Shared(self._native.scales, self.device)

    @property
    def zeros(self) -> object:
        """Likewise, or None without zero points."""
        return _Shared(self._native.zeros, self.device) if self.spec["zero_points"] else None
