"""Snippets from Python, against PyTorch in float64."""

import kjit
import pytest

HEADS = {"query_heads": 8, "kv_heads": 2, "head_dim": 64}
SOFTMAX = {
    "op": "rowwise",
    "dtype": "f32",
    "width": 1000,
    "inputs": {"x": "f32", "temperature": "f32"},
    "outputs": {"lse": "f32"},
    "body": """x /= temperature[row];
               float top = row_max(x), total = row_sum(expf(x - top));
               lse = top + logf(total);
               return expf(x - lse);""",
}


@pytest.fixture
def testing(torch):
    from kjit import testing

    return testing


def random(torch, *shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def test_a_snippet_is_cached_and_bundled_as_part_of_its_spec(tmp_path):
    kjit.write_bundle(tmp_path / "bundle", [SOFTMAX], ["sm_80"])
    shipped = kjit.Compiler(bundles=[tmp_path / "bundle"], no_compile=True, cache_dir=tmp_path / "cache")
    op = shipped.compile(SOFTMAX, arch="sm_80")
    assert op.origin == "bundle" and op.spec["body"] == SOFTMAX["body"] and "row_max(x" in op.source
    with pytest.raises(kjit.Unavailable):
        shipped.compile(SOFTMAX | {"body": SOFTMAX["body"].replace("expf(x - lse)", "x - lse")}, arch="sm_80")


@pytest.mark.parametrize("name", ["prefill_attention", "decode_attention"])
def test_a_tree_of_drafts_with_alibi_and_sinks(torch, name):
    """Each sequence ends in five drafts, whose positions the snippets must never pass."""
    lengths = torch.tensor([700, 5, 131], device="cuda", dtype=torch.int32)
    ancestors = torch.tensor([0b00001, 0b00011, 0b00101, 0b01011, 0b10101], device="cuda")
    slope, sinks = torch.rand(8, device="cuda") / 8, torch.randn(8, device="cuda")
    guard = "if (min(query, key) < 0 || max(query, key) >= length[sequence]) __trap();"
    op = kjit.compile(
        HEADS
        | {
            "op": name,
            "sinks": True,
            "inputs": {"length": lengths.dtype, "ancestors": "i64", "slope": "f32"},
            "score": guard + "return score - slope[head] * (query - key);",
            "mask": guard + "int root = length[sequence] - 5;"
            "return key < root || (ancestors[query - root] >> (key - root) & 1);",
        }
    )
    tokens = 5 if name == "prefill_attention" else 1
    query, (keys, values) = random(torch, 3, tokens, 8, 64), random(torch, 2, 3, 2, 700, 64)
    output = torch.empty_like(query)
    offsets = {"offsets": torch.arange(0, 16, 5, device="cuda")} if tokens > 1 else {}
    op(
        query=query.flatten(0, 1),
        key_cache=keys,
        value_cache=values,
        output=output.flatten(0, 1),
        lengths=lengths,
        sinks=sinks,
        length=lengths,
        ancestors=ancestors,
        slope=slope,
        **offsets,
    )

    for i, length in enumerate(lengths.tolist()):
        k, v = (x[i, :, :length].double().repeat_interleave(4, 0) for x in (keys, values))
        positions = torch.arange(length, device="cuda")
        scores = query[i].double().transpose(0, 1) @ k.mT / 8
        scores -= slope[:, None, None] * (positions[-tokens:, None] - positions)
        unrelated = (ancestors[-tokens:, None] >> positions[:5]) % 2 == 0
        scores[..., -5:].masked_fill_(unrelated, -torch.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(8, tokens, 1)], -1).softmax(-1)[..., :-1]
        error = (output[i].transpose(0, 1) - weights @ v).abs()
        assert (error <= 2**-7 * weights @ v.abs()).all()


def test_tiles_that_the_mask_hides_are_not_read(torch):
    query, (keys, values) = random(torch, 1, 8, 64), random(torch, 2, 1, 2, 2048, 64)
    values[:, :, 256:1792] = torch.nan
    for name, caches in ("decode_attention", (keys, values)), ("prefill_attention", (keys[0], values[0])):
        op = kjit.compile(HEADS | {"op": name, "mask": "head > 0 && (key < 4 || key > query - 100)"})
        output = torch.full_like(query, torch.nan)
        op(query=query, key_cache=caches[0], value_cache=caches[1], output=output)
        assert output.isfinite().all() and not output[:, 0].any() and output[:, 1].any()


def test_an_epilogue_on_a_gates_pair(torch, testing):
    op = kjit.compile(
        {
            "op": "linear",
            "in_features": 256,
            "out_features": 64,
            "inputs": {"limit": "f32"},
            "epilogue": "gelu(fminf(gate, limit[column])) * (up + row)",
        }
    )

    def exact(x, weight, limit):
        gate, up = (x @ weight.T).chunk(2, -1)
        return torch.nn.functional.gelu(gate.minimum(limit)) * (up + torch.arange(9, device="cuda")[:, None])

    inputs = {
        "x": random(torch, 9, 256),
        "weight": random(torch, 128, 256) / 16,
        "limit": torch.rand(64, device="cuda"),
    }
    assert testing.check(op, inputs, {"y": random(torch, 9, 64)}, reference=exact, strided=True)


@pytest.mark.parametrize(("name", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gelu_is_as_close_as_f32_allows(torch, name, form):
    x = torch.cat([torch.linspace(-14, 14, 99997), torch.tensor([-1e30, 1e30, torch.nan])]).cuda()
    y = torch.empty_like(x)
    spec = {"op": "rowwise", "dtype": "f32", "width": len(x), "inputs": {"x": "f32"}, "body": f"{name}(x)"}
    kjit.compile(spec)(x=x, y=y)
    exact = torch.nn.functional.gelu(x.double(), approximate=form)
    assert y[-1].isnan() and ((y - exact).abs() <= 4e-7 * x.abs())[:-1].all()


def test_layer_norm_shares_its_weights_among_rows(torch, testing):
    body = "x -= row_mean(x); return x * rsqrtf(row_mean(x * x) + 1e-5f) * weight + shift;"
    op = kjit.compile(
        {
            "op": "rowwise",
            "width": 768,
            "inputs": dict.fromkeys(("x", "weight", "shift"), "bf16"),
            "body": body,
        }
    )
    inputs = {"x": random(torch, 3, 5, 768) + 3, "weight": random(torch, 768), "shift": random(torch, 768)}

    def exact(x, weight, shift):
        return torch.nn.functional.layer_norm(x, [768], weight, shift)

    assert testing.check(op, inputs, {"y": inputs["x"]}, reference=exact)


def test_softmax_and_its_log_sum_under_torch_compile(torch):
    op = kjit.compile(SOFTMAX)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def softmax(x, temperature):
        y, lse = torch.empty_like(x), torch.empty_like(temperature)
        op(x=x + 1, temperature=temperature, y=y, lse=lse)
        return y, lse

    x, temperature = torch.randn(7, 1000, device="cuda"), torch.rand(7, device="cuda") + 0.5
    scaled = (x.double() + 1) / temperature[:, None]
    torch.testing.assert_close(
        softmax(x, temperature), (scaled.softmax(1).float(), scaled.logsumexp(1).float())
    )
    with pytest.raises(kjit.InvalidArgument, match=r"temperature\[row\] needs 7 elements, got 6"):
        op(x=x, temperature=temperature[:6], y=x, lse=temperature)


def test_a_snippets_op_is_tuned(torch):
    result = kjit.tune(SOFTMAX, [{"rows": 64}], store=False)
    assert [each["rejection"] for each in result["candidates"]] == [""] * 7


def test_the_comparator_finds_one_wrong_element(torch, testing):
    def doubling(x, y):
        torch.mul(x, 2, out=y)
        y[3, 5] += 0.25

    x = random(torch, 8, 16)
    report = testing.check(doubling, {"x": x}, {"y": x}, reference=lambda x: 2 * x)
    assert not report and report.wrong == 1 and "y[53] is" in repr(report)
    assert testing.check(lambda x: x.mul_(2), {"x": x}, {"x": x}, composed=lambda x: x.add_(x))
    with pytest.raises(ZeroDivisionError):
        testing.check(lambda x, y: 1 / 0, {"x": x}, {"y": x}, reference=lambda x: x)


def test_the_example_passes(torch, run_python, pytestconfig):
    example = pytestconfig.rootpath / "examples/check_kernel.py"
    assert "microseconds" in run_python(
        f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')"
    )
