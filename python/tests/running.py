"""Ways to run a model, and its oracle."""

import subprocess
import sys

import numpy as np


def oracle(folder, device):
    from kjit._transformers import Oracle

    return Oracle(folder, device)


def random_tokens(count, model):
    return np.random.default_rng(count).integers(model.vocabulary, size=count).tolist()


def run_kjit(*arguments, typed=""):
    return subprocess.run(
        [sys.executable, "-m", "kjit", *map(str, arguments)], input=typed, capture_output=True, text=True
    )
