"""The quantised checkpoints that are tested, and how a model is judged on them."""

from functools import partial

import numpy as np
from quantizers import (
    auto_round,
    awq,
    compressed_experts,
    compressed_fp4,
    compressed_tensors,
    fine_grained,
    gptq,
    modelopt,
    mxfp4,
    save_plain,
)


def errors_past_ties(model, sequences, found):
    """Each sequence's largest error. A rounded input at a tie may go either way and change all that follows.
    So a sequence that is off runs again with its inputs moved by float32's error, and the nearest counts."""
    import torch

    def errors_of(tokens, logits):
        with torch.no_grad():
            return np.abs(model(torch.tensor(tokens)).logits.numpy() - logits).max((1, 2))

    random, latest = torch.Generator().manual_seed(0), {}

    def nudge(_module, inputs):
        if latest.get("given") is not inputs[0]:  # layers that share an input round it alike
            noise = 1e-6 * torch.randn(inputs[0].shape, generator=random)
            latest.update(given=inputs[0], moved=inputs[0] + noise * inputs[0].abs().mean())
        return latest["moved"]

    errors = errors_of(sequences, found)
    rounding = [
        each
        for each in model.modules()
        if getattr(getattr(each, "quantization_scheme", None), "input_activations", None)
    ]
    hooks = [each.register_forward_pre_hook(nudge) for each in rounding]
    for i in np.flatnonzero(errors >= 1e-4) if hooks else ():
        errors[i] = errors_of(np.tile(sequences[i], (256, 1)), found[i]).min()
    for hook in hooks:
        hook.remove()
    return errors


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
    "auto-round": (auto_round, "qwen3", {}),
    "W4A16": (partial(compressed_tensors, preset="W4A16", weights={"group_size": 32}), "smollm3", {}),
    "W4A16_ASYM": (partial(compressed_tensors, preset="W4A16_ASYM"), "qwen3", WHOLE_BLOCKS),
    "zero points in the MLPs alone": (
        partial(
            compressed_tensors, preset="W4A16", others={r"re:^model\.layers\.\d+\.mlp\..*\Z": "W4A16_ASYM"}
        ),
        "qwen3",
        WHOLE_BLOCKS,
    ),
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
    "NVFP4": (partial(compressed_fp4, preset="NVFP4"), "llama", {}),
    "MXFP4A16": (partial(compressed_fp4, preset="MXFP4A16"), "gemma3", {}),
    "ModelOpt's NVFP4": (partial(modelopt, preset="W4A16_NVFP4_CFG", apart=True), "qwen3", {}),
    "ModelOpt's FP8": (partial(modelopt, preset="FP8_DEFAULT_CFG"), "qwen3", {"num_hidden_layers": 1}),
}

MIXTURES = {
    "gptq experts": (gptq, "qwen3_moe", {"num_experts": 16, "intermediate_size": 256}),
    "awq with latent attention": (awq, "deepseek_v3", {"intermediate_size": 256, "qk_rope_head_dim": 32}),
    "W4A16 experts": (partial(compressed_experts, preset="W4A16"), "qwen3_5_moe", {"num_experts": 12}),
    "FP8 experts with fixed input scales": (
        partial(compressed_experts, preset="FP8"),
        "mixtral",
        {"intermediate_size": 256},
    ),
    "mxfp4": (mxfp4, "gpt_oss", {}),
    "ModelOpt's NVFP4 experts beside FP8": (
        partial(modelopt, preset="NVFP4_DEFAULT_CFG", in_fp8="*self_attn*"),
        "qwen3_moe",
        {"moe_intermediate_size": 96},
    ),
    "gptq by key head": (gptq, "qwen3_next", {"intermediate_size": 256, "linear_num_value_heads": 8}),
}


def write(name, folder, **more):
    """Gives the checkpoint, and what transformers is to run."""
    writer, family, changes = (CASES | MIXTURES)[name]
    return folder / "packed", writer(
        save_plain(family, folder / "plain", **changes | more), folder / "packed"
    )
