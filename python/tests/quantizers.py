"""Each format's own package, as a writer of quantised checkpoints.

Each writer takes a plain folder, and fills a new one. It gives the folder that transformers is to run: the
same, or a plain twin with the weights that the package reads back.
"""

import copy
import importlib.util
import json
import shutil
import sys
import types
from functools import partial

import models

INPUT_SCALES = "input_scales.json"  # of a twin whose layers round their inputs to FP8 on the GPU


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
        is_layer = weight.dim() == 2 and not module.endswith(("embed_tokens", ".gate"))
        if is_layer and weight.shape[0] % 8 == 0 and wanted(module):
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


def auto_round(plain, out):
    import torch

    _without_init("auto_round", "auto_round.utils")
    sys.modules["auto_round.utils"].get_packing_device = torch.device
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def pack(module, linear):
        bits, inputs = 8 if module.endswith("o_proj") else 4, linear.in_features
        layer = QuantLinear(bits, 32, inputs, linear.out_features, bias=False)
        layer.pack(linear, *_grids(linear.weight.data, torch.arange(inputs) // 32, bits, False), device="cpu")
        return layer.state_dict(), layer(torch.eye(inputs)).T

    config = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "data_type": "int"}
    config |= {"bits": 4, "group_size": 32, "sym": False, "iters": 200, "autoround_version": "0.16.1"}
    config["extra_config"] = {r".*\.o_proj.*": {"bits": 8}, "model.layers.1.mlp.down_proj": {"bits": 16}}
    return _by_module(
        plain, out, config, pack, lambda name: not name.endswith(("lm_head", "1.mlp.down_proj"))
    )


def _calibrate(module):
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, inputs = module.quantization_scheme.weights, module.quantization_scheme.input_activations
    rows, columns = module.weight.shape
    tall, wide = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.group_size),
        "tensor_group": (1, arguments.group_size),
        "block": (128, 128),
    }[arguments.strategy]
    padded = torch.nn.functional.pad(module.weight.data, (0, -columns % wide, 0, -rows % tall))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    ranges = {"weight": (blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)}
    if arguments.strategy == "tensor_group":  # fused layers then differ in it
        module.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        ranges["weight"] += (module.weight_global_scale.data,)
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.data.fill_(100)
    if inputs and not inputs.dynamic:
        ranges["input"] = (torch.tensor([-4.0]), torch.tensor([5.0 + (rows == 64)]), inputs)
    for kind, given in ranges.items():
        for name, value in zip(("scale", "zero_point"), calculate_qparams(*given), strict=True):
            if (parameter := getattr(module, f"{kind}_{name}", None)) is not None:
                parameter.data = value.view_as(parameter).to(parameter)


def _scheme(preset, targets):
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(preset, targets).model_dump()


def _compress(model, groups, ignore=()):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed_tensors(plain, out, preset, weights=None, inputs=None, others=None):
    """`others` has presets by target."""
    import torch
    from transformers import AutoModelForCausalLM

    groups = {"group_0": _scheme(preset, ["Linear"])}
    groups["group_0"]["weights"] |= weights or {}
    if inputs:
        groups["group_0"]["input_activations"] |= inputs
    groups |= {name: _scheme(name, [target]) for target, name in (others or {}).items()}
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
    compressor = _compress(model, groups, ["lm_head", "re:.*in_proj_[ab]$"])
    model.save_pretrained(out)
    compressor.update_config(out)
    return out


def compressed_experts(plain, out, preset):
    """transformers fuses experts, so each goes through the package alone, as in llm-compressor."""
    import torch

    def pack(_module, linear):
        model = torch.nn.Sequential(linear.bfloat16())
        compressor = _compress(model, {"group_0": _scheme(preset, ["Linear"])})
        packed = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        linear.weight_scale.data = linear.weight_scale.float()  # or the weights would be rounded
        compressor.decompress_model(model)
        return packed, linear.weight.data

    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    config["format"] = "float-quantized" if "FP8" in preset else "pack-quantized"
    config["config_groups"] = {"group_0": _scheme(preset, [r"re:.*\.mlp\.experts\.\d+\.\w+\Z"])}
    config = json.loads(json.dumps(config, default=str))
    return _by_module(plain, out, config, pack, lambda module: ".experts." in module)


def compressed_fp4(plain, out, preset):
    """Its twin has the weights in float32, and plain inputs."""
    import torch
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    compressed_tensors(plain, out, preset)
    stored, twin = tensors_in(out), tensors_in(plain)
    arguments = QuantizationArgs(**_scheme(preset, [])["weights"])
    rounded = load(out, torch.bfloat16).state_dict()
    for name in (name for name in twin if f"{name}_packed" in stored):
        scales = stored[f"{name}_scale"]
        scales = 2.0 ** (scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
        values = unpack_fp4_from_uint8(stored[f"{name}_packed"], *twin[name].shape, dtype=torch.float32)
        twin[name] = dequantize(
            values, scales, args=arguments, global_scale=stored.get(f"{name}_global_scale")
        )
        assert torch.allclose(twin[name], rounded[name].float(), rtol=2**-7, atol=0)
    return save(out.with_name("twin"), twin, plain)


def modelopt(plain, out, preset, in_fp8=None, apart=False):
    """`in_fp8` is a glob of modules. With `apart`, the scheme is in hf_quant_config.json alone."""
    import modelopt.torch.quantization as mtq
    import torch
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(getattr(mtq, preset))
    for kind in ("weight", "input") if in_fp8 else ():
        rule = {"quantizer_name": f"{in_fp8}{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
        config["quant_cfg"].append(rule)
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
    mtq.quantize(model, config, lambda own: own(torch.randint(1000, (8, 100))))
    export_hf_checkpoint(model, export_dir=out)
    if apart:
        shutil.copy(plain / "config.json", out)
    stored, twin = tensors_in(out), tensors_in(plain)
    input_scales = {}
    for name in (name for name in twin if f"{name}_scale" in stored):
        codes, scale = stored[name], stored[f"{name}_scale"]
        if codes.dtype != torch.uint8:
            twin[name], module = codes.float() * scale, name.removesuffix(".weight")
            input_scales[module] = float(stored[f"{module}.input_scale"])
            continue
        twin[name] = mtq.qtensor.NVFP4QTensor(twin[name].shape, torch.float32, codes).dequantize(
            torch.float32, scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )
    folder = save(out.with_name("twin"), twin, plain)
    (folder / INPUT_SCALES).write_text(json.dumps(input_scales), encoding="utf-8")
    return folder


def mxfp4(plain, out):
    """gpt-oss's layout, which transformers reads and cannot write on a CPU."""
    import torch
    from transformers import AutoModelForCausalLM, Mxfp4Config

    tensors = tensors_in(plain)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        tensors[f"{name}_scales"] = torch.randint(
            119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8
        )
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    save(out, tensors, plain, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    model = AutoModelForCausalLM.from_pretrained(out, quantization_config=Mxfp4Config(dequantize=True))
    return save(out.with_name("twin"), model.state_dict(), plain)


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
    scales = folder / INPUT_SCALES
    for name, scale in json.loads(scales.read_bytes()).items() if round_inputs and scales.exists() else ():
        model.get_submodule(name).register_forward_pre_hook(partial(_in_fp8, scale))
    return model


def _in_fp8(scale, _module, inputs):
    import torch

    rounded = (inputs[0].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (rounded.float() * scale).to(inputs[0].dtype)
