"""Quantised checkpoints, written by each format's own package.

Each writer takes a plain folder, and fills a new one. It gives the folder that transformers is to run: the
same, or a plain twin with the weights that the package reads back.
"""

import importlib.util
import json
import shutil
import sys
import types
from functools import partial

import models


def _without_init(*packages):
    """Their `__init__` files would import far more than packing needs."""
    for name in packages:
        if name not in sys.modules:
            top, *inner = name.split(".")
            root = (
                sys.modules[top].__path__[0]
                if inner
                else importlib.util.find_spec(top).submodule_search_locations[0]
            )
            module = sys.modules[name] = types.ModuleType(name)
            module.__path__, module.DEBUG_ON = ["/".join([root, *inner])], False


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def save(folder, tensors, like, **changes):
    from safetensors.torch import save_file

    config = json.loads((like / "config.json").read_text(encoding="utf-8"))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def save_plain(name, folder, **changes):
    """Its layers have short last groups and blocks."""
    return models.save_random(name, folder, **{"intermediate_size": 352} | changes)


def _by_module(plain, out, config, pack, wanted):
    import torch

    stored, twin = tensors_in(plain), tensors_in(plain)
    for name, weight in list(stored.items()):
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and weight.shape[0] % 8 == 0 and "embed" not in name and wanted(module):
            linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
            linear.weight.data = stored.pop(name).float()
            packed, twin[name] = pack(module, linear)
            stored |= {f"{module}.{key}": tensor for key, tensor in packed.items()}
    save(out, stored, plain, quantization_config=config)
    return save(out.with_name("twin"), twin, plain)


def _grids(weight, groups, bits, symmetric):
    """Some zero points are at the ends of their range, where formats differ."""
    import torch

    most = 2**bits - 1
    largest = torch.stack(
        [weight[:, groups == group].abs().amax(1) for group in range(int(groups.max()) + 1)], 1
    )
    zeros = torch.full_like(largest, (most + 1) // 2)
    if not symmetric:
        zeros += torch.randint_like(zeros, -2, 3)
        zeros[::11], zeros[3::17] = 0, most
    return (2.2 * largest / most).half().float(), zeros


def gptq(
    plain, out, bits=4, group_size=32, sym=True, desc_act=False, version="gptq", head=False, mixed=False
):
    import torch

    _without_init("gptqmodel", "gptqmodel.models")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(module, linear):
        own_bits = 8 if mixed and module.endswith(("k_proj", "up_proj")) else bits
        inputs = linear.in_features
        groups = torch.arange(inputs, dtype=torch.int32) // (inputs if group_size < 0 else group_size)
        if desc_act:
            groups = groups[
                torch.randperm(inputs, generator=torch.Generator().manual_seed(int("v_proj" in module)))
            ]
        layer = TorchLinear(own_bits, group_size, sym, desc_act, inputs, linear.out_features)
        layer.pack_original(linear, *_grids(linear.weight.data, groups, own_bits, sym), groups)
        weights = layer.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(
                layer, types.SimpleNamespace(bits=own_bits, pack_dtype=torch.int32)
            )
        return {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales", "g_idx")}, weights

    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
    }
    config |= {"checkpoint_format": version, "lm_head": head, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    if mixed:
        config["dynamic"] = {r"-:.*\.0\.mlp\.gate": {}, r"+:.*(k|up)_proj": {"bits": 8}, ".*k_": {"bits": 4}}
    plain_ones = ("0.mlp.gate_proj",) * mixed + ("lm_head",) * (not head)
    return _by_module(plain, out, config, pack, lambda module: not module.endswith(plain_ones))


def awq(plain, out, group_size=32):
    import torch

    _without_init("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(_module, linear):
        groups = torch.arange(linear.in_features) // group_size
        scales, zeros = _grids(linear.weight.data, groups, 4, False)
        linear.weight.data.clamp_((-zeros * scales)[:, groups], ((15 - zeros) * scales)[:, groups])
        layer = WQLinear_GEMM.from_linear(
            linear, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        packed = {key: getattr(layer, key).cpu() for key in ("qweight", "qzeros", "scales")}
        return packed, dequantize_gemm(*packed.values(), 4, group_size).T

    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "GEMM",
    }
    return _by_module(plain, out, config, pack, lambda module: module != "lm_head")


def _calibrate(module):
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments, inputs = module.quantization_scheme.weights, module.quantization_scheme.input_activations
    rows, columns = module.weight.shape
    tall, wide = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.group_size),
        "block": (128, 128),
    }[arguments.strategy]
    padded = torch.nn.functional.pad(module.weight.data, (0, -columns % wide, 0, -rows % tall))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    ranges = {"weight": (blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)}
    if inputs and not inputs.dynamic:
        ranges["input"] = (torch.tensor([-4.0]), torch.tensor([5.0 + (rows == 64)]), inputs)
    for kind, given in ranges.items():
        for name, value in zip(("scale", "zero_point"), calculate_qparams(*given), strict=True):
            if (parameter := getattr(module, f"{kind}_{name}", None)) is not None:
                parameter.data = value.view_as(parameter).to(parameter)


def compressed_tensors(plain, out, preset, weights=None, inputs=None):
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from transformers import AutoModelForCausalLM

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= weights or {}
    if inputs:
        scheme["input_activations"] |= inputs
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*in_proj_[ab]$"])
    )
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    return out


def fine_grained(plain, out):
    """transformers misreads short blocks, and compressed-tensors' differ only in the name of their scales."""
    twin = compressed_tensors(plain, out.with_name("twin"), "FP8_BLOCK")
    tensors = {
        name + "_inv" * name.endswith("weight_scale"): tensor.float()
        if name.endswith("weight_scale")
        else tensor
        for name, tensor in tensors_in(twin).items()
    }
    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    save(out, tensors, plain, quantization_config=config)
    return twin


def load(folder, dtype, round_inputs=True):
    """In transformers."""
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    packed = "quantization_config" in (folder / "config.json").read_text(encoding="utf-8")
    options = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if packed else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    for module in model.modules():
        module.quantization_enabled = round_inputs
    return model


WHOLE_BLOCKS = {"intermediate_size": 384, "num_attention_heads": 4, "head_dim": 96}

# Each has a family, and perhaps changes to its config.
CASES = {
    "gptq v1": (gptq, "llama", {}),
    "gptq v1 with zero points": (partial(gptq, sym=False, group_size=128), "qwen2", {}),
    "gptq v2, 8 bits a row": (partial(gptq, bits=8, group_size=-1, sym=False, version="gptq_v2"), "phi3", {}),
    "gptq desc_act": (
        partial(gptq, desc_act=True, group_size=64, head=True),
        "mistral",
        {"vocab_size": 1000},
    ),
    "gptq dynamic": (partial(gptq, mixed=True), "gemma3", {}),
    "awq": (awq, "qwen3_5", {}),
    "W4A16": (partial(compressed_tensors, preset="W4A16", weights={"group_size": 32}), "smollm3", {}),
    "W4A16_ASYM": (partial(compressed_tensors, preset="W4A16_ASYM"), "qwen3", WHOLE_BLOCKS),
    "W8A16": (
        partial(compressed_tensors, preset="W8A16", weights={"strategy": "channel", "group_size": None}),
        "qwen3_5",
        {},
    ),
    "W8A8": (partial(compressed_tensors, preset="W8A8"), "llama", {}),
    "W8A8 static": (
        partial(compressed_tensors, preset="W8A8", inputs={"dynamic": False, "strategy": "tensor"}),
        "qwen2",
        {},
    ),
    "W8A8 asymmetric": (partial(compressed_tensors, preset="W8A8", inputs={"symmetric": False}), "llama", {}),
    "FP8": (partial(compressed_tensors, preset="FP8"), "llama", {}),
    "FP8_DYNAMIC": (partial(compressed_tensors, preset="FP8_DYNAMIC"), "gemma3", {}),
    "FP8_BLOCK": (partial(compressed_tensors, preset="FP8_BLOCK"), "qwen3", WHOLE_BLOCKS),
    "fine-grained": (fine_grained, "mistral", WHOLE_BLOCKS),
}


def write(name, folder, **more):
    """Gives the checkpoint, and what transformers is to run."""
    writer, family, changes = CASES[name]
    return folder / "packed", writer(
        save_plain(family, folder / "plain", **changes | more), folder / "packed"
    )
