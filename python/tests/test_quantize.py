"""`kjit quantize`."""

import json
import math
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import kjit
import models
import numpy as np
import pytest
import quantizers
from kjit import _samples
from running import run_kjit

pytestmark = pytest.mark.usefixtures("transformers")

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
TOKENS = list(range(3, 900, 13))


def logits(folder, tokens=TOKENS, reference=True):
    model = kjit.Model(folder, reference=reference)
    cache = kjit.Cache(model, sequences=1, max_context=len(tokens))
    return model.forward(cache, [(cache.add(), tokens, len(tokens))])


def their_logits(folder, tokens):
    import torch

    with torch.no_grad():
        return quantizers.load(folder, torch.float32)(torch.tensor([tokens])).logits[0]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3_5", {"format": "INT8", "group_size": 0}),
        ("qwen3", {"head": "int8"}),
        ("phi3", {"head": "int4"}),
        ("gemma3", {"format": "fp8"}),
    ],
    ids=str,
)
def test_transformers_loads_what_kjit_writes(format_packages, family, options, tmp_path):
    plain = quantizers.save_plain(family, tmp_path / "plain")
    before = contents(plain)
    summary = kjit.quantize(plain, tmp_path / "out", **options)
    assert contents(plain) == before
    assert len(summary.layer_errors) == 4
    assert all(0 < error < 0.09 for error in summary.layer_errors)
    tokens = TOKENS[:2] if options.get("format") == "fp8" else TOKENS  # more would meet a tie
    assert (
        np.abs(logits(tmp_path / "out", tokens) - their_logits(tmp_path / "out", tokens).numpy()).max() < 1e-3
    )


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "int4"),
        ("mixtral", "int4"),
        ("deepseek_v3", "int4"),
        ("qwen3", "nvfp4"),
        ("llama", "mxfp4"),
        ("gemma4", "nvfp4"),
    ],
)
def test_it_loads_experts_and_fp4_too(format_packages, family, name, tmp_path):
    """In bfloat16, since it keeps some of their tensors so whatever it is asked."""
    import torch

    plain = quantizers.save_plain(family, tmp_path / "plain", **models.without_ties(family))
    assert max(kjit.quantize(plain, tmp_path / "out", format=name).layer_errors) < 0.13

    def error_of(folder):
        with torch.no_grad():
            theirs = quantizers.load(folder, torch.bfloat16)(torch.tensor([TOKENS])).logits[0].float()
        return np.abs(logits(folder) - theirs.numpy()).mean()

    assert error_of(tmp_path / "out") < 1.5 * error_of(plain)


@pytest.mark.parametrize("name", ["int6", "int4-2:4", "int6-2:4", "int8-2:4"])
def test_kjits_own_format_holds_the_nearest_weights(name, tmp_path):
    import torch

    plain = quantizers.save_plain("mistral", tmp_path / "plain")
    kjit.quantize(plain, tmp_path / "out", format=name)
    sparse = name.endswith("2:4")
    options = {
        "bits": int(name[3]),
        "sparsity": "2:4" if sparse else "none",
        "group_size": 32,
        "zero_points": not sparse,
    }
    tensors = {
        key: torch.tensor(kjit.PackedWeights.from_floats(tensor, **options).dequantize())
        if "_proj" in key
        else tensor
        for key, tensor in quantizers.tensors_in(plain).items()
    }
    assert np.array_equal(
        logits(tmp_path / "out"), logits(quantizers.save(tmp_path / "twin", tensors, plain))
    )


def test_a_real_model_keeps_its_tokenizer_and_its_perplexity_in_transformers(
    format_packages, transformers, real_model, tmp_path
):
    out, text = tmp_path / "out", tmp_path / "text"
    result = run_kjit("quantize", real_model, "--format", "int4", "--out", out, "--cpu")
    assert (result.returncode, result.stderr) == (0, "")
    scheme = json.loads((out / "config.json").read_text(encoding="utf-8"))["quantization_config"]
    assert scheme["config_groups"]["group_0"]["weights"]["group_size"] == 64
    text.write_text(PROSE[:1200], encoding="utf-8")
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(out).encode(PROSE[:1200])
    expected = math.exp(-their_logits(out, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].mean())
    found = json.loads(run_kjit("perplexity", out, "--text", text, "--cpu", "--json").stdout)
    assert found["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_bad_requests_are_named_and_leave_nothing(small_model, tmp_path, capfd):
    out = tmp_path / "out"
    for options, cause in [
        ({"format": "int5"}, "format: expected one of int4"),
        ({"head": "nf4"}, "head: expected one of"),
        ({"group_size": 48}, "group_size: expected 32"),
        ({"format": "fp8", "group_size": 32}, "fp8 has a scale for each row"),
    ]:
        with pytest.raises(kjit.InvalidArgument, match=cause):
            kjit.quantize(small_model, out, **options)
    with pytest.raises(kjit.InvalidArgument, match="model's own folder"):
        kjit.quantize(small_model, small_model / "int4")
    with pytest.raises(ZeroDivisionError):
        kjit.quantize(small_model, out, progress=lambda done, _layers: 1 / (done - 2))
    assert (
        "does not go with --cpu"
        in run_kjit("quantize", small_model, "--out", out, "--cpu", "--calibration=x").stderr
    )
    assert not list(tmp_path.iterdir())

    out.mkdir()
    kjit.quantize(small_model, out)
    assert "stay plain, since their inputs are no multiple of 32: mlp.down_proj" in capfd.readouterr().err
    with pytest.raises(kjit.InvalidArgument, match="already holds something"):
        kjit.quantize(small_model, out)
    with pytest.raises(kjit.InvalidArgument, match="already quantised"):
        kjit.quantize(out, tmp_path / "again")
    with pytest.raises(kjit.InvalidArgument, match=r"64 does not divide the 352 inputs of mlp\.down_proj"):
        kjit.quantize(quantizers.save_plain("llama", tmp_path / "plain"), tmp_path / "again", group_size=64)


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_run_leaves_no_folder_that_looks_whole_and_the_next_clears_up(small_model, tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    code = "import kjit, os, sys; kjit.quantize(*sys.argv[1:], progress=lambda *_: os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", code, small_model, out]).returncode == -signal.SIGKILL
    assert out.exists() == exists
    assert not list(tmp_path.rglob("config.json"))
    kjit.quantize(small_model, out)
    assert not list(tmp_path.rglob("*draft*"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_nothing(real_model, tmp_path, ending):
    command = [sys.executable, "-m", "kjit", "quantize", real_model, "--cpu", "--out", tmp_path / "out"]
    with subprocess.Popen(command) as process:
        while not list(tmp_path.iterdir()):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(ending)
    assert process.returncode in (-ending, 128 + ending)
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_is_filled_in_place_and_other_files_go_along(small_model, tmp_path):
    plain, out = shutil.copytree(small_model, tmp_path / "plain"), tmp_path / "out"
    kept = ["LICENSE", "NOTICE.md", "additional_chat_templates/tools.jinja", "mtp.safetensors"]
    dropped = [".git/HEAD", "pytorch_model.bin", "original/consolidated.pth"]
    for name in kept + dropped:
        (plain / name).parent.mkdir(exist_ok=True)
        (plain / name).write_text(name, encoding="utf-8")
    out.mkdir(0o710)
    (out / "lost+found").mkdir()  # as on a new mount, which cannot be replaced
    before = out.stat()
    kjit.quantize(plain, out)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert [(out / name).read_text(encoding="utf-8") for name in kept] == kept
    assert not any((out / name).exists() for name in dropped)
    assert logits(out).shape == (len(TOKENS), 1003)


def test_calibration_files_are_read_as_people_save_them(transformers, real_model, tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(real_model)
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    lines = [json.dumps({"messages": chat}), "", json.dumps(chat), json.dumps({"text": "Plain words"})]
    file = tmp_path / "chats.JSONL"
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    tokens = tokenizer.apply_chat_template(chat, return_dict=False)
    assert _samples.read(tokenizer, file, 2048, 9999) == [tokens, tokens, tokenizer.encode("Plain words")]
    assert _samples.read(tokenizer, file, 8, 11) == [tokens[:8], tokens[8:11]]
    file.write_text(f"{lines[0]}\n{{}}", encoding="utf-8")
    with pytest.raises(kjit.InvalidArgument, match="line 2: expected"):
        _samples.read(tokenizer, file, 2048, 9999)
    file.write_text(json.dumps([{"messages": chat}], indent=2), encoding="utf-8")
    with pytest.raises(kjit.InvalidArgument, match=r"line 1: each line must be a whole JSON .*\(column 2\)"):
        _samples.read(tokenizer, file, 2048, 9999)

    (tmp_path / "text").write_text(PROSE, encoding="utf-8")
    whole = tokenizer.encode(PROSE)
    assert _samples.read(tokenizer, tmp_path / "text", 2048, 9999) == [whole[:2048], whole[2048:]]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {"head": "int4"}),
        ("gemma3", {"format": "int6-2:4"}),
        ("phi3", {"format": "fp8"}),
        ("llama", {"format": "int8", "group_size": 0}),
        ("gemma4", {"format": "nvfp4"}),
        ("nemotron_h", {"format": "mxfp4"}),
    ],
    ids=str,
)
def test_calibration_beats_rounding_to_nearest(torch, family, options, tmp_path):
    plain = quantizers.save_plain(family, tmp_path / "plain")
    random = np.random.default_rng(0)
    sequences = [random.integers(40, size=length) for length in random.integers(1, 400, size=120)]
    summary = kjit.quantize(plain, tmp_path / "gptq", calibration=sequences, **options)
    kjit.quantize(plain, tmp_path / "nearest", **options)
    tokens = random.integers(40, size=200)
    errors = [
        np.abs(logits(tmp_path / name, tokens) - logits(plain, tokens)).mean() for name in ("gptq", "nearest")
    ]
    print(family, options, errors, summary)
    assert errors[0] < errors[1]
    assert summary.calibration_tokens + summary.held_out_tokens == sum(map(len, sequences))


def test_little_calibration_text_is_a_warning(torch, tmp_path, capfd):
    plain = quantizers.save_plain("llama", tmp_path / "plain")
    kjit.quantize(plain, tmp_path / "out", calibration=[range(160)])
    assert "150 tokens for layers of 352 inputs, which should have 2816" in capfd.readouterr().err
    for sequences, cause in [([[1, 2]], "expected 64 to"), ([[5000]], "sequence 0: the token id 5000")]:
        with pytest.raises(kjit.InvalidArgument, match=cause):
            kjit.quantize(plain, tmp_path / "other", calibration=sequences)


def test_gptq_on_a_real_model_gives_the_perplexity_that_it_says(torch, transformers, real_model, tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(real_model)
    manual = "\n\n".join(
        dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    )
    (tmp_path / "manual").write_text(manual, encoding="utf-8")
    flags = ["--calibration", tmp_path / "manual", "--calibration-tokens=32768", "--json"]
    result = run_kjit("quantize", real_model, "--out", tmp_path / "gptq", *flags)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    kjit.quantize(real_model, tmp_path / "nearest")

    held_out = tokenizer.encode(manual)[30720:32768]
    folders = real_model, tmp_path / "gptq", tmp_path / "nearest"
    exact, ours, nearest = (
        torch.tensor(logits(each, held_out, reference=False)).log_softmax(-1) for each in folders
    )
    for found, key in ((exact, "perplexity_before"), (ours, "perplexity_after")):
        assert summary[key] == pytest.approx(math.exp(-found[range(2047), held_out[1:]].mean()), rel=0.005)
    divergences = [float((exact.exp() * (exact - each)).sum(-1).mean()) for each in (ours, nearest)]
    print(summary, divergences)
    assert divergences[0] < divergences[1] / 2
    assert "salt" in run_kjit("generate", tmp_path / "gptq", "--prompt", "Why is the sea salty?").stdout
