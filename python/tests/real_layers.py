"""Layers of a small language model, with their inputs on calibration text and on held-out text.

`python real_layers.py FILE` saves them, for a machine that cannot reach the model: see KJIT_TEST_LAYERS.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = ("3.self_attn.q_proj", "15.mlp.down_proj", "27.self_attn.o_proj")
WINDOW = 256


def capture():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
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
            for batch in ids.view(windows, WINDOW).split(8):
                model(batch)
        for name, layer in layers.items():
            tensors[f"{name}/{part}"] = torch.cat(seen[layer]).flatten(0, 1)
            seen[layer].clear()
    return tensors


if __name__ == "__main__":
    import torch
    from safetensors.torch import save_file

    captured = capture()
    for key in (f"{name}/calibration" for name in LAYERS):
        # Far fewer rows with the same XᵀX.
        captured[key] = torch.linalg.qr(captured[key].double(), mode="r").R.float().contiguous()
    save_file(captured, sys.argv[1])
