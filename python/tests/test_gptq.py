import kjit
import pytest
import real_layers

FORMATS = [
    {"bits": bits, "sparsity": sparsity, "group_size": 128}
    for bits in (4, 6, 8)
    for sparsity in ("none", "2:4")
] + [{"bits": 4, "sparsity": "none", "group_size": 32}, {"bits": 6, "sparsity": "2:4", "group_size": 0}]


def float64_gptq(torch, weight, x, bits, sparsity, group_size):
    """The method as the papers state it, a column at a time."""
    w, h = weight.double(), x.double().T @ x.double()
    h.diagonal().add_(0.01 * h.diagonal().mean())
    u = torch.linalg.cholesky(torch.linalg.inv(h), upper=True)
    most, size = 2 ** (bits - 1) - 1, group_size or w.shape[1]
    for j in range(w.shape[1]):
        if j % size == 0:
            scale = (w[:, j : j + size].abs().amax(1) / most).bfloat16().double()
        rounded = (w[:, j] / scale).round().clamp(-most - 1, most) * scale
        if sparsity == "2:4":
            if j % 4 == 0:
                cost = (w[:, j : j + 4] / u.diagonal()[j : j + 4]).abs()
                kept = cost.argsort(1).argsort(1) >= 2
            rounded *= kept[:, j % 4]
        w[:, j:].addr_(w[:, j] - rounded, u[j, j:] / u[j, j], alpha=-1)
    return w


def compare_methods(torch, name, weight, calibration, held_out, formats):
    gram = kjit.GramAccumulator(weight.shape[1])
    gram.add(calibration)

    def error(rounded):
        change = torch.as_tensor(rounded).cuda().double() - weight
        return float((held_out.double() @ change.T).norm() / (held_out.double() @ weight.double().T).norm())

    for each in formats:
        ours = error(kjit.gptq(weight, gram, **each).dequantize())
        exact = error(float64_gptq(torch, weight, calibration, **each))
        nearest = error(kjit.PackedWeights.from_floats(weight, **each).dequantize())
        print(
            f"{name} {list(each.values())}: GPTQ {ours:.5f}, in float64 {exact:.5f}, to nearest {nearest:.5f}"
        )
        assert ours < nearest
        assert ours == pytest.approx(exact, rel=0.05)


def test_gptq_follows_the_method(torch):
    x = (torch.randn(2560, 288) @ (torch.eye(288) + torch.randn(288, 288) / 12)).cuda().bfloat16()
    x[:, 5] = 0
    weight = torch.randn(200, 288).cuda().bfloat16()
    compare_methods(torch, "random", weight, x[:2048], x[2048:], FORMATS[-2:])


@pytest.mark.parametrize(
    "options",
    [{"bits": 4, "zero_points": True, "gated": True}, {"bits": 8, "fp8": True, "group_size": 0}],
    ids=str,
)
def test_gptq_takes_zero_points_and_fp8(torch, options):
    x = (torch.randn(2560, 288) @ (torch.eye(288) + torch.randn(288, 288) / 12)).cuda().bfloat16()
    weight, gram = torch.randn(208, 288).cuda().bfloat16(), kjit.GramAccumulator(288)
    gram.add(x)
    ours, nearest = (
        (x.float() @ (torch.from_numpy(each.dequantize()).cuda() - weight).T).norm()
        for each in (
            kjit.gptq(weight, gram, sparsity="none", **options),
            kjit.PackedWeights.from_floats(weight, sparsity="none", **options),
        )
    )
    assert ours < 0.9 * nearest


def test_gptq_on_a_real_model(torch, real_model):
    tensors = real_layers.capture(real_model)
    for name in real_layers.LAYERS:
        parts = (tensors[f"{name}/{part}"].cuda() for part in ("weight", "calibration", "held_out"))
        compare_methods(torch, name, *parts, FORMATS)


def test_raised_damping_is_a_warning_and_nan_an_error(torch):
    gram, weight = kjit.GramAccumulator(32), torch.randn(8, 32).cuda()
    gram.add(torch.tensor([[1.0, 1.0] + [0.0] * 30]))
    packed = kjit.gptq(weight, gram)
    assert (packed.device, packed.spec["sparsity"]) == (0, "none")
    h = torch.as_tensor(gram.packed(), device="cuda")
    h[1] = 1.03
    with pytest.warns(RuntimeWarning, match="damping of 1"):
        kjit.gptq(weight, gram, sparsity="none")
    h[1] = float("nan")
    with pytest.raises(kjit.InvalidArgument, match="not finite"):
        kjit.gptq(weight, gram, sparsity="none")
