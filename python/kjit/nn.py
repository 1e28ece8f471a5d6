"""PyTorch modules. Importing this imports PyTorch."""

from typing import Any

import torch

import kjit

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_STATE_VERSION = 1


def _format_of(spec: dict[str, Any]) -> list[int]:
    """As integers, since safetensors holds nothing but tensors. docs/formats.md has their order."""
    sparse, half = spec["sparsity"] == "2:4", spec["dtype"] == "f16"
    return [_STATE_VERSION, spec["bits"], int(sparse), spec["group_size"], int(half), spec["in_features"]]


def _describe(numbers: list[int]) -> str:
    if len(numbers) != 6 or numbers[0] != _STATE_VERSION:
        return f"a format that this kjit does not know, {numbers[:8]}"
    _, bits, sparse, group_size, half, inputs = numbers
    kind = f"INT{bits} 2:4" if sparse else f"dense INT{bits}"
    return f"{kind} with group_size {group_size}, {'f16' if half else 'bf16'} scales and {inputs} inputs"


def register_attention(name: str = "kjit") -> None:
    """Lets transformers' models take `attn_implementation=name`, for inference."""
    from kjit import _attention

    _attention.register(name)


class QuantLinear(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a `torch.nn.Linear`, for inference. It keeps its own copy of the weights, in buffers."""

    def __init__(
        self, weights: kjit.PackedWeights, bias: torch.Tensor | None = None, *, activation: str = "float"
    ) -> None:
        super().__init__()
        for field in ("zero_points", "fp8", "fp4", "scale_dtype", "swiglu"):
            if weights.spec.get(field):
                raise kjit.InvalidArgument(
                    f"the module takes no weights with {field}; the op quant_linear does"
                )
        self._op = kjit.compile(weights.spec | {"bias": bias is not None, "activation": activation})
        self.spec = self._op.spec
        self.in_features, self.out_features = self.spec["in_features"], self.spec["out_features"]
        self.register_buffer("packed", torch.from_dlpack(weights.weight).clone())
        self.register_buffer("scales", torch.from_dlpack(weights.scales).clone())
        self.register_buffer("bias", None if bias is None else bias.detach().to(self.scales, copy=True))

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        gram: kjit.GramAccumulator | None = None,
        *,
        activation: str = "float",
        **weight_format: Any,
    ) -> "QuantLinear":
        """By GPTQ if there is a `gram`, or else by rounding to nearest. `weight_format` is as for either."""
        if gram is None:
            weights = kjit.PackedWeights.from_floats(linear.weight, **weight_format)
        else:
            weights = kjit.gptq(linear.weight, gram, **weight_format)
        layer: QuantLinear = cls(weights, linear.bias, activation=activation).to(linear.weight.device)
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Computes in the weights' dtype, and answers in x's."""
        dtype = _DTYPES[self.spec["dtype"]]
        y = x.new_empty((*x.shape[:-1], self.out_features), dtype=dtype)
        optional = {} if self.bias is None else {"bias": self.bias.to(dtype)}
        if self.spec["activation"] != "float":
            rows = x.numel() // self.in_features
            optional["workspace"] = x.new_empty(rows * (self.in_features + 4), dtype=torch.uint8)
        self._op(
            x=x.to(dtype).contiguous(), weight=self.packed, scales=self.scales.to(dtype), y=y, **optional
        )
        return y.to(x.dtype)

    def extra_repr(self) -> str:
        shown = ("in_features", "out_features", "bits", "sparsity", "group_size", "activation", "bias")
        return ", ".join(f"{name}={self.spec[name]}" for name in shown)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = self.packed.new_tensor(_format_of(self.spec))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Formats can have tensors of the same shapes. A state with no `format` is taken on trust."""
        own, errors = _format_of(self.spec), others[-1]
        stored = state.pop(prefix + "format", None)
        numbers = own if stored is None else [int(number) for number in stored.flatten().tolist()]
        if numbers == own:
            super()._load_from_state_dict(state, prefix, *others)
        else:
            errors.append(
                f"{prefix}format: the state is {_describe(numbers)}, and the layer {_describe(own)}. "
                "Make the layer with the state's bits, sparsity, group_size and dtype"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_op": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_op": kjit.compile(state["spec"] | {"tuning": None})})
