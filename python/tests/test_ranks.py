"""Models that are split among torchrun's processes, over gloo."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import kjit
import models
import numpy as np
import pytest
import quantized
import quantizers
import rank_logits
from running import run_kjit
from serving import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by the client, of /v1/completions

SEQUENCES = np.random.default_rng(0).integers(1000, size=(8, 5))
DIVISIBLE = {
    "qwen3_5": {"linear_num_value_heads": 8},
    "qwen3_moe": {"num_experts": 8},
    "qwen3_5_moe": {"linear_num_value_heads": 8, "num_experts": 12},
    "qwen3_next": {"linear_num_value_heads": 8, "num_experts": 12},
    "gemma4 with experts": {"num_experts": 8},
}
DIVISIBLE |= {name: {"num_local_experts": 8} for name in ("gpt_oss", "minimax_m2")}
DIVISIBLE |= {name: {"n_groups": 4} for name in models.FAMILIES if name.startswith("nemotron_h")}
WHOLE_GROUPS = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(count):
    flags = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags]


def launch(count, *arguments, typed=""):
    result = subprocess.run(
        [*torchrun(count), *map(str, arguments)], input=typed, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def split_logits(jobs, out, place, sequences=SEQUENCES):
    """Each job's result, which must be the same on all its ranks."""
    np.save(out / "tokens", sequences)
    listed = json.dumps([(str(folder), count) for folder, count in jobs])
    launch(max(count for _, count in jobs), rank_logits.__file__, listed, out / "tokens.npy", out, place)
    results = [
        [np.load(out / f"{index}-{rank}.npy") for rank in range(count)]
        for index, (_, count) in enumerate(jobs)
    ]
    assert all(np.array_equal(each, ranks[0]) for ranks in results for each in ranks)
    return [ranks[0] for ranks in results]


def whole_logits(folder):
    return rank_logits.all_logits(kjit.Model(folder, reference=True), SEQUENCES)


def write_formats(names, path):
    changes = {
        "gptq dynamic": {"num_hidden_layers": 4},
        "MXFP4A16": {"num_hidden_layers": 4},
        "FP8_DYNAMIC": {"num_hidden_layers": 4},
        "awq": {"linear_value_head_dim": 64, "num_hidden_layers": 4},
        "gptq v2, 8 bits a row": {"head_dim": 32, "num_attention_heads": 8},
    }
    return {
        name: quantized.write(name, path / name, **WHOLE_GROUPS | changes.get(name, {})) for name in names
    }


@pytest.fixture(scope="module")
def on_the_reference(format_packages, tmp_path_factory):
    """The folder and the result of each family and format, from one launch."""
    path = tmp_path_factory.mktemp("split")
    folders = {
        name: models.save_random(name, path / name, fused=name == "qwen3_moe", **DIVISIBLE.get(name, {}))
        for name in models.FAMILIES
    }
    jobs = {(name, count): (folder, count) for name, folder in folders.items() for count in (2, 4)}
    jobs |= {(name, 2): (folder, 2) for name, (folder, _) in write_formats(quantized.CASES, path).items()}
    results = split_logits(list(jobs.values()), path, "cpu")
    return {key: (jobs[key][0], result) for key, result in zip(jobs, results, strict=True)}


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", models.FAMILIES)
def test_every_family_gives_one_ranks_logits(on_the_reference, name, count):
    folder, logits = on_the_reference[name, count]
    np.testing.assert_allclose(logits, whole_logits(folder), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", quantized.CASES)
def test_so_does_every_format(on_the_reference, name):
    folder, logits = on_the_reference[name, 2]
    if name == "gptq desc_act":
        assert 'o_proj.weight": its inputs are reordered (desc_act)' in str(logits)
        return
    whole = whole_logits(folder)
    if name in ("W8A8", "W8A8 asymmetric", "FP8_DYNAMIC"):  # each rank scales its own share of a token
        assert np.abs(logits - whole).mean() < np.abs(whole_logits(folder.parent / "plain") - whole).mean()
        return
    if name in ("W8A8 static", "FP8", "FP8_BLOCK"):
        import torch

        assert (
            quantized.errors_past_ties(quantizers.load(folder, torch.float64), SEQUENCES, logits).max() < 1e-4
        )
    else:
        np.testing.assert_allclose(logits, whole, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def talker(real_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("talker")
    models.save_random("llama", path, vocab_size=49152, hidden_size=32, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / name, path)
    return path


def test_a_chat_under_torchrun_is_one_processs(talker):
    command = ["generate", talker, "--cpu", "--max-tokens=6", "--temperature=1"]
    assert (
        launch(2, "-m", "kjit", *command, typed="Hello\nAgain\n")
        == run_kjit(*command, typed="Hello\nAgain\n").stdout
    )


def test_two_ranks_score_a_prompt_as_one_does(talker, openai):
    body = {
        "prompt": list(range(200)),
        "echo": True,
        "logprobs": 0,
        "max_tokens": 2,
        "logit_bias": {"7": 100},
    }
    scores = []
    for launcher in ([sys.executable], torchrun(2)):
        with Server(talker, "--cpu", launcher=launcher) as server:
            scores.append(
                server.ask("/v1/completions", body)[1]["choices"][0]["logprobs"]["token_logprobs"][1:]
            )
    assert len(scores[0]) == 201
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_sigterm_under_torchrun_ends_every_request_before_sigkill_comes(talker, openai):
    with Server(talker, "--cpu", launcher=torchrun(2)) as server:
        endless = {"prompt": [5], "n": 16, "max_tokens": 4000, "ignore_eos": True}
        waiting = [
            server.send("/v1/completions", endless),
            server.send("/v1/completions", "{", **{"Content-Length": "9"}),
        ]
        server.wait_for("kjit_requests_running", 16)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(29)
        assert [each.getresponse().status for each in waiting] == [503, 503]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_ends_the_other(talker, openai, victim):
    """With no launcher to end it, as on another machine."""
    port = str(free_port())
    shared = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    environment = os.environ | shared | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    command = [sys.executable, "-m", "kjit", "serve", talker, "--cpu"]
    with subprocess.Popen(
        command, env=environment | {"RANK": "1"}, stderr=subprocess.PIPE, text=True
    ) as follower:
        try:
            with Server(talker, "--cpu", environment=environment | {"RANK": "0"}) as server:
                assert (
                    server.client.completions.create(
                        model="m", prompt=[5], max_tokens=3
                    ).usage.completion_tokens
                    == 3
                )
                processes = [server.process, follower]
                processes.pop(victim).kill()
                assert processes[0].wait(10) == 1
                assert "the ranks are cut off" in processes[0].stderr.read()
        finally:
            follower.kill()


def test_two_ranks_on_the_gpu_are_within_twice_the_error_of_transformers(torch, format_packages, tmp_path):
    names = ("llama", "qwen3_5", "qwen3_5_moe")
    folders = [
        models.save_random(
            name,
            tmp_path / name,
            **{"intermediate_size": 256} | DIVISIBLE.get(name, {}) | models.without_ties(name),
        )
        for name in names
    ]
    cases = dict(zip(names, zip(folders, folders, strict=True), strict=True))
    cases |= write_formats(["awq", "gptq v1 with zero points", "FP8_BLOCK"], tmp_path)
    # Other tokens can miss the bound by rounding alone. Where a first token's q and k are nearly orthogonal,
    # DeltaNet's norm magnifies bf16's error up to tenfold, in transformers too.
    sequences = np.random.default_rng(0).integers(1000, size=(4, 48))
    results = split_logits([(folder, 2) for folder, _ in cases.values()], tmp_path, "gpu", sequences)
    ratios = {}
    for (name, (_, twin)), logits in zip(cases.items(), results, strict=True):
        with torch.no_grad():
            exact, theirs = (
                quantizers.load(twin, dtype)(torch.tensor(sequences)).logits.float().numpy()
                for dtype in (torch.float32, torch.bfloat16)
            )
        error, their_error = (np.abs(each - exact).max() for each in (logits, theirs))
        print(f"{name}: logit error {error:.3g}, transformers' {their_error:.3g}")
        ratios[name] = error / their_error
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


def test_the_real_model_serves_on_three_ranks_and_ends_its_requests(torch, real_model, openai):
    with Server(real_model, "--batch=8", "--cache-tokens=4096", launcher=torchrun(3)) as server:
        turn = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.client.chat.completions.create(
            model="m", messages=turn, temperature=0, stream=True, max_tokens=30
        )
        text = next(stream).choices[0].delta.content
        server.process.send_signal(signal.SIGTERM)
        text += "".join(chunk.choices[0].delta.content for chunk in stream)
        print(text)
        assert "Paris" in text
        server.process.wait(25)


def test_quantising_on_two_ranks_is_as_good_as_on_one(torch, real_model, tmp_path):
    """Ranks add up a Hessian in another order, and then GPTQ rounds otherwise. So this compares means."""
    manual = "\n\n".join(
        dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    )
    (tmp_path / "unseen").write_text(manual[-80000:], encoding="utf-8")
    scoring = ["--text", tmp_path / "unseen", "--against", real_model, "--json"]

    def divergences(start):
        seen, one, two = (tmp_path / f"{name}{start}" for name in ("seen", "one", "two"))
        seen.write_text(manual[start:-80000], encoding="utf-8")
        flags = ["--calibration", seen, "--calibration-tokens=32768", "--json"]
        split = json.loads(launch(2, "-m", "kjit", "quantize", real_model, "--out", two, *flags))
        alone = json.loads(run_kjit("quantize", real_model, "--out", one, *flags).stdout)
        assert split["calibration_tokens"] == alone["calibration_tokens"]
        return [json.loads(run_kjit("perplexity", each, *scoring).stdout)["kl"] for each in (one, two)]

    with ThreadPoolExecutor() as pool:
        pairs = list(pool.map(divergences, range(0, 4000, 1000)))
    print(f"held-out KL on one rank and on two: {pairs}")
    one, two = np.mean(pairs, axis=0)
    assert two == pytest.approx(one, rel=0.03)


def test_perplexity_under_torchrun_is_one_processs(torch, real_model, tmp_path):
    (tmp_path / "text").write_text(models.PASSAGE * 3, encoding="utf-8")
    command = ["perplexity", real_model, "--text", tmp_path / "text", "--json"]
    whole = json.loads(run_kjit(*command).stdout)
    assert json.loads(launch(3, "-m", "kjit", *command)) == pytest.approx(whole, rel=0.02)


def test_a_group_of_nccl_becomes_kjits_own(torch, small_model, run_python):
    code = f"""
        import kjit, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        decoder = kjit.Decoder(kjit.Model({str(small_model)!r}, group=dist.group.WORLD))
        print(len(decoder.generate([1, 2, 3], max_tokens=9)), decoder.engine)
        dist.destroy_process_group()
    """
    assert run_python(code).splitlines()[-1] == "9 composed"
