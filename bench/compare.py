"""Times every op beside its peers, once they agree on the result, and rewrites the performance page."""

import argparse
import json
import statistics
import time
from pathlib import Path
from random import sample
from typing import Any

import agents
import attention_cases
import batch_cases
import caches
import cycles
import decoder
import drafts
import expert_cases
import formats
import http_loads
import kjit
import loads
import norm_cases
import product_cases
import quant_cases
import render
import served
import snippet_cases
import torch
import weight_forms
from case import Case, Tensors, random
from kjit._hub import model_folder
from kjit.testing import _copies_for, _timer

REPLAYS = 11
AGREEMENT = 2**-7  # relative to the norm of an output: two roundings to bf16


def require_agreement(case: Case, inputs: Tensors) -> None:
    ours = case.kjit(inputs)()
    for name, contender in (case.peers | case.variants).items():
        for mine, theirs in zip(ours, map(case.as_ours, contender(inputs)()), strict=True):
            error = float((mine.float() - theirs.float().view_as(mine)).norm() / theirs.float().norm())
            if not error <= AGREEMENT:
                raise SystemExit(f"{case.op} {case.shape}: kjit and {name} differ by {error:.3g}")


def measure(case: Case) -> dict[str, Any]:
    input_sets = [case.make_inputs() for _ in range(_copies_for(case.bytes_moved))]
    if case.comparable:
        require_agreement(case, input_sets[0])
    contenders = {"kjit": case.kjit} | case.variants | case.peers
    timers = {name: _timer([make(inputs) for inputs in input_sets]) for name, make in contenders.items()}
    # The card lowers its clock under load, so any one order would favour someone.
    orders = [sample(list(timers), len(timers)) for _ in range(REPLAYS)]
    rounds = [{name: timers[name]() for name in order} for order in orders]
    times = {name: round(statistics.median(each[name] for each in rounds), 2) for name in timers}
    print(case.op, case.shape, times, flush=True)
    return {
        "op": case.op,
        "shape": case.shape,
        "bytes": case.bytes_moved,
        "flops": case.flops,
        "microseconds": times,
    }


def python_call_microseconds() -> float:
    """Host time, in bursts too short to fill the launch queue."""
    norm = kjit.compile({"op": "rms_norm", "hidden": 4096})
    x, weight, y = random(1, 4096), random(4096), random(1, 4096)
    times = []
    for _ in range(101):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            norm(x=x, weight=weight, y=y)
        times.append((time.perf_counter() - start) * 1e4)
    return round(statistics.median(times), 2)


def gram_read_seconds() -> float:
    """The first read of an H of 14,336 columns, into a new array."""
    gram = kjit.GramAccumulator(14336)
    gram.add(random(128, gram.columns))
    torch.cuda.synchronize()
    start = time.perf_counter()
    _kept = gram.read()
    return round(time.perf_counter() - start, 3)


def measure_ops(chosen: list[str] | None) -> dict[str, Any]:
    versions = torch.version.cuda, torch.__version__, torch.backends.cudnn.version()
    modules = (
        norm_cases,
        attention_cases,
        batch_cases,
        product_cases,
        quant_cases,
        expert_cases,
        snippet_cases,
    )
    return {
        "gpu": torch.cuda.get_device_name(),
        "software": "CUDA {}, PyTorch {}, cuDNN {}".format(*versions),
        "python_call_microseconds": python_call_microseconds(),
        "snippet_compile_seconds": snippet_cases.compile_seconds(),
        "gram_read_seconds": gram_read_seconds(),
        "gptq_seconds": {inputs: quant_cases.gptq_seconds(inputs) for inputs in (4096, 14336)},
        "cases": [
            measure(case)
            for module in modules
            for case in module.cases()
            if not chosen or case.op.split()[0] in chosen
        ],
    }


def measure_models(real_model: Path) -> dict[str, Any]:
    return {
        "models_gpu": torch.cuda.get_device_name(),
        # First, while this process holds no memory.
        "serving": http_loads.measure()
        | loads.measure()
        | served.measure()
        | agents.measure(real_model)
        | caches.measure(real_model),
        "decoder": decoder.measure_random_models(),
        "weight_forms": weight_forms.measure(),
        "formats": formats.measure(real_model),
        "formats_360m": formats.Judge(Path(model_folder(formats.LARGER_MODEL))).rows(formats.FOUR_BITS),
        "drafts": drafts.measure(real_model),
        "speculation": cycles.measure(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--op", action="append", help="time this op alone; may be repeated")
    part.add_argument("--keep-ops", action="store_true", help="time the models, and keep the page's ops")
    parser.add_argument("--out", type=Path, help="write the JSON here, and leave the page as it is")
    parser.add_argument("--model", default=formats.MODEL, help="a copy of %(default)s, to use offline")
    options = parser.parse_args()
    if options.op and not options.out:
        parser.error("--op needs --out, since the page shows one run of all ops")
    if unknown := set(options.op or ()) - {op["op"] for op in kjit.list_ops()}:
        parser.error(f"unknown op: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")

    torch.manual_seed(0)
    models = {} if options.op else measure_models(Path(model_folder(options.model)))
    ops = json.loads(render.RESULTS.read_bytes()) if options.keep_ops else measure_ops(options.op)
    results = ops | models
    (options.out or render.RESULTS).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if not options.out:
        render.main()


if __name__ == "__main__":
    main()
