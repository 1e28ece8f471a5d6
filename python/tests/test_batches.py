"""What a row or a sequence gets does not depend on its batch, and draws follow their distributions."""

import runpy
from pathlib import Path

import kjit
import pytest

BATCH = 257
PLACES = (0, 100, 256)


@pytest.fixture
def random(torch):
    return lambda *shape: torch.randn(*shape, device="cuda").bfloat16()


@pytest.fixture
def ints(torch):
    return lambda values: torch.as_tensor(values, device="cuda").int()


def ragged(torch, own_lengths, most):
    """Lengths with these at PLACES, and their offsets."""
    lengths = torch.randint(most + 1, (BATCH,))
    lengths[list(PLACES)] = torch.tensor(own_lengths)
    return lengths.tolist(), [0, *lengths.cumsum(0).tolist()]


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "linear", "residual": True},
        {"op": "linear", "geglu": True},
        {"op": "quant_linear", "bits": 4, "sparsity": "none"},
        {"op": "quant_linear", "bits": 6, "sparsity": "2:4"},
        {"op": "quant_linear", "bits": 8, "sparsity": "none", "group_size": 0, "activation": "int8"},
    ],
    ids=str,
)
def test_a_layer_gives_a_row_the_same_bits_in_any_batch(torch, random, fields):
    op = kjit.compile(
        fields | {"in_features": 2080, "out_features": 1024, "output_dtype": "f32", "batch_invariant": True}
    )
    x, weights = random(3000, 2080), {"weight": random(2048 if "geglu" in fields else 1024, 2080)}
    if fields["op"] == "quant_linear":
        form = {name: op.spec[name] for name in ("bits", "sparsity", "group_size")}
        packed = kjit.PackedWeights.from_floats(weights["weight"], **form).to_device()
        weights = {"weight": packed.weight, "scales": packed.scales}

    def run(rows):
        y = torch.empty(len(rows), 1024, device="cuda")
        op(x=rows, y=y, **weights, **({"residual": rows[:, :1024]} if "residual" in fields else {}))
        return y

    whole = run(x[:BATCH])
    assert all(torch.equal(run(x[place : place + 1])[0], whole[place]) for place in PLACES)
    assert all(torch.equal(run(x[:count])[:BATCH], whole[:count]) for count in (9, 40, 130, 3000))


@pytest.mark.parametrize("fields", [{}, {"window": 300, "page_size": 4}], ids=str)
def test_attention_gives_a_token_the_same_bits_in_any_batch_or_chunk(torch, random, ints, fields):
    spec = {"op": "prefill_attention", "query_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16}
    op = kjit.compile(spec | fields | {"batch_invariant": True})
    page = op.spec["page_size"]
    tokens, offsets = ragged(torch, [1, 200, 5], 40)
    lengths = [count + (3000 if i in PLACES else i) for i, count in enumerate(tokens)]
    query, (keys, values) = random(offsets[-1], 8, 128), random(2, 500, 2, page, 128)
    table = ints(torch.randint(500, (BATCH, 3200 // page)))

    def run(rows, **batch):
        output, lse = torch.empty_like(rows), torch.empty(rows.shape[:2], device="cuda")
        op(query=rows, key_cache=keys, value_cache=values, output=output, lse=lse, **batch)
        return torch.cat([output.float(), lse[..., None]], -1)

    whole = run(query, offsets=ints(offsets), lengths=ints(lengths), page_table=table)
    for place, skipped, dropped in [*((place, 0, 0) for place in PLACES), (100, 37, 51), (100, 150, 49)]:
        own = slice(offsets[place] + skipped, offsets[place + 1] - dropped)
        alone = {"offsets": ints([0, own.stop - own.start]), "lengths": ints([lengths[place] - dropped])}
        assert torch.equal(run(query[own], page_table=table[place : place + 1], **alone), whole[own])


class Recurrence:
    """One of the two recurrent ops, on fixed inputs."""

    def __init__(self, torch, random, name, tokens):
        self.torch = torch
        if name == "causal_conv":
            self.op, self.output = kjit.compile({"op": name, "channels": 128}), "y"
            self.inputs, self.weights = {"x": random(tokens, 128)}, {"weight": random(4, 128)}
            self.states = random(BATCH, 3, 128)
            return
        heads = {"key_heads": 2, "value_heads": 2, "key_dim": 64, "value_dim": 64}
        self.op, self.output = (
            kjit.compile({"op": "delta_rule", "batch_invariant": "invariant" in name} | heads),
            "output",
        )
        self.inputs = {
            name: random(tokens, 128 if len(name) > 1 else 2) for name in ("query", "key", "value", "a", "b")
        }
        self.weights = {"a_log": random(2).float() - 3, "dt_bias": random(2).float()}
        self.states = random(BATCH, 2, 64, 64).float()

    def run(self, begin, end, state, **batch):
        output = self.torch.empty(end - begin, 128, device="cuda").bfloat16()
        inputs = {name: tensor[begin:end] for name, tensor in self.inputs.items()}
        self.op(**inputs, **self.weights, state=state, **{self.output: output}, **batch)
        return output


@pytest.mark.parametrize("name", ["causal_conv", "delta_rule", "invariant delta_rule"])
def test_a_recurrence_gives_a_sequence_the_same_bits_in_any_batch(torch, random, ints, name):
    _, offsets = ragged(torch, [1, 100, 5], 50)
    op, slots = Recurrence(torch, random, name, offsets[-1]), torch.randperm(BATCH)
    states = op.states.clone()
    whole = op.run(0, offsets[-1], states, offsets=ints(offsets), slots=ints(slots))
    for place in PLACES:
        (begin, end), state = offsets[place : place + 2], op.states[slots[place]].clone()
        assert torch.equal(op.run(begin, end, state), whole[begin:end])
        assert torch.equal(state, states[slots[place]])


@pytest.mark.parametrize("name", ["causal_conv", "invariant delta_rule"])
def test_cuts_and_drafts_that_are_taken_back_change_no_bit(torch, random, ints, name):
    op = Recurrence(torch, random, name, 110)
    straight, cut = op.states[0].clone(), op.states[0].clone()
    whole = op.run(0, 110, straight)
    parts = [op.run(0, 64, cut), op.run(64, 99, cut), op.run(99, 108, cut, keep=ints([2]))[:2]]
    op.run(0, 9, cut, keep=ints([0]))
    assert torch.equal(torch.cat([*parts, op.run(101, 110, cut)]), whole)
    assert torch.equal(cut, straight)


def test_a_draw_with_its_own_seed_does_not_depend_on_its_row(torch, random, ints):
    op = kjit.compile({"op": "sample", "vocabulary": 50000})
    rows = {
        "logits": 2 * random(BATCH, 50000).float(),
        "temperatures": torch.rand(BATCH, device="cuda") + 0.5,
        "top_ks": ints([0, 50, 0] * BATCH)[:BATCH],
        "top_ps": torch.rand(BATCH, device="cuda") / 2 + 0.5,
        "seeds": ints(range(BATCH)),
    }

    def run(own):
        given = {name: tensor[own] for name, tensor in rows.items()}
        tokens, log_probs = torch.empty_like(given["seeds"]), torch.empty_like(given["top_ps"])
        op(**given, tokens=tokens, log_probs=log_probs, start_position=9)
        return list(zip(tokens.tolist(), log_probs.tolist(), strict=True))

    whole = run(slice(None))
    assert [run([place])[0] for place in PLACES] == [whole[place] for place in PLACES]
    assert run(list(range(BATCH))[::-1]) == whole[::-1]


def exact_shares(torch, logits, temperature, top_k, top_p, min_p):
    shares, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    shares[top_k or len(shares) :] = 0
    shares[shares.cumsum(0) - shares >= top_p * shares.sum()] = 0
    shares[shares < min_p * shares[0]] = 0
    return shares / shares.sum(), order


@pytest.mark.parametrize(
    "cut",
    [
        (1, 0, 1, 0),
        (0.7, 40, 1, 0),
        (1.3, 0, 0.9, 0),
        (0.3, 0, 0.8, 0),
        (1, 3000, 0.7, 0),
        (1, 0, 1, 0.02),
        (2, 90, 0.9, 0.4),
    ],
    ids=str,
)
def test_draws_pass_a_chi_squared_test(torch, ints, cut):
    rows, vocabulary, bins = 20000, 128256, 40
    logits = 2 * torch.randn(vocabulary, device="cuda")
    names = ("temperatures", "top_ks", "top_ps", "min_ps")
    settings = {
        name: torch.full((rows,), float(value), device="cuda") for name, value in zip(names, cut, strict=True)
    }
    tokens = torch.empty(rows, device="cuda", dtype=torch.int32)
    kjit.compile({"op": "sample", "vocabulary": vocabulary})(
        logits=logits.expand(rows, -1),
        tokens=tokens,
        seeds=ints(range(rows)),
        **settings | {"top_ks": settings["top_ks"].int()},
    )
    shares, order = exact_shares(torch, logits, *cut)
    counts = tokens.bincount(minlength=vocabulary)[order].double()
    assert counts[shares == 0].sum() == 0

    # Unlikely tokens are pooled by their rank.
    pool = ((shares.cumsum(0) - shares) * bins).long().clamp(max=bins - 1)
    expected, seen = (pool.bincount(weights) for weights in (shares * rows, counts))
    statistic, freedom = ((seen - expected) ** 2 / expected)[expected > 0].sum(), (expected > 0).sum() - 1
    chance = float(torch.special.gammaincc(freedom / 2, statistic.float() / 2))
    print(f"{cut}: chi-squared {statistic:.1f} with {freedom} degrees of freedom, p = {chance:.3f}")
    assert chance > 1e-3


def test_the_serving_example_runs_a_mixed_batch(torch, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/serving_step.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines()[1] == "1 new of 6, 41 new of 100, 22 new of 22"
