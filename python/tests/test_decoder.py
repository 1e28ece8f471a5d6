import json
import re

import kjit
import models
import numpy as np
import pytest
from models import FAMILIES
from running import oracle, random_tokens, run_kjit

pytestmark = pytest.mark.usefixtures("transformers")
ENGINES = ("composed", "megakernel")


def chat(tokenizer, question):
    turn = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)


def logits_along(decoder, prompt, tokens):
    decoder.reset()
    decoder.prefill(prompt)
    steps = []
    for token in tokens:
        steps.append(decoder.logits())
        decoder.step(token)
    return np.stack(steps)


def compare_reference(folder, make_prompt):
    decoder = kjit.Decoder(folder, reference=True)
    prompt = make_prompt(decoder)
    tokens, expected, _ = oracle(folder, None).run(prompt, 32)
    error = np.abs(logits_along(decoder, prompt, tokens) - expected.numpy()).max()
    print(f"{folder.name}: the reference differs from transformers by {error:.2g}")
    assert error < 1e-3
    decoder.reset()
    assert decoder.generate(prompt, max_tokens=32, end_tokens=[]) == tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_matches_transformers(name, tmp_path):
    compare_reference(models.save_random(name, tmp_path), lambda decoder: random_tokens(70, decoder))


def test_the_reference_matches_transformers_on_real_weights(transformers, real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    compare_reference(real_model, lambda _: tokenizer.encode("A lighthouse keeper's day began with"))


def test_the_command_streams_the_text_of_transformers(transformers, real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    question = "Repeat this: 长江 🌧"
    prompt = chat(tokenizer, question)
    tokens, _, _ = oracle(real_model, None).run(prompt, 24, [tokenizer.eos_token_id])
    result = run_kjit("generate", real_model, "--cpu", "--prompt", question, "--max-tokens", 24)
    assert result.stdout == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
    assert "tokens/s" in result.stderr


def test_a_corpus_from_transformers_holds_the_reference(tmp_path):
    folder, corpus = models.save_random("llama", tmp_path), tmp_path / "corpus.json"
    built = run_kjit("corpus", "build", folder, "--transformers", "--cpu", "--steps", 3, "--out", corpus)
    assert built.returncode == 0, built.stderr
    lengths = [
        len(item["prompt_token_ids"]) for item in json.loads(corpus.read_text(encoding="utf-8"))["items"]
    ]
    assert (len(lengths), min(lengths), max(lengths)) == (50, 1, 480)
    assert run_kjit("corpus", "check", folder, corpus, "--cpu").returncode == 0


def test_a_real_model_answers_on_both_engines(torch, transformers, real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    prompt = chat(tokenizer, "Why is the sea salty?")
    tokens, expected, their_error = oracle(real_model, 0).run(prompt, 64, [tokenizer.eos_token_id])
    for engine in ENGINES:
        decoder = kjit.Decoder(real_model, engine=engine)
        assert decoder.engine == engine
        error = np.abs(logits_along(decoder, prompt, tokens) - expected.numpy()).max()
        result = run_kjit("generate", real_model, "--engine", engine, "--prompt", "Why is the sea salty?")
        print(f"{engine}: logit error {error:.3g}, transformers' {their_error:.3g}: {result.stdout[:200]!r}")
        assert error <= 2 * their_error
        assert f"engine: {engine}" in result.stderr
        assert result.stdout.startswith(tokenizer.decode(tokens[:4]))
        assert "salt" in result.stdout


def test_a_quantised_real_model_chats_on_the_megakernel_and_drafts_for_the_plain_one(
    torch, real_model, tmp_path
):
    kjit.quantize(real_model, tmp_path, format="int4", head="int8")
    chatted = run_kjit("generate", tmp_path, "--engine=megakernel", typed="What is the capital of France?\n")
    print(repr(chatted.stdout))
    assert "Paris" in chatted.stdout
    assert chatted.stderr == ""

    question = ["--prompt", f"Repeat this text exactly: {models.PASSAGE}", "--max-tokens", 100]
    plain = run_kjit("generate", real_model, *question)
    # A drafter of the model's own size never pays, so the loop would not ask it.
    for flags in (["--drafts=7"], [f"--draft-model={tmp_path}", "--always-draft"]):
        drafted = run_kjit("generate", real_model, *question, *flags)
        print(drafted.stderr)
        assert drafted.stdout == plain.stdout
        accepted, checked = map(int, re.findall(r"(\d+) of (\d+) drafts", drafted.stderr)[0])
        assert accepted > checked / 3


def test_drafts_leave_the_tokens_as_they_are(small_model):
    expected = kjit.Decoder(small_model, reference=True).generate([1, 2], max_tokens=12, temperature=1)
    decoder = kjit.Decoder(small_model, reference=True, draft_model=small_model, drafts=3, always_draft=True)
    assert decoder.generate([1, 2], max_tokens=12, temperature=1) == expected
    checked, accepted = decoder.draft_counts
    assert accepted == checked > 0
    with pytest.raises(kjit.InvalidArgument, match="must be a Model too"):
        kjit.Decoder(kjit.Model(small_model, reference=True), draft_model=small_model)


@pytest.mark.parametrize("name", [name for name in models.CONFIGS if "4B" not in name])
def test_the_gpu_is_within_twice_the_error_of_transformers(torch, name, tmp_path):
    folder = models.save_random(name, tmp_path, "cpu" if name in FAMILIES else "cuda")
    decoder = kjit.Decoder(folder, max_context=600)
    prompt = random_tokens(520, decoder)
    tokens, expected, their_error = oracle(folder, 0).run(prompt, 33)
    for engine in ENGINES:
        decoder.use_engine(engine)
        assert decoder.engine == engine
        error = np.abs(logits_along(decoder, prompt, tokens) - expected.numpy()).max()
        print(f"{name}, {decoder.engine}: logit error {error:.3g}, transformers' {their_error:.3g}")
        assert error <= 2 * their_error
    assert len(set(tokens)) > 12

    def after(*parts, by_steps=False):
        decoder.reset()
        for part in filter(None, parts):
            decoder.step(*part) if by_steps else decoder.prefill(part)
        return decoder.logits()

    for count in (1, 63, 64, 65, 520):
        whole = after(prompt[:count])
        steps = after(*([token] for token in prompt[:count]), by_steps=True)
        halves = after(prompt[: count // 3], prompt[count // 3 : count])
        differences = [float(np.abs(other - whole).max()) for other in (steps, halves)]
        print(f"  {count} tokens: steps differ by {differences[0]:.3g}, two parts by {differences[1]:.3g}")
        assert all(difference <= 2 * their_error for difference in differences)


@pytest.mark.parametrize(
    ("name", "peer"),
    [("qwen3_5", "--transformers"), ("gemma3", "--transformers"), ("qwen2", "--engine=composed")],
)
def test_the_megakernel_passes_the_gates_of_both_peers(torch, name, peer, tmp_path):
    folder, corpus = models.save_random(name, tmp_path), tmp_path / "corpus.json"
    built = run_kjit("corpus", "build", folder, "--out", corpus, peer, "--steps=6")
    assert built.returncode == 0, built.stderr
    checked = run_kjit("corpus", "check", folder, corpus, "--engine=megakernel", "--changed-kernel")
    print(name, peer, checked.stdout, end="")
    assert (checked.returncode, checked.stderr) == (0, "")


def test_the_megakernel_is_right_at_any_length_and_repeats_itself(torch, tmp_path, monkeypatch):
    # With grouped heads, attention in float32 would hold all its scores at once.
    monkeypatch.setattr("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False)
    folder = models.save_random("qwen3_5 0.8B", tmp_path, "cuda")
    theirs = oracle(folder, 0)
    whole, cut = (kjit.Decoder(folder, max_context=32800, max_blocks=blocks) for blocks in (None, 82))
    assert whole.engine == cut.engine == "megakernel"
    for cached in (1, 520, 32768):
        prompt = random_tokens(cached, whole)
        tokens, expected, their_error = theirs.run(prompt, 17)
        errors = [
            np.abs(logits_along(each, prompt, tokens) - expected.numpy()).max() for each in (whole, cut)
        ]
        print(f"{cached} cached: errors {errors[0]:.3g} and {errors[1]:.3g}, transformers' {their_error:.3g}")
        assert all(error <= 2 * their_error for error in errors)

    def outcome():
        whole.reset()
        return tuple(whole.generate(random_tokens(520, whole), end_tokens=[])), whole.logits().tobytes()

    assert len({outcome() for _ in range(20)}) == 1
    assert json.loads(whole.trace_step(1))["traceEvents"]
