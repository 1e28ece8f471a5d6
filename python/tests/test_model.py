"""Model and Cache, against transformers."""

import copy
import json

import kjit
import models
import numpy as np
import pytest
from running import oracle, random_tokens

pytestmark = pytest.mark.usefixtures("transformers")

STEPS = 12


def ways_to_logits(model, prompt, tokens, engine=None):
    """The logits before each of the tokens, by several ways through one cache."""
    cache = kjit.Cache(model, sequences=6, max_context=1024, chunk=200, engine=engine)
    rest = tokens[:-1]

    def by_steps(sequence, first):
        return np.concatenate([first, *(model.forward(cache, {sequence: [token]}) for token in rest)])

    alone = cache.add()
    first = model.forward(cache, {alone: prompt})
    fork = cache.fork(alone)
    yield "alone", by_steps(alone, first)
    model.forward(cache, {alone: prompt[:9]})
    yield "forked", by_steps(fork, first)

    chunked = cache.add()
    for start in range(0, len(prompt) - 1, 77):
        model.forward(cache, [(chunked, prompt[:-1][start : start + 77], 0)])
    yield "in chunks", model.forward(cache, [(chunked, prompt[-1:] + rest, len(tokens))])

    mixed, other = cache.add(), cache.add()
    rows = [model.forward(cache, {alone: [1], mixed: prompt, other: prompt[:30]})[1]]
    for step, token in enumerate(rest):
        rows.append(model.forward(cache, {fork: [2], other: prompt[: 1 + step % 2 * 20], mixed: [token]})[2])
    yield "mixed", np.stack(rows)


@pytest.mark.parametrize("name", models.FAMILIES)
def test_every_way_through_a_cache_gives_the_logits_of_transformers(name, tmp_path):
    model = kjit.Model(models.save_random(name, tmp_path), reference=True)
    prompt = random_tokens(270, model)
    tokens, expected, _ = oracle(tmp_path, None).run(prompt, STEPS)
    for way, logits in ways_to_logits(model, prompt, tokens):
        assert np.abs(logits - expected.numpy()).max() < 1e-3, way


@pytest.mark.parametrize("name", models.FAMILIES)
def test_every_way_on_the_gpu_is_within_twice_the_error_of_transformers(torch, name, tmp_path):
    model = kjit.Model(models.save_random(name, tmp_path, **models.without_ties(name)))
    prompt = random_tokens(380, model)
    tokens, expected, their_error = oracle(tmp_path, 0).run(prompt, STEPS)
    ways = dict(ways_to_logits(model, prompt, tokens, "composed"))
    errors = {way: float(np.abs(logits - expected.numpy()).max()) for way, logits in ways.items()}
    apart = max(float(np.abs(logits - ways["alone"]).max()) for logits in ways.values())
    print(f"{name}: errors {errors}, at most {apart:.3g} apart; transformers' {their_error:.3g}")
    assert max(*errors.values(), apart) <= 2 * their_error


def test_sequences_join_and_leave_the_megakernel_and_are_sampled_on_the_device(torch, small_model):
    model = kjit.Model(small_model)
    sample = kjit.compile({"op": "sample", "dtype": "f32", "vocabulary": model.vocabulary})

    def draw(logits, rows, position):
        """Each row has its own settings."""
        own = torch.tensor(rows, device="cuda")
        tokens = torch.empty(len(rows), dtype=torch.int32, device="cuda")
        settings = {"temperatures": own / 4, "top_ks": 3 * own, "top_ps": 1 - own / 40, "seeds": own}
        sample(logits=logits, tokens=tokens, start_position=position, **settings)
        return tokens.tolist()

    caches = [kjit.Cache(model, max_context=64, engine=engine) for engine in ("megakernel", "composed")]
    names = [[cache.add() for _ in range(12)] for cache in caches]
    latest = dict(enumerate(range(12)))
    for step in range(20):
        rows = [row for row in range(12) if (row + step) % 5 != 0]
        logits = [torch.empty(len(rows), model.vocabulary, device="cuda") for _ in caches]
        for cache, own, out in zip(caches, names, logits, strict=True):
            model.forward(cache, {own[row]: [latest[row]] for row in rows}, out=out)
        assert [cache.engine for cache in caches] == ["megakernel", "composed"]
        assert (logits[0] - logits[1]).abs().max() < logits[1].abs().max() / 32
        tokens = draw(logits[0], rows, step)
        assert tokens == [draw(logits[0][i : i + 1], [row], step)[0] for i, row in enumerate(rows)]
        latest.update(zip(rows, tokens, strict=True))


def test_longrope_changes_over_where_transformers_does(tmp_path):
    decoder = kjit.Decoder(kjit.Model(models.save_random("phi3", tmp_path), reference=True))
    theirs, tokens = oracle(tmp_path, None), random_tokens(258, decoder)
    decoder.prefill(tokens[:255])
    for length in (256, 257, 258):
        decoder.step(tokens[length - 1])
        assert np.abs(decoder.logits() - theirs.run(tokens[:length], 1)[1][0].numpy()).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2, "layer_types": None},
        ),
        ("mistral", {"sliding_window": None, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("phi3", {"rope_parameters": None, "partial_rotary_factor": 0.75, "rope_scaling": models.LONGROPE}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "layer_types": None}),
        (
            "gemma3",
            {
                "layer_types": None,
                "sliding_window_pattern": 3,
                "rope_parameters": None,
                "rope_theta": 3e5,
                "rope_local_base_freq": 500.0,
                "rope_scaling": {"rope_type": "linear", "factor": 4.0},
            },
        ),
    ],
)
def test_older_configs_mean_what_they_do_to_transformers(name, changes, tmp_path):
    file = models.save_random(name, tmp_path) / "config.json"
    config = json.loads(file.read_text(encoding="utf-8")) | changes
    config.pop("_sliding_window_pattern", None)
    file.write_text(json.dumps(config), encoding="utf-8")
    decoder = kjit.Decoder(tmp_path, reference=True)
    decoder.prefill(prompt := random_tokens(100, decoder))
    assert np.abs(decoder.logits() - oracle(tmp_path, None).run(prompt, 1)[1][0].numpy()).max() < 1e-3


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 128}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 4, 4]}}
MULTIMODAL = {
    "gemma3": (
        models.CONFIGS["gemma3"] | {"final_logit_softcapping": None, "tie_word_embeddings": True},
        VISION,
    ),
    "gemma4": (models.CONFIGS["gemma4"] | {"tie_word_embeddings": True}, VISION | {"num_key_value_heads": 1}),
    "gemma4_unified": (models.CONFIGS["gemma4_unified"] | {"tie_word_embeddings": True}, {}),
    "mistral3": (models.CONFIGS["ministral3"], VISION),
    "qwen2_5_vl": (models.SMALL | MROPE, QWEN_VISION),
    "qwen3_vl": (models.SMALL | MROPE | {"head_dim": 32}, QWEN_VISION),
    "qwen3_vl_moe": (models.EXPERTS | MROPE | {"num_experts": 6, "moe_intermediate_size": 96}, QWEN_VISION),
}


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_model_is_taken_from_a_multimodal_one(transformers, name, tmp_path, capfd):
    text, vision = copy.deepcopy(MULTIMODAL[name])
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    models.randomize(name, whole).save_pretrained(tmp_path)
    capfd.readouterr()
    decoder = kjit.Decoder(tmp_path, reference=True)
    assert capfd.readouterr().err == ""
    decoder.prefill(prompt := list(range(100, 160)))
    assert np.abs(decoder.logits() - oracle(tmp_path, None).run(prompt, 1)[1][0].numpy()).max() < 1e-3


def test_bad_batches_are_named(small_model):
    model = kjit.Model(small_model, reference=True)
    cache = kjit.Cache(model, tokens=128)
    sequence = cache.add()
    assert model.forward(cache, []).shape == (0, model.vocabulary)
    for batch, cause in [
        ([sequence], "expected"),
        ({sequence: [1] * 129}, "cache is full"),
        ({-4: [1]}, "stale"),
    ]:
        with pytest.raises(kjit.InvalidArgument, match=cause):
            model.forward(cache, batch)
    assert (cache.length(sequence), cache.free_tokens) == (0, 128)
    with pytest.raises(kjit.InvalidArgument, match="the Model's to choose"):
        kjit.Decoder(model, device=0)


def test_logits_can_stay_on_the_gpu(torch, small_model):
    model = kjit.Model(small_model)
    cache = kjit.Cache(model, dtype="fp8")
    prompt = random_tokens(300, model)
    expected = model.forward(cache, [(cache.add(), prompt, 5)])
    sequence = cache.add()
    with pytest.raises(kjit.InvalidArgument, match="out"):
        model.forward(cache, [(sequence, prompt, 5)], out=torch.empty(4, model.vocabulary, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        out = model.forward(
            cache, [(sequence, prompt, 5)], out=torch.empty(5, model.vocabulary, device="cuda")
        )
        model.forward(cache, [(sequence, prompt, 5)])
        assert np.array_equal(out.cpu().numpy(), expected)
