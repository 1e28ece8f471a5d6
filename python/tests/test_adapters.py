"""LoRA adapters, against peft."""

import json

import kjit
import models
import numpy as np
import pytest
import quantizers

pytestmark = pytest.mark.usefixtures("format_packages")

TOKENS = list(range(100, 130))
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
CASES = {
    "all layers": ("qwen3", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "phi3",
        {"target_modules": "all-linear", "rank_pattern": {"o_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 30}},
    ),
    "embeddings and whole modules": (
        "llama",
        {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["input_layernorm"]},
    ),
    "experts that are stored apart": ("mixtral", EXPERTS),
    "experts with their inputs first": ("gpt_oss", EXPERTS),
    "rows by key head": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba"]}),
    "other names on disk": ("nemotron_h", {"target_modules": ["q_proj", "up_proj"]}),
}


def write_adapter(case, folder):
    """Gives its folder, and the logits that peft computes with it."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    family, options = CASES[case]
    base = quantizers.save_plain(family, folder / "base", **models.without_ties(family))
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch:  # it asks for more of gptqmodel than the tests install
        patch.setattr("peft.tuners.lora.gptq.is_gptqmodel_available", lambda: False)
        patch.setattr("peft.tuners.lora.awq.is_gptqmodel_available", lambda: False, raising=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.03 * torch.randn_like(tensor)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter", model(torch.tensor([TOKENS])).logits[0].detach().numpy()


def logits_of(folder, **options):
    model = kjit.Model(folder, **options)
    cache = kjit.Cache(model, sequences=1, max_context=len(TOKENS))
    return model.forward(cache, [(cache.add(), TOKENS, len(TOKENS))])


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_the_logits_of_peft(case, tmp_path, capfd):
    adapter, expected = write_adapter(case, tmp_path)
    capfd.readouterr()
    assert np.abs(logits_of(adapter, reference=True) - expected).max() < 1e-3
    assert capfd.readouterr().err == ""
    assert np.abs(logits_of(tmp_path / "base", reference=True) - expected).max() > 0.1


def test_the_gpu_gets_the_merged_weights(torch, tmp_path):
    adapter, expected = write_adapter("all layers", tmp_path)
    base = tmp_path / "base"
    of_bfloat16 = np.abs(logits_of(base) - logits_of(base, reference=True)).mean()
    assert np.abs(logits_of(adapter) - expected).mean() < 2 * of_bfloat16


@pytest.mark.parametrize("case", ["all layers", "embeddings and whole modules"])
def test_it_is_merged_before_quantising(case, tmp_path):
    adapter, expected = write_adapter(case, tmp_path)
    kjit.quantize(adapter, tmp_path / "int8", format="int8")
    assert not list((tmp_path / "int8").glob("adapter*"))
    change = np.abs(logits_of(tmp_path / "base", reference=True) - expected).mean()
    assert np.abs(logits_of(tmp_path / "int8", reference=True) - expected).mean() < change / 4


def test_other_kinds_of_adapter_are_refused_by_name(tmp_path):
    from safetensors.torch import load_file, save_file

    adapter, _ = write_adapter("all layers", tmp_path)
    file = adapter / "adapter_config.json"
    config = json.loads(file.read_bytes())
    for key, value in {
        "use_dora": True,
        "lora_bias": True,
        "bias": "all",
        "peft_type": "IA3",
        "init_lora_weights": "pissa",
        "layer_replication": [[0, 2]],
        "alora_invocation_tokens": [1],
        "trainable_token_indices": [1],
    }.items():
        file.write_text(json.dumps(config | {key: value}), encoding="utf-8")
        with pytest.raises(kjit.InvalidArgument, match=key):
            kjit.Model(adapter, reference=True)

    file.write_text(json.dumps(config), encoding="utf-8")
    tensors = load_file(adapter / "adapter_model.safetensors")
    some = next(iter(tensors.values()))
    for name, cause in {"model.layers.9.mlp.up_proj": "no such weight", "lm_head": "ties its head"}.items():
        more = {f"base_model.model.{name}.lora_A.weight": some.clone()}
        save_file(tensors | more, adapter / "adapter_model.safetensors")
        with pytest.raises(kjit.InvalidArgument, match=cause):
            kjit.Model(adapter, reference=True)
