"""The KL of llm-compressor's INT4 recipes, on the texts of formats.py.

It pins its own compressed-tensors, so it runs in an environment of its own.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import kjit
import torch
import transformers
from formats import WINDOW, Judge
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.awq import AWQModifier


def int4(**weights: object) -> dict[str, Any]:
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "strategy": "group", "group_size": 64} | weights,
    }
    return {"config_groups": {"all": group}, "ignore": ["lm_head"]}


RECIPES = {
    "gptq": [GPTQModifier(**int4())],
    "searched": [GPTQModifier(**int4(symmetric=False, observer="imatrix_mse"))],
    "awq": [AWQModifier(), GPTQModifier(**int4(symmetric=False, observer="mse"))],
    # It would tune zero points, and then not save them.
    "autoround": [AutoRoundModifier(enable_torch_compile=False, **int4())],
}


def quantise(folder: Path, windows: list[list[int]], recipe: str, out: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    text = torch.utils.data.DataLoader([{"input_ids": torch.tensor(each)} for each in windows])
    oneshot(
        model=model,
        dataset=text,
        recipe=RECIPES[recipe],
        max_seq_length=WINDOW,
        num_calibration_samples=len(windows),
    )
    model.save_pretrained(out, save_compressed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("recipe", choices=RECIPES)
    options = parser.parse_args()
    judge = Judge(options.model)
    with tempfile.TemporaryDirectory() as out:
        quantise(options.model, judge.calibration, options.recipe, out)
        print(json.dumps({"recipe": options.recipe} | judge.quality(kjit.Model(out))))


if __name__ == "__main__":
    main()
