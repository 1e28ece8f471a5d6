"""Checkpoints made by transformers."""

import copy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The lighthouse stood on a rock two miles from the shore. Every evening the keeper climbed its hundred "
    "steps, trimmed the wick, and wound the clockwork that turned the lens. In winter the supply boat came "
    "once a month, and he passed the time by drawing the birds that rested on the rail."
)
SMALL = {
    "vocab_size": 1003,
    "hidden_size": 128,
    "intermediate_size": 264,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 10 for pair in range(12)],
    "long_factor": [2.0 + pair for pair in range(12)],
}
CONFIGS = {
    "qwen3_5": SMALL
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 48,
    },
    "qwen3": SMALL | {"model_type": "qwen3", "head_dim": 48, "tie_word_embeddings": True},
    "qwen2": SMALL | {"model_type": "qwen2", "rope_parameters": YARN},
    "llama": SMALL
    | {"model_type": "llama", "rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": SMALL | {"model_type": "mistral", "head_dim": 48, "sliding_window": 50},
    "gemma3": SMALL
    | {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "query_pre_attn_scalar": 48,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 12.0,
        "tie_word_embeddings": False,
    },
    "phi3": SMALL
    | {
        "model_type": "phi3",
        "pad_token_id": None,
        "sliding_window": 90,
        "original_max_position_embeddings": 256,
        "rope_parameters": LONGROPE,
    },
    "smollm3": SMALL
    | {
        "model_type": "smollm3",
        "pad_token_id": None,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 60,
    },
}
GEMMA4 = SMALL | {
    "model_type": "gemma4_text",
    "head_dim": 64,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 12.0,
}
MAMBA = SMALL | {
    "model_type": "nemotron_h",
    "head_dim": 48,
    "mamba_num_heads": 12,
    "mamba_head_dim": 32,
    "ssm_state_size": 48,
    "n_groups": 2,
    "time_step_min": 1e-30,  # transformers 5.17 floors a prompt's steps there, unlike its later releases
}
GROWING = YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.1}
CONFIGS |= {
    "gemma2": SMALL
    | {"model_type": "gemma2", "head_dim": 64, "sliding_window": 40, "attn_logit_softcapping": 4.0},
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        "vocab_size_per_layer_input": SMALL["vocab_size"],
        "hidden_size_per_layer_input": 64,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
    },
    "gemma4_unified": GEMMA4
    | {
        "model_type": "gemma4_unified_text",
        "num_attention_heads": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "granite": SMALL
    | {
        "model_type": "granite",
        "mlp_bias": True,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 2.2,
        "attention_multiplier": 0.125,
        "logits_scaling": 1.6,
    },
    "ministral3": SMALL
    | {"model_type": "ministral3", "head_dim": 48, "pad_token_id": None, "rope_parameters": GROWING},
    "nemotron_h": MAMBA | {"hybrid_override_pattern": "M-*M"},
}
for _name in ("gemma2", "gemma4", "gemma4_unified"):
    CONFIGS[_name]["tie_word_embeddings"] = False  # or it would only repeat a token
EXPERTS = SMALL | {"num_hidden_layers": 3, "moe_intermediate_size": 128, "num_experts_per_tok": 3}
LATENT = EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 12, "n_group": 4, "topk_group": 2}
MIXTURES = {
    "qwen3_moe": EXPERTS
    | {
        "model_type": "qwen3_moe",
        "head_dim": 48,
        "num_experts": 9,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "qwen3_5_moe": CONFIGS["qwen3_5"]
    | EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "full_attention_interval": 2,
        "num_experts": 70,
        "shared_expert_intermediate_size": 96,
    },
    "mixtral": SMALL | {"model_type": "mixtral", "intermediate_size": 256, "sliding_window": 50},
    "deepseek_v2": LATENT
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 2.0,
        "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": LATENT
    | {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "q_lora_rank": 96,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 64,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
    },
}
ROUTED_MAMBA = MAMBA | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 160,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 1.5,
}
MIXTURES |= {
    "gemma4 with experts": GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 128,
        "enable_moe_block": True,
        "num_experts": 10,
        "top_k_experts": 3,
        "moe_intermediate_size": 96,
    },
    "glm4_moe_lite": {
        key: value for key, value in MIXTURES["deepseek_v3"].items() if key != "first_k_dense_replace"
    }
    | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse", "dense", "sparse"]},
    "gpt_oss": SMALL
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 160,
        "num_local_experts": 10,
        "num_experts_per_tok": 3,
        "sliding_window": 30,
    },
    "minimax_m2": SMALL
    | {
        "model_type": "minimax_m2",
        "intermediate_size": 128,
        "head_dim": 48,
        "num_local_experts": 10,
        "num_experts_per_tok": 3,
        "partial_rotary_factor": 0.5,
    },
    "nemotron_h with experts": ROUTED_MAMBA,
    "nemotron_h with latent experts": ROUTED_MAMBA | {"moe_latent_size": 64},
    "qwen3_next": MIXTURES["qwen3_5_moe"]
    | {"model_type": "qwen3_next", "num_experts": 10, "norm_topk_prob": False, "mlp_only_layers": [1]},
}
FAMILIES = [*CONFIGS, *MIXTURES]
CONFIGS |= {
    "qwen3_5 0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
    "llama 1B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192},
    },
}
CONFIGS["qwen3_5 4B"] = CONFIGS["qwen3_5 0.8B"] | {
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
}
ONE_PLUS = ("qwen3_5", "qwen3_next", "gemma2", "gemma3")


def mean_and_spread(name, shape, one_plus):
    """Default initialisation hides faults, so norms are uneven, states remember and attention is sharp."""
    if "A_log" in name:
        return -3.5, 1
    if name.endswith(("scale", "layer_scalar", ".D")):
        return 1, 0.2
    if "sinks" in name:
        return 3, 2
    if "experts" in name and "gate_up_proj_bias" in name:
        return 0, 4  # some reach the clamps
    if "norm" in name:
        return (0 if one_plus and "linear_attn" not in name else 1) + ("q_norm" in name), 0.3
    if "dt_bias" in name or "conv1d" in name:
        return 0, 0.5
    if "bias" in name:
        return 0, 0.5 if "q_proj" in name or "k_proj" in name else 0.05  # more would drown the tokens
    return 0, (2 if any(part in name for part in ("embed", "lm_head", "q_proj")) else 1) / shape[-1] ** 0.5


def is_learnt_buffer(item):
    return item[0].endswith(("e_score_correction_bias", "layer_scalar"))


def without_ties(name):
    """Changes with which a token takes every expert, so that no near tie can change its result."""
    if name not in MIXTURES:
        return {}
    counts = ("n_routed_experts", "num_local_experts", "num_experts", "num_experts_per_tok", "top_k_experts")
    changes = {key: 8 for key in counts if key in MIXTURES[name]}
    if name == "mixtral":
        return {"num_local_experts": 8, "num_experts_per_tok": 8}
    return changes | ({"topk_group": 4} if "n_group" in MIXTURES[name] else {})


def randomize(name, model):
    for key, tensor in [*model.named_parameters(), *filter(is_learnt_buffer, model.named_buffers())]:
        tensor.data.normal_(*mean_and_spread(key, tensor.shape, name.startswith(ONE_PLUS)))
        if name.startswith("gemma4") and "q_norm" in key:
            tensor.data /= tensor.numel() ** 0.5  # its scores have no scale
    return model


def save_random(name, folder, device="cpu", fused=False, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy((CONFIGS | MIXTURES)[name]) | changes), dtype=torch.bfloat16
        )
    randomize(name, model).save_pretrained(
        folder, max_shard_size="600KB" if name == "qwen3_5" else "5GB", save_original_format=not fused
    )
    return folder
