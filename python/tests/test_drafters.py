"""A miswired drafter changes no output, so its logits are held to those of its own package."""

import importlib
import itertools
import json

import kjit
import numpy as np
import pytest
from kjit import _core
from kjit._sampling import filled

KINDS = [
    "MTP",
    "MTP with experts",
    "DeepSeek's MTP",
    "EAGLE-3",
    "SpecForge's EAGLE-3",
    "EAGLE 3.1",
    "EAGLE-3 with one norm",
    "DFlash",
    "DFlash with windows",
    "speculators' DFlash",
    "DSpark",
    "DeepSpec's DSpark",
]
DRAFTS = 4


def trace(target, draft_model, reference=False, crowd=2, **options):
    """Some cycles of a wave of requests, and of one that finds its prefix. Hot draws accept some drafts."""
    tokens = np.random.default_rng(0).integers(1000, size=200).tolist()
    waves = [[tokens[:134], tokens[197:], *[tokens[i : 120 + i] for i in range(2, crowd)]], [tokens[:129]]]
    seeds = itertools.count()
    requests = [
        [
            filled(_core.Request(), prompt=each, max_tokens=30, temperature=3.0, seed=next(seeds))
            for each in wave
        ]
        for wave in waves
    ]
    drafter = draft_model and kjit.Model(draft_model, reference=reference)._native
    options = filled(
        _core.SchedulerOptions(),
        sequences=crowd,
        max_context=256,
        chunk=100,
        drafts=DRAFTS,
        draft_model=drafter,
        always_draft=True,
        **options,
    )
    cycles = _core.trace_drafts(kjit.Model(target, reference=reference)._native, options, requests)

    # A cycle of each sort: by its request, and by how many drafts the one before has kept.
    sorts, lengths = {}, {}
    for context, cached, *rest in cycles:
        request = (context[0], cached)
        sorts.setdefault((cached, len(context) - lengths.get(request, len(context))), (context, *rest))
        lengths[request] = len(context)
    assert {(128, 0), (0, 1)} <= set(sorts) and any(1 < step <= DRAFTS for _, step in sorts), list(sorts)
    return list(sorts.values())


def expected_of(cycles, target, oracle, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(target, dtype=dtype)
    with torch.no_grad():
        logits, chances = zip(
            *[oracle(model, context, drafts) for context, drafts, *_ in cycles], strict=True
        )
    return torch.cat(logits).float().numpy(), [] if chances[0] is None else torch.cat(chances).float().numpy()


def found_of(cycles):
    return np.concatenate([cycle[2] for cycle in cycles]), np.concatenate([cycle[3] for cycle in cycles])


def error_of(found, exact):
    known = np.isfinite(exact)
    assert np.array_equal(np.isfinite(found), known)
    return np.linalg.norm(found[known] - exact[known]) / np.linalg.norm(exact[known])


@pytest.fixture(scope="module")
def drafters(drafter_packages):
    module = importlib.import_module("drafters")
    assert list(module.KINDS) == KINDS
    return module


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_has_the_logits_of_the_drafters_package(drafters, kind, tmp_path):
    target, draft_model, oracle = drafters.make(kind, tmp_path)
    cycles = trace(target, draft_model, reference=True)
    logits, chances = expected_of(cycles, target, oracle, drafters.torch.float32)
    assert error_of(found_of(cycles)[0], logits) < 2e-5
    np.testing.assert_allclose(found_of(cycles)[1], chances, atol=1e-5)


@pytest.mark.parametrize("kind", ["MTP", "EAGLE-3", "DFlash"])
def test_a_drafter_changes_no_score_and_drafts_again_after_a_sleep(drafters, kind, tmp_path):
    from transformers import AutoModelForCausalLM

    target, draft_model, _ = drafters.make(kind, tmp_path)
    tokens = np.random.default_rng(0).integers(1000, size=150).tolist()
    settings = {"max_tokens": 20, "temperature": 3, "seed": 1, "prompt_log_probs": 1, "logit_bias": {5: 2}}

    def answers(scheduler):
        replies = [scheduler.submit(prompt, **settings) for prompt in (tokens[:3], tokens, tokens[:70])]
        return [(reply.result(), reply.prompt_log_probs) for reply in replies]

    options = {"reference": True, "sequences": 3, "max_context": 256}
    expected = answers(kjit.Scheduler(target, drafts=0, **options))
    scheduler = kjit.Scheduler(target, drafts=DRAFTS, draft_model=draft_model, always_draft=True, **options)
    assert answers(scheduler) == expected
    checked, accepted = scheduler.draft_counts
    scheduler.sleep()
    scheduler.wake_up()
    scheduler.update_weights(AutoModelForCausalLM.from_pretrained(target).state_dict())
    assert answers(scheduler) == expected
    assert scheduler.draft_counts[1] > accepted > 0
    assert scheduler.draft_counts[0] > checked


@pytest.mark.parametrize("kind", KINDS)
def test_both_engines_are_within_twice_the_error_of_that_package(
    torch, drafters, kind, tmp_path, capfd, record_property
):
    target, draft_model, oracle = drafters.make(kind, tmp_path)
    engines = [("composed", 5)] if "DeepSeek" in kind else [("composed", 5), ("megakernel", 2)]
    for engine, crowd in engines:
        cycles = trace(target, draft_model, crowd=crowd, engine=engine, draft_format="bf16")
        assert "the megakernel's place" not in capfd.readouterr().err
        exact, rough = (
            expected_of(cycles, target, oracle, dtype) for dtype in (torch.float32, torch.bfloat16)
        )
        logits, chances = found_of(cycles)
        ratio = error_of(logits, exact[0]) / error_of(rough[0], exact[0])
        record_property(engine, f"{ratio:.2f}")
        assert ratio < 2
        if "DSpark" in kind:
            assert error_of(chances, exact[1]) < 2 * error_of(rough[1], exact[1])


@pytest.mark.parametrize("kind", ["MTP with experts", "DFlash"])
def test_a_rounded_drafter_is_as_near_as_its_bits_allow(torch, drafters, kind, tmp_path, record_property):
    target, draft_model, oracle = drafters.make(kind, tmp_path)
    errors = []
    for draft_format in ("int8", "fp8", "int4"):
        cycles = trace(target, draft_model, draft_format=draft_format)
        errors.append(error_of(found_of(cycles)[0], expected_of(cycles, target, oracle, torch.float32)[0]))
        record_property(draft_format, f"{errors[-1]:.3f}")
    assert errors == sorted(errors) and errors[0] < 0.1 and errors[2] < 0.7  # unrelated logits would give 1.4


def test_a_quantised_head_is_rounded_further_for_a_drafter(torch, drafters, tmp_path):
    target, draft_model, _ = drafters.make("DFlash", tmp_path)
    kjit.quantize(target, tmp_path / "int8", format="int8", head="int8")
    first = [
        np.array(trace(tmp_path / "int8", draft_model, draft_format=each)[0][2]) for each in ("int4", "bf16")
    ]
    assert 0.1 < error_of(*first) < 0.7


@pytest.mark.parametrize("kind", ["MTP", "DSpark"])
def test_a_trained_drafter_changes_no_token(drafters, kind, tmp_path):
    target, draft_model, _ = drafters.make(kind, tmp_path)

    def answers(**options):
        with kjit.Scheduler(target, reference=True, max_context=256, tokens=512, **options) as scheduler:
            replies = [scheduler.submit([i] * 50, max_tokens=100, temperature=4, seed=i) for i in range(6)]
            return [list(reply) for reply in replies], scheduler.draft_counts, scheduler.counts.set_aside

    expected, *_ = answers()
    for always_draft in (True, False):
        found, (checked, accepted), preemptions = answers(
            drafts=4, draft_model=draft_model, always_draft=always_draft
        )
        assert found == expected and preemptions > 0
        assert 0 < accepted < checked or not always_draft
    decoder = kjit.Decoder(target, reference=True, drafts=4, draft_model=draft_model, always_draft=True)
    assert decoder.generate([0] * 50, max_tokens=100, temperature=4, seed=0) == expected[0]


@pytest.mark.parametrize("kind", ["MTP", "EAGLE-3", "DFlash"])
def test_a_drafters_pages_come_back_from_host_memory_too(drafters, kind, tmp_path):
    target, draft_model, _ = drafters.make(kind, tmp_path)

    def twice_over(**options):
        options |= {"reference": True, "sequences": 1, "tokens": 256, "always_draft": True}
        with kjit.Scheduler(target, drafts=4, draft_model=draft_model, **options) as scheduler:
            replies = [
                scheduler.submit([i % 3, 5] * 70, max_tokens=60, temperature=4, seed=1) for i in range(6)
            ]
            return (
                [reply.result() for reply in replies],
                scheduler.draft_counts,
                scheduler.counts.cached_tokens,
            )

    answers, drafts, cached = twice_over()
    assert cached == 0
    assert twice_over(host_cache_bytes=1 << 23) == (answers, drafts, 3 * 128)


def test_the_command_takes_the_mtp_head_by_default(drafters, tmp_path, capfd):
    target, *_ = drafters.make("MTP", tmp_path)

    def generate(*flags):
        _core.parse(
            ["generate", target, "--cpu", "--tokens=1,2", "--max-tokens=9", "--always-draft", *flags]
        ).run()
        return capfd.readouterr()

    drafted, plain = generate(), generate("--drafts=0")
    assert drafted.out == plain.out
    assert "drafts were accepted" in drafted.err and " of 0 drafts" not in drafted.err


def test_a_drafter_that_does_not_fit_is_refused_by_name(drafters, tmp_path):
    target, folder, _ = drafters.make("DFlash with windows", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    own = config["dflash_config"]

    def refuses(message, **options):
        with pytest.raises(kjit.Error, match=message):
            kjit.Decoder(target, reference=True, draft_model=folder, **options)

    refuses("drafts must be 1 to 7", drafts=8)
    refuses("draft_format", draft_format="fp4")
    with pytest.raises(kjit.InvalidArgument, match="drafter"):
        kjit.Decoder(kjit.Model(folder, reference=True))
    for message, change in {
        "another model: its hidden_size is 64": {"hidden_size": 64},
        "another model: its num_target_layers": {"num_target_layers": 36},
        "another model: its target_layer_ids has 9": {"dflash_config": own | {"target_layer_ids": [0, 9]}},
        "fc.weight": {"dflash_config": own | {"target_layer_ids": [0]}},
        "conv_kernel_size": {"dflash_config": own | {"conv_kernel_size": 2}},
        "dflash2": {"architectures": ["DFlash2DraftModel"]},
    }.items():
        (folder / "config.json").write_text(json.dumps(config | change))
        refuses(message)
    (folder / "config.json").write_text(json.dumps(config))
    drafters.add_tensors(folder, {"layers.0.gate.weight": drafters.torch.zeros(4)})
    refuses("layers.0.gate.weight")
