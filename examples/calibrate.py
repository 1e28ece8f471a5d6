"""Collects H = XᵀX for each linear layer of a PyTorch model, with the batches shared out over ranks.

    torchrun --standalone --nproc-per-node 2 calibrate.py FOLDER

Plain `python` runs it as one rank. Each layer's H is saved as FOLDER/<layer>.safetensors.
"""

import argparse
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import kjit
import torch
import torch.distributed as dist

HIDDEN, BATCHES, TOKENS = 256, 32, 1024


def make_model() -> torch.nn.Module:
    """Put your own model here."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(HIDDEN, 4 * HIDDEN), torch.nn.GELU(), torch.nn.Linear(4 * HIDDEN, HIDDEN)
    return torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)


def batches_of(rank: int, ranks: int) -> Iterator[torch.Tensor]:
    """And your own data here."""
    for index in range(rank, BATCHES, ranks):
        yield torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(index)).to(
            "cuda", torch.bfloat16
        )


def calibrate(model: torch.nn.Module, batches: Iterable[torch.Tensor]) -> dict[str, kjit.GramAccumulator]:
    grams, hooks = {}, []
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            gram = grams[name] = kjit.GramAccumulator(layer.in_features)
            hooks.append(
                layer.register_forward_hook(lambda _layer, x, _y, gram=gram: gram.add(x[0].contiguous()))
            )
    with torch.no_grad():
        for batch in batches:
            model(batch)
    for hook in hooks:
        hook.remove()
    return grams


def all_reduce(gram: kjit.GramAccumulator) -> None:
    rows = torch.tensor(gram.rows, device="cuda")
    dist.all_reduce(rows)
    dist.all_reduce(torch.as_tensor(gram.packed(), device="cuda"))
    gram.rows = int(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if gpus == 0:
        parser.error("there is no GPU")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    if ranks > 1:
        share_a_gpu = int(os.environ["LOCAL_WORLD_SIZE"]) > gpus  # which NCCL refuses
        dist.init_process_group("gloo" if share_a_gpu else "nccl")

    for name, gram in calibrate(make_model(), batches_of(rank, ranks)).items():
        if ranks > 1:
            all_reduce(gram)
        if rank == 0:
            gram.save(folder / f"{name}.safetensors")
            print(f"layer {name}: {gram.rows} rows of {gram.columns} columns")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
