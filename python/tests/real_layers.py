"""Layers of a small language model, with their inputs on calibration text and on held-out text."""

from pathlib import Path
from pydoc_data.topics import topics

LAYERS = ("3.self_attn.q_proj", "15.mlp.down_proj", "27.self_attn.o_proj")
WINDOW = 256


def capture(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model.cuda()
    manual = " ".join(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n")))
    licence = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
    layers = {name: model.layers.get_submodule(name) for name in LAYERS}
    tensors = {f"{name}/weight": layer.weight.detach().bfloat16() for name, layer in layers.items()}
    seen = {layer: [] for layer in layers.values()}
    for layer in layers.values():
        layer.register_forward_pre_hook(lambda module, inputs: seen[module].append(inputs[0].bfloat16()))
    for part, text, windows in (("calibration", manual, 192), ("held_out", licence, 7)):
        ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[0, : windows * WINDOW]
        with torch.no_grad():
            for batch in ids.cuda().view(windows, WINDOW).split(8):
                model(batch)
        for name, layer in layers.items():
            tensors[f"{name}/{part}"] = torch.cat(seen[layer]).flatten(0, 1)
            seen[layer].clear()
    return tensors
