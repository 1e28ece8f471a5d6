"""Drafters as their own packages save them, and those packages' logits.

Each maker writes one for a target's folder. It gives the `draft_model`, and an oracle: from the target, a
context and the drafts that followed, that gives each draft's logits, and any chances.
"""

import copy
import json
import os
import sys
from unittest import mock

import models
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

# Its models are not to be compiled, and only its trainer needs these two. No other test is to see this.
ABSENT = [name for name in ("datasets", "hs_connectors") if name not in sys.modules]
sys.modules |= {name: mock.MagicMock(__spec__=mock.Mock()) for name in ABSENT}
with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
    import speculators
    from speculators.convert.mtp import converter
for name in ABSENT:
    del sys.modules[name]

LAYER = {key: value for key, value in models.SMALL.items() if "token_id" not in key} | {
    "num_attention_heads": 8,
    "head_dim": 32,
    "intermediate_size": 256,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
VOCABULARY = LAYER["vocab_size"]


def randomized(module, one_plus=False):
    torch.manual_seed(1)
    for key, tensor in [*module.named_parameters(), *filter(models.is_learnt_buffer, module.named_buffers())]:
        tensor.data = tensor.normal_(*models.mean_and_spread(key, tensor.shape, one_plus)).bfloat16().float()
    return module.eval()


def like(target, module):
    """A copy in the target's dtype. Frequencies stay in float32, as they do when a model is loaded."""
    own = copy.deepcopy(module)
    for tensor in own.parameters():
        tensor.data = tensor.data.to(target.dtype)
    return own


def states_of(target, tokens, layers):
    """Those that enter the layers, or the final norm, for all but the last token."""
    last = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = [*target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[:-1], *last]
    return torch.cat([states[layer] for layer in layers], -1)


def outputs_of(module, call):
    outputs = []
    with module.register_forward_hook(lambda _, __, output: outputs.append(output[0])):
        call()
    return outputs


def spread(logits, drafter):
    if drafter.d2t is None:
        return logits
    whole = logits.new_full((len(logits), VOCABULARY), -torch.inf)
    whole[:, torch.arange(len(drafter.d2t)) + drafter.d2t] = logits
    return whole


def edit_config(folder, edit):
    (folder / "config.json").write_text(json.dumps(edit(json.loads((folder / "config.json").read_text()))))


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(
        load_file(path) | {key: value.contiguous() for key, value in tensors.items()}, path, {"format": "pt"}
    )


def speculator(kind, layers, **options):
    layers._attn_implementation = "eager"
    verifier = speculators.VerifierConfig(name_or_path=None, architectures=[])
    proposal = speculators.proposals.GreedyTokenProposalConfig(speculative_tokens=1)
    common = speculators.SpeculatorsConfig(
        algorithm=kind, proposal_methods=[proposal], default_proposal_method="greedy", verifier=verifier
    )
    model = speculators.SpeculatorModel.registry[kind]
    drafter = model(model.config_class(transformer_layer_config=layers, speculators_config=common, **options))
    if drafter.use_draft_vocab:
        kept = (
            torch.randperm(VOCABULARY, generator=torch.manual_seed(2))[: drafter.draft_vocab_size]
            .sort()
            .values
        )
        drafter.load_vocab_mappings(
            torch.isin(torch.arange(VOCABULARY), kept), kept - torch.arange(len(kept))
        )
    return randomized(drafter, kind == "mtp")


def chained(step, target, tokens, drafts):
    """An MTP head's: each draft's row follows all of those before."""
    states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
    for count in range(len(drafts)):
        states = torch.cat([states, step(states, torch.tensor([tokens[1:] + drafts[:count]]))[:, -1:]], 1)
    return target.lm_head(states[0, -len(drafts) :]), None


def qwen_mtp(folder, _):
    config = transformers.AutoConfig.from_pretrained(folder)
    drafter = speculator("mtp", config)
    stored = {}
    for key, tensor in drafter.mtp_layers.state_dict(prefix="mtp_layers.").items():
        pairs = [*converter.MTP_EXACT_REMAP.items(), *converter.MTP_PREFIX_REMAP]
        stored[next(key.replace(own, name) for name, own in pairs if key.startswith(own))] = tensor.bfloat16()
    save_file(stored, folder / "mtp.safetensors")

    def oracle(target, tokens, drafts):
        own = like(target, drafter)
        own.embed_tokens = target.model.embed_tokens

        def step(states, ids):
            inputs = (
                pad(ids, (1, 1)),
                pad(states, (0, 0, 0, 2)),
            )  # it shifts the tokens, and keeps two as labels
            return outputs_of(own.mtp_layers[0], lambda: own(*inputs))[0][None]

        return chained(step, target, tokens, drafts)

    return None, oracle


def deepseek_mtp(folder, _):
    from transformers.modeling_layers import MtpModel

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    layer = randomized(MtpModel(model, 1).layers[0])
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    stored = {
        prefix + key.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): tensor
        for key, tensor in layer.state_dict().items()
    }
    add_tensors(folder, stored)
    edit_config(folder, lambda config: config | {"num_nextn_predict_layers": 1})

    def oracle(target, tokens, drafts):
        head = MtpModel(target, 1).eval()
        head.layers[0] = like(target, layer)

        def step(states, ids):
            positions = 1 + torch.arange(ids.shape[1])[None]
            return outputs_of(
                head.layers[0], lambda: head(ids, states, torch.ones_like(ids), positions, None)
            )[0][None]

        return chained(step, target, tokens, drafts)

    return None, oracle


def eagle3(_, out, model_type="llama", taps=None, spec_forge=False, **options):
    layers = transformers.AutoConfig.for_model(model_type, **LAYER | {"num_hidden_layers": 1})
    drafter = speculator(
        "eagle3", layers, eagle_aux_hidden_state_layer_ids=taps, **{"draft_vocab_size": 600} | options
    )
    if spec_forge:
        own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 600}
        own["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}
        (out / "config.json").write_text(json.dumps(layers.to_diff_dict() | own))
        stored = {key.replace("layers.0", "midlayer"): tensor for key, tensor in drafter.state_dict().items()}
        save_file(
            {key: stored[key] for key in stored if not key.startswith(("embed", "verifier"))},
            out / "model.safetensors",
        )
    else:
        drafter.save_pretrained(out)

    def oracle(target, tokens, drafts):
        own = like(target, drafter)
        own.embed_tokens = target.model.embed_tokens if spec_forge else own.embed_tokens
        count = target.config.num_hidden_layers
        states = states_of(target, tokens, taps or [2, count // 2, count - 3])
        ids = torch.tensor([tokens[1:] + drafts])
        states = pad(states, (0, 0, 0, len(drafts)))
        steps = outputs_of(
            own.lm_head, lambda: own(states, ids, torch.zeros_like(ids), ttt_steps=len(drafts))
        )
        return spread(torch.stack(steps)[:, len(tokens) - 2], own), None

    return out, oracle


def z_lab_dflash(_, out, own_keys, **keys):
    from dflash.model import DFlashDraftModel, extract_context_feature

    keys = LAYER | {"num_hidden_layers": 2, "num_target_layers": 4, "block_size": 8} | keys
    drafter = randomized(
        DFlashDraftModel(transformers.Qwen3Config(**keys, dflash_config={"mask_token_id": 5} | own_keys))
    )
    drafter.save_pretrained(out)

    def oracle(target, tokens, drafts):
        own = like(target, drafter)
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = target.model.embed_tokens.weight[torch.tensor([tokens[-1:] + [5] * len(drafts)])]
        hidden = own(
            torch.arange(len(tokens) + len(drafts))[None],
            None,
            block * own_keys.get("input_embedding_scale", 1),
            extract_context_feature(states, own.target_layer_ids),
        )
        return own.compute_logits(hidden[0, 1:], target.lm_head), None

    return out, oracle


def speculators_dflash(_, out, kind, taps, deep_spec=False, **options):
    layers = transformers.Qwen3Config(**LAYER | {"num_hidden_layers": 2})
    options = {"draft_vocab_size": VOCABULARY, "block_size": 7, "mask_token_id": 5} | options
    drafter = speculator(kind, layers, aux_hidden_state_layer_ids=taps, **options)
    drafter.save_pretrained(out)
    if deep_spec:
        own = {
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": [tap - 1 for tap in taps],
            "enable_confidence_head": True,
        }
        edit_config(out, lambda _: layers.to_diff_dict() | options | own)
        add_tensors(
            out, {key: drafter.state_dict()[key] for key in ("embed_tokens.weight", "lm_head.weight")}
        )

    def oracle(target, tokens, drafts):
        own = like(target, drafter)
        if not deep_spec:
            own.embed_tokens = target.model.embed_tokens
            own.lm_head = own.lm_head if own.use_draft_vocab else target.lm_head
        first = 0 if own.config.sample_from_anchor else 1
        own.block_size = first + len(drafts)
        ids = torch.tensor([tokens + drafts + [0]])
        states = pad(states_of(target, tokens, taps), (0, 0, 0, len(drafts) + 2))
        anchors = (torch.arange(ids.shape[1]) == len(tokens) - 1)[None].long()
        with mock.patch(f"speculators.models.{kind}.core.compute_metrics", return_value=(0, {})) as judge:
            own(states, ids, anchors, states[..., :128], torch.zeros_like(ids), max_anchors=1)
        logits, _, confidence = judge.call_args.args[:3]
        return spread(logits[0, first:], own), confidence[0, first:].sigmoid() if kind == "dspark" else None

    return out, oracle


WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 4.0}
KINDS = {
    "MTP": ("qwen3_5", qwen_mtp, {}),
    "MTP with experts": ("qwen3_5_moe", qwen_mtp, {}),
    "DeepSeek's MTP": ("deepseek_v3", deepseek_mtp, {}),
    "EAGLE-3": ("llama", eagle3, {"norm_before_residual": True}),
    "SpecForge's EAGLE-3": ("qwen3_5", eagle3, {"taps": [1, 2, 4], "spec_forge": True}),
    "EAGLE 3.1": (
        "llama",
        eagle3,
        {"model_type": "qwen3", "taps": [0, 3], "fc_norm": True, "norm_output": True},
    ),
    "EAGLE-3 with one norm": (
        "llama",
        eagle3,
        {"taps": [3, 1, 2], "norm_before_fc": True, "draft_vocab_size": VOCABULARY},
    ),
    "DFlash": ("qwen3_5", z_lab_dflash, {"own_keys": {}}),
    "DFlash with windows": (
        "llama",
        z_lab_dflash,
        {"own_keys": {"target_layer_ids": [0, 3]} | SCALES} | WINDOWS,
    ),
    "speculators' DFlash": (
        "llama",
        speculators_dflash,
        {"kind": "dflash", "taps": [1, 3], "draft_vocab_size": 600},
    ),
    "DSpark": (
        "llama",
        speculators_dflash,
        {
            "kind": "dspark",
            "taps": [1, 2, 4],
            "markov_rank": 32,
            "draft_vocab_size": 600,
            "sample_from_anchor": False,
        },
    ),
    "DeepSpec's DSpark": (
        "llama",
        speculators_dflash,
        {"kind": "dspark", "taps": [2, 3], "markov_rank": 64, "deep_spec": True},
    ),
}


def make(kind, folder):
    """The target's folder, and what the kind's maker gives."""
    family, maker, options = KINDS[kind]
    target = models.save_random(family, folder / "target", **models.without_ties(family))
    (folder / "drafter").mkdir()
    with torch.no_grad():
        return target, *maker(target, folder / "drafter", **options)
