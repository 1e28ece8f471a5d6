"""Mixtures of experts, and latent attention."""

import json

import kjit
import models
import numpy as np
import pytest
import quantized
import quantizers
from routing import RoutedOracle
from running import random_tokens

pytestmark = pytest.mark.usefixtures("transformers")


def all_logits(model, tokens, engine=None, counts=None):
    """In passes of so many tokens in turn."""
    cache = kjit.Cache(model, sequences=1, max_context=len(tokens), engine=engine)
    sequence, rows, counts = cache.add(), [], counts or [len(tokens)]
    while some := tokens[cache.length(sequence) :][: counts[len(rows) % len(counts)]]:
        rows.append(model.forward(cache, [(sequence, some, len(some))]))
        assert engine in (None, cache.engine)
    return np.concatenate(rows)


def reference_logits(folder):
    model = kjit.Model(folder, reference=True)
    return all_logits(model, random_tokens(40, model))


def widened(int8, plain, out):
    """Writes the weights of an INT8 folder in f32, once each is seen to be near its plain one."""
    import torch

    stored, tensors = quantizers.tensors_in(int8), quantizers.tensors_in(plain)
    for name, weight in tensors.items():
        if name not in stored:
            levels, scales = stored[f"{name}_packed"].view(torch.uint8) - 128.0, stored[f"{name}_scale"]
            tensors[name] = levels * scales.repeat_interleave(levels.shape[1] // scales.shape[1], dim=1)
            assert (tensors[name] - weight).norm() < 2**-7 * weight.float().norm()
    return quantizers.save(out, tensors, plain)


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes), encoding="utf-8")


def check_both_engines(folder, twin):
    model = kjit.Model(folder)
    tokens = random_tokens(64, model)
    is_latent = b"kv_lora_rank" in (folder / "config.json").read_bytes()
    for engine, counts in [("composed", [40, 1, 1, 5])] + [("megakernel", [1, 1, 2])] * (not is_latent):
        oracle = RoutedOracle(twin, tokens)
        error, flips = oracle.explain(all_logits(model, tokens, engine, counts))
        print(f"{engine}: logit error {error:.3g} after {flips} flips, transformers' {oracle.error:.3g}")
        assert error <= 2 * oracle.error


@pytest.mark.parametrize("name", models.MIXTURES)
def test_the_gpu_differs_from_transformers_only_where_a_near_tie_flips_an_expert(torch, name, tmp_path):
    check_both_engines(models.save_random(name, tmp_path), tmp_path)


@pytest.mark.parametrize("name", quantized.MIXTURES)
def test_so_it_does_in_published_formats(torch, format_packages, name, tmp_path):
    check_both_engines(*quantized.write(name, tmp_path))


@pytest.mark.parametrize("name", quantized.MIXTURES)
def test_the_reference_reads_experts_and_latent_attention_as_the_formats_package_does(
    format_packages, name, tmp_path, capfd
):
    folder, twin = quantized.write(name, tmp_path)
    capfd.readouterr()
    logits = reference_logits(folder)
    assert capfd.readouterr().err == ""
    tokens = random_tokens(40, kjit.Model(folder, reference=True))
    assert np.abs(logits - RoutedOracle(twin, tokens, "ModelOpt" not in name).logits()).max() < 1e-3


def test_a_config_may_have_the_infinity_that_python_writes(tmp_path):
    expected = reference_logits(models.save_random("nemotron_h", tmp_path))
    change_config(tmp_path, time_step_limit=[0.0, float("inf")])
    assert np.array_equal(reference_logits(tmp_path), expected)


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path):
    expected = reference_logits(models.save_random("deepseek_v3", tmp_path))
    change_config(tmp_path, model_type="kimi_k2")
    assert np.array_equal(reference_logits(tmp_path), expected)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_near_ties_explain_bfloat16_and_not_a_wrong_expert(name, tmp_path):
    tokens = list(range(100, 164))
    oracle = RoutedOracle(models.save_random(name, tmp_path), tokens)
    error, flips = oracle.explain(oracle.rounded_logits())
    assert flips > 0
    assert error <= 2 * oracle.error

    oracle = RoutedOracle(tmp_path, tokens)
    error, _ = oracle.explain(oracle.logits_with_worst_expert(position=30))
    assert error > 2 * oracle.error


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"])
def test_experts_may_be_stored_apart_or_fused_and_quantise_alike(name, tmp_path):
    apart, fused = (
        models.save_random(name, tmp_path / str(how), fused=how, **models.without_ties(name))
        for how in (False, True)
    )
    assert b"experts.gate_up_proj" in (fused / "model.safetensors").read_bytes()
    assert b"experts.0.up_proj" in (apart / "model.safetensors").read_bytes()
    assert np.array_equal(reference_logits(apart), reference_logits(fused))
    for folder in (apart, fused):
        kjit.quantize(folder, tmp_path / f"{folder.name} in int8", format="int8")
    quantised = [reference_logits(tmp_path / f"{how} in int8") for how in (False, True)]
    assert np.array_equal(*quantised)
    wide = widened(tmp_path / "False in int8", apart, tmp_path / "wide")
    expected = RoutedOracle(wide, random_tokens(40, kjit.Model(apart, reference=True))).logits()
    assert np.abs(quantised[0] - expected).max() < 1e-3
    assert b"experts.gate_up_proj" not in (tmp_path / "True in int8" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "qwen3_moe",
            {
                "norm_topk_prob": False,
                "decoder_sparse_step": 3,
                "use_sliding_window": True,
                "sliding_window": 9,
            },
        ),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh", "attention_bias": True}),
        ("deepseek_v2", {"topk_method": "greedy", "mlp_bias": True, "first_k_dense_replace": 1}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True}),
        ("deepseek_v3", {"rms_norm_eps": 0.1, "n_shared_experts": 2, "rope_parameters": None}),
    ],
)
def test_other_configs_mean_what_they_do_to_transformers(name, changes, tmp_path, capfd):
    logits = reference_logits(models.save_random(name, tmp_path, **changes))
    assert "not used" not in capfd.readouterr().err
    tokens = random_tokens(40, kjit.Model(tmp_path, reference=True))
    assert np.abs(logits - RoutedOracle(tmp_path, tokens).logits()).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok must be 1 to 8"),
        ("mixtral", {"num_experts": 4}, "num_local_experts and num_experts differ"),
        ("mixtral", {"num_local_experts": 1024, "num_hidden_layers": 1000}, "65536 in all"),
        ("mixtral", {"num_local_experts": 9}, "block_sparse_moe.gate.weight"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
    ],
)
def test_bad_configs_are_named(name, changes, cause, tmp_path):
    change_config(models.save_random(name, tmp_path), **changes)
    with pytest.raises(kjit.Error, match=cause):
        kjit.Model(tmp_path, reference=True)


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", "deepseek_v3", "gpt_oss", "gemma4 with experts", "nemotron_h with latent experts"]
)
def test_calibration_beats_rounding_and_names_the_experts_that_it_seldom_reached(torch, name, tmp_path):
    folder = models.save_random(name, tmp_path / "plain")
    plain = kjit.Model(folder)
    generator = np.random.default_rng(0)
    sequences = (generator.zipf(1.3, size=(17, 200)) % plain.vocabulary).tolist()
    summary = kjit.quantize(folder, tmp_path / "gptq", format="int4", calibration=sequences[1:])
    kjit.quantize(folder, tmp_path / "nearest", format="int4")
    seldom = [len(experts) for experts in summary.seldom_experts]
    expected = all_logits(plain, sequences[0])
    errors = [
        np.abs(all_logits(kjit.Model(tmp_path / way), sequences[0]) - expected).mean()
        for way in ("gptq", "nearest")
    ]
    print(f"{name}: seldom {seldom}; mean errors {errors}")
    assert len(seldom) == len(summary.layer_errors) > 2
    assert errors[0] < 0.9 * errors[1]
    assert name != "qwen3_5_moe" or all(0 < count < 70 for count in seldom)
    assert name != "deepseek_v3" or seldom[0] == 0


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v2"])
def test_a_scheduler_gives_each_request_the_same_tokens_as_alone(torch, name, tmp_path):
    model = kjit.Model(models.save_random(name, tmp_path))
    prompts = [random_tokens(count, model) for count in range(1, 400, 13)]
    with kjit.Scheduler(model, sequences=16, max_context=512, batch_invariant=True) as scheduler:
        together = scheduler.generate(prompts, max_tokens=24)
        assert together[::3] == [scheduler.generate([prompt], max_tokens=24)[0] for prompt in prompts[::3]]
    model = kjit.Model(models.save_random(name, tmp_path / "no ties", **models.without_ties(name)))
    with kjit.Scheduler(model, sequences=16, max_context=512) as scheduler:
        usual = scheduler.generate(prompts, max_tokens=24)
    # Rounding may turn an answer, so each token is held against the logits of the tokens before it.
    gaps = []
    for prompt, answer in zip(prompts, usual, strict=True):
        logits = all_logits(model, prompt + answer[:-1])[len(prompt) - 1 :]
        gaps += (logits.max(1) - logits[range(24), answer]).tolist()
    print(f"a token's logit is at most {max(gaps):.3g} below the best")
    assert max(gaps) < 0.5  # the logits' spread is 2
