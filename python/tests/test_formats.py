"""Published quantised checkpoints, against the packages that write them."""

import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import kjit
import numpy as np
import pytest
import quantized
import quantizers

pytestmark = pytest.mark.usefixtures("format_packages")


def all_logits(model, sequences, cuts=(), engine=None):
    cache = kjit.Cache(model, sequences=len(sequences), max_context=sequences.shape[1], engine=engine)
    names = [cache.add() for _ in sequences]
    parts = np.split(sequences, list(cuts), axis=1)
    rows = [
        model.forward(cache, [(name, tokens, len(tokens)) for name, tokens in zip(names, part, strict=True)])
        for part in parts
    ]
    assert cache.engine == (engine or "reference")
    return np.concatenate([each.reshape(len(names), -1, model.vocabulary) for each in rows], axis=1)


def their_logits(folder, dtype, sequences):
    import torch

    with torch.no_grad():
        return quantizers.load(folder, getattr(torch, dtype))(torch.tensor(sequences)).logits.float().numpy()


@pytest.mark.parametrize("name", quantized.CASES)
def test_the_reference_computes_what_the_formats_package_does(name, tmp_path, capfd):
    import torch

    # In float32, transformers' own error depends on the CPU and reaches the bound. But W8A8 puts each row's
    # largest input at a tie, 127.5, which only float32 breaks alike, and with each layer less often.
    dtype, changes = ("float32", {"num_hidden_layers": 1}) if name == "W8A8" else ("float64", {})
    folder, twin = quantized.write(name, tmp_path, **changes)
    sequences = np.random.default_rng(0).integers(1000, size=(24, 3))
    theirs = quantizers.load(
        twin, getattr(torch, dtype), round_inputs=name not in ("fine-grained", "ModelOpt's FP8")
    )
    capfd.readouterr()
    found = all_logits(kjit.Model(folder, reference=True), sequences)
    assert capfd.readouterr().err == ""
    assert quantized.errors_past_ties(theirs, sequences, found).max() < 1e-4
    assert np.abs(their_logits(tmp_path / "plain", "float32", sequences) - found).max() > 0.01


SEQUENCES = np.random.default_rng(0).integers(1000, size=(3, 100))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a case's folder, the logits of SEQUENCES, and transformers' error in bfloat16."""

    @functools.cache
    def write(name):
        folder, twin = quantized.write(name, tmp_path_factory.mktemp("case"))
        expected = their_logits(twin, "float32", SEQUENCES)
        return folder, expected, np.abs(their_logits(twin, "bfloat16", SEQUENCES) - expected).max()

    return write


@pytest.mark.parametrize("name", quantized.CASES)
def test_the_gpu_is_within_twice_the_error_of_transformers(torch, case, name):
    folder, expected, their_error = case(name)
    error = np.abs(all_logits(kjit.Model(folder), SEQUENCES, [99], "composed") - expected).max()
    print(f"{name}: logit error {error:.3g}, transformers' {their_error:.3g}")
    assert error <= 2 * their_error


def test_the_megakernel_is_too_and_its_passes_equal_its_steps(torch, case):
    def run(folder):
        model = kjit.Model(folder)
        alone = [all_logits(model, SEQUENCES[:1], range(each, 100, each), "megakernel") for each in (1, 10)]
        return alone, all_logits(model, SEQUENCES, range(5, 100, 5), "megakernel")

    cases = {name: case(name) for name in quantized.CASES}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # most of the time goes on compiling
        results = list(pool.map(run, [folder for folder, _, _ in cases.values()]))
    for (name, (_, expected, their_error)), (alone, together) in zip(cases.items(), results, strict=True):
        error = max(np.abs(alone[0] - expected[:1]).max(), np.abs(together - expected).max())
        print(f"{name}: logit error {error:.3g}, transformers' {their_error:.3g}")
        assert error <= 2 * their_error, name
        assert np.array_equal(*alone), name


def test_gptq_v1_zero_points_are_read_as_their_writer_meant(tmp_path):
    """AutoGPTQ takes 1 off each field, where gptqmodel borrows from the next."""
    import torch

    plain = quantizers.save_plain("llama", tmp_path / "plain")
    quantizers.gptq(plain, tmp_path / "v2", sym=False, version="gptq_v2")
    tensors, shifts = quantizers.tensors_in(tmp_path / "v2"), 4 * torch.arange(8)
    for name in (name for name in tensors if name.endswith("qzeros")):
        tensors[name] = (((tensors[name][..., None] >> shifts) - 1 & 15) << shifts).sum(-1).int()
    older = quantizers.save(tmp_path / "v1", tensors, plain)
    (older / "quantize_config.json").write_text(
        '{"bits": 4, "group_size": 32, "sym": false}', encoding="utf-8"
    )
    logits = [
        all_logits(kjit.Model(each, reference=True), np.array([[1, 2]])) for each in (older, tmp_path / "v2")
    ]
    assert np.array_equal(*logits)


def _set(key, value):
    return lambda config, _tensors: config.update({key: value})


def _group(part, **changes):
    return lambda config, _tensors: config["config_groups"]["group_0"][part].update(changes)


def _plant(tensor, value):
    return lambda _config, tensors: tensors[f"model.layers.1.mlp.up_proj.{tensor}"].view(-1)[:2].fill_(value)


def _drop(tensor):
    return lambda _config, tensors: tensors.pop(f"model.layers.1.mlp.up_proj.{tensor}")


FAULTS = {
    "gptq desc_act": [
        (_set("quant_method", "bitsandbytes"), 'quant_method "bitsandbytes" is not supported'),
        (_set("bits", 3), "bits: GPTQ is supported with 4 or 8, got 3"),
        (_set("bits", 8), r'qweight": expected I32 \[32, 192\], got "I32" \[16, 192\]'),
        (_set("group_size", 32), r'scales": expected F16 \[4, 192\]'),
        (_set("checkpoint_format", "marlin"), 'checkpoint_format "marlin"'),
        (_set("pack_dtype", "int16"), "pack_dtype"),
        (_set("dynamic", {"(": {}}), "the pattern"),
        (_set("dynamic", {"(.*)*(.*)*(.*)*x": {"bits": 8}, ".*": {"group_size": 16}}), "scales"),
        (_plant("scales", np.inf), r'up_proj.scales": element 0 is not finite'),
        (_plant("g_idx", 2), "expected groups 0 to 1, got 2"),
        (_drop("g_idx"), "desc_act, and the tensor .*up_proj.g_idx. is missing"),
        (lambda config, _tensors: config.clear(), "is quantised, and config.json has no quantization_config"),
    ],
    "awq": [
        (_set("version", "gemv"), 'version "gemv"'),
        (_set("zero_point", False), "zero_point"),
        (_drop("qzeros"), "qzeros. is missing"),
    ],
    "FP8": [
        (_set("transform_config", {"config_groups": {}}), "transform_config"),
        (_set("sparsity_config", {"format": "sparse-24-bitmask"}), "sparsity_config"),
        (_set("quantization_status", "initialized"), "quantization_status"),
        (_group("weights", num_bits=4), "4 bits of the type float"),
        (_group("weights", strategy="channel"), r'weight_scale": expected BF16 \[128, 1\]'),
        (_group("weights", codebook=[1]), '"codebook" is not supported'),
        (_group("input_activations", dynamic=True), 'strategy "tensor" is not supported for dynamic'),
        (_plant("input_scale", 0), "expected a positive, finite scale"),
        (_plant("weight", np.nan), 'up_proj.weight": it has a NaN'),
    ],
    "W4A16": [(_plant("weight_shape", 5), "expected the numbers 352 and 128")],
    "W4A16_ASYM": [(_group("weights", symmetric=True), 'weight_zero_point": .* would be misread')],
    "auto-round": [
        (_set("packing_format", "auto_round:auto_awq"), "packing_format"),
        (_set("act_bits", 8), "act_bits"),
    ],
    "fine-grained": [
        (_set("weight_block_size", [64, 64]), "weight_block_size"),
        (_set("fmt", "e5m2"), "fmt"),
    ],
}


def _changed(folder, change):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))["quantization_config"]
    tensors = {name: tensor.clone() for name, tensor in quantizers.tensors_in(folder).items()}
    change(config, tensors)
    return quantizers.save(folder.with_name("changed"), tensors, folder, quantization_config=config)


def _faulty_folders(name, tmp_path):
    folder, _ = quantized.write(name, tmp_path)
    for change, cause in FAULTS[name]:
        yield _changed(folder, change), cause


@pytest.mark.parametrize("name", FAULTS)
def test_other_schemes_and_faulty_tensors_are_refused_by_name(name, tmp_path):
    for folder, cause in _faulty_folders(name, tmp_path):
        with pytest.raises(kjit.InvalidArgument, match=cause):
            kjit.Model(folder, reference=True)


def test_the_gpu_refuses_the_same(torch, tmp_path):
    for folder, cause in _faulty_folders("FP8", tmp_path):
        with pytest.raises(kjit.InvalidArgument, match=cause):
            kjit.Model(folder)


def _scale_the_cache(config, tensors):
    config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    for name in ("k_scale", "v_scale"):
        tensors[f"model.layers.0.self_attn.{name}"] = tensors["model.norm.weight"][:1].clone()


def _spell_as_early_releases(config, tensors):
    config |= {
        "quant_method": "sparseml",
        "quantization_status": "frozen",
        "sparsity_config": {"format": "dense"},
    }
    config["config_groups"]["group_0"]["weights"] |= {"strategy": None, "observer": "minmax"}
    scales = tensors["model.layers.0.mlp.up_proj.weight_scale"]
    tensors["model.layers.0.mlp.up_proj.weight_zero_point"] = (0 * scales).char()


@pytest.mark.parametrize("change", [_scale_the_cache, _spell_as_early_releases])
def test_what_needs_no_other_arithmetic_loads_in_silence(change, tmp_path, capfd):
    folder, _ = quantized.write("W4A16", tmp_path)
    capfd.readouterr()
    whole, changed = (kjit.Model(each, reference=True) for each in (folder, _changed(folder, change)))
    assert np.array_equal(all_logits(whole, SEQUENCES[:, :3]), all_logits(changed, SEQUENCES[:, :3]))
    assert capfd.readouterr().err == ""
