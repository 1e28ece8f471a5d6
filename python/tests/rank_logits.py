"""One of torchrun's ranks. For each folder and count, the first so many ranks save their logits, or an error.

Usage: rank_logits.py JOBS_JSON TOKENS_NPY OUT cpu|gpu
"""

import json
import sys
from pathlib import Path

import kjit
import numpy as np
import torch.distributed as dist


def all_logits(model, sequences):
    """Of prompts and then of one step."""
    cache = kjit.Cache(model, sequences=len(sequences), max_context=sequences.shape[1])
    names = [cache.add() for _ in sequences]
    rows = [
        model.forward(cache, [(name, tokens, len(tokens)) for name, tokens in zip(names, part, strict=True)])
        for part in np.split(sequences, [-1], axis=1)
    ]
    return np.concatenate([each.reshape(len(names), -1, model.vocabulary) for each in rows], axis=1)


def main(jobs, tokens, out, place):
    dist.init_process_group("gloo")
    groups = {count: dist.new_group(range(count)) for count in (2, dist.get_world_size())}
    for index, (folder, count) in enumerate(json.loads(jobs)):
        if dist.get_rank() >= count:
            continue
        try:
            result = all_logits(
                kjit.Model(folder, reference=place == "cpu", group=groups[count]), np.load(tokens)
            )
        except kjit.InvalidArgument as error:
            result = str(error)
        np.save(Path(out, f"{index}-{dist.get_rank()}"), result)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
