"""The commands that need a tokenizer: perplexity, and chat."""

import json
import math
import os
import pty
import subprocess
import sys
from pathlib import Path

import models
import pytest
from kjit import _text
from running import oracle, run_kjit

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")


def perplexity(*arguments):
    result = run_kjit("perplexity", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def log_probs(transformers, folder, windows, device="cpu"):
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    with torch.no_grad():
        rows = [
            model(torch.tensor([window], device=device)).logits[0, :-1].log_softmax(-1) for window in windows
        ]
    following = [token for window in windows for token in window[1:]]
    return torch.cat(rows), math.exp(-torch.cat(rows)[range(len(following)), following].mean())


@pytest.fixture
def text_model(transformers, tmp_path):
    """A folder whose tokenizer starts a text with a token, as Llama's does."""
    from tokenizers import Tokenizer, pre_tokenizers, processors, trainers
    from tokenizers.models import BPE

    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.train_from_iterator(
        [*PROSE.splitlines(), "\n长江"], trainers.BpeTrainer(vocab_size=1000, special_tokens=["<s>"])
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    folder = models.save_random("llama", tmp_path / "llama")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def test_perplexity_and_divergence_are_those_of_transformers(transformers, text_model, tmp_path):
    (folder, tokenizer), file = text_model, tmp_path / "text"
    other = models.save_random("mistral", tmp_path / "other")
    file.write_text(PROSE[:3000], encoding="utf-8-sig", newline="\r\n")
    tokens = tokenizer.encode(PROSE[:3000])[1:]
    windows = [[0, *tokens[first : first + 199]] for first in range(0, len(tokens), 199)]
    (own, expected), (theirs, _) = (log_probs(transformers, each, windows) for each in (folder, other))
    assert perplexity(folder, "--text", file, "--cpu", "--window=2e2", "--against", other) == {
        "perplexity": pytest.approx(expected, rel=1e-4),
        "tokens": len(tokens),
        "window": 200,
        "kl": pytest.approx(float((theirs.exp() * (theirs - own)).sum(1).mean()), rel=1e-4),
        "top1": pytest.approx(float((own.argmax(1) == theirs.argmax(1)).double().mean())),
    }


def test_a_text_that_cannot_be_scored_is_named(text_model, tmp_path):
    file = tmp_path / "text"
    for content, cause in [(b"", "has no text"), ("words".encode("utf-16"), "not UTF-8")]:
        file.write_bytes(content)
        result = run_kjit("perplexity", text_model[0], "--text", file, "--cpu")
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_a_long_text_gives_the_same_tokens_in_pieces(transformers, real_model, text_model, tmp_path):
    text = (PROSE + "长江 " * 4000 + "1234567" * 3000) * 5
    (tmp_path / "text").write_text(text, encoding="utf-8")
    for tokenizer in (text_model[1], transformers.PreTrainedTokenizerFast.from_pretrained(real_model)):
        pieces = list(_text.tokens_of_file(tokenizer, tmp_path / "text"))
        assert len(pieces) > 3
        assert [token for piece in pieces for token in piece] == tokenizer.encode(
            text, add_special_tokens=False
        )


def test_a_real_perplexity_on_the_gpu_is_that_of_transformers(torch, transformers, real_model, tmp_path):
    (tmp_path / "text").write_text(PROSE, encoding="utf-8")
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(real_model).encode(PROSE)
    _, expected = log_probs(transformers, real_model, [tokens[:2048], tokens[2048:]], "cuda")
    found = perplexity(real_model, "--text", tmp_path / "text")
    print(f"{found}; transformers: {expected:.4f}")
    assert found["perplexity"] == pytest.approx(expected, rel=0.005)


def test_a_chat_remembers_its_turns_and_outlives_one_that_is_too_long(transformers, real_model):
    tokenizer, theirs = (
        transformers.PreTrainedTokenizerFast.from_pretrained(real_model),
        oracle(real_model, None),
    )
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in ("I am Ada.", "Who am I?"):
        messages.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        tokens = theirs.run(prompt, 8, [tokenizer.eos_token_id])[0]
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
    flags = ["--cpu", "--system=Be brief.", "--max-tokens=8", "--max-context=99"]
    result = run_kjit("generate", real_model, *flags, typed=f"\ufeffI am Ada.\r\n\n{'so ' * 99}\nWho am I?")
    assert result.stdout == f"{messages[2]['content']}\n{messages[4]['content']}\n"
    assert (result.returncode, "--max-context is 99" in result.stderr) == (2, True)


def test_a_system_message_needs_a_template(text_model):
    result = run_kjit("generate", text_model[0], "--cpu", "--system=Be brief.", "--prompt=Work")
    assert (result.returncode, "needs a chat template" in result.stderr) == (2, True)


def test_loading_shows_progress_on_a_terminal_alone(small_model):
    arguments = ["generate", str(small_model), "--cpu", "--tokens=1", "--max-tokens=1"]
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-m", "kjit", *arguments], stderr=terminal, check=True)
    assert b"loading" in os.read(screen, 4096)
    assert "loading" not in run_kjit(*arguments).stderr
    os.close(screen)
    os.close(terminal)
