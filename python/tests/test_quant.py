import copy
import itertools
import json

import kjit
import numpy as np
import pytest


def read_as_documented(path):
    """Follows docs/formats.md, and shares no code with the library."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    meta, (begin, end) = header["__metadata__"], header["weight"]["data_offsets"]
    bits, sparse = int(meta["bits"]), meta["sparsity"] == "2:4"
    tiles, count = header["weight"]["shape"][0], bits // 2 + 1 if sparse else bits
    words = np.frombuffer(data[start + begin : start + end], "<u4").reshape(tiles, -1, 128, count)
    integers = np.zeros((tiles, 64, words.shape[1], 64), int)
    tile, block = np.indices(words.shape[:2])
    for row, stored in itertools.product(range(64), range(32 if sparse else 64)):
        first, half = row // 16 * 32 + row % 8 * 4, row // 8 % 2
        quartet, byte = stored // 16 * 2 + half, stored // 8 % 2 * 2 + stored % 2
        own = words[:, :, first + stored // 2 % 4].astype(int) >> 8 * byte & 255
        three = own[..., quartet // 4 * 3 :]
        if bits != 6:
            value = own[..., quartet * bits // 8] >> quartet * bits % 8
        elif quartet % 4 < 3:
            value = three[..., quartet % 4]
        else:
            value = sum(three[..., i] >> 6 << 2 * i for i in range(3))
        place = words[:, :, first + stored // 8 % 4, -1] >> 16 * half + stored % 8 * 2 & 3
        integers[tile, row, block, stored // 2 * 4 + place if sparse else stored] = value % 2**bits - 2 ** (
            bits - 1
        )
    return integers.reshape(64 * tiles, -1)[: int(meta["out_features"]), : int(meta["in_features"])]


@pytest.mark.parametrize(("bits", "sparsity"), list(itertools.product((4, 6, 8), ("none", "2:4"))))
def test_files_have_the_documented_layout(bits, sparsity, tmp_path):
    weight = np.random.default_rng(bits).standard_normal((70, 160)).astype(np.float16)
    packed = kjit.PackedWeights.from_floats(weight, bits=bits, sparsity=sparsity, group_size=64)
    packed.save(tmp_path / "w")
    integers, scales = kjit.PackedWeights.load(tmp_path / "w").unpack()
    assert packed.spec["dtype"] == "f16"
    assert np.array_equal(read_as_documented(tmp_path / "w"), integers)
    assert np.abs(packed.dequantize() - weight)[integers != 0].max() <= 0.51 * scales.max()

    again = kjit.PackedWeights.from_integers(
        integers, scales, bits=bits, sparsity=sparsity, group_size=64, dtype="f16"
    )
    assert np.array_equal(np.from_dlpack(again.weight), np.from_dlpack(packed.weight))


@pytest.mark.parametrize(
    "options", [{"zero_points": True, "scale_dtype": "f16", "gated": True}, {"fp8": True}], ids=str
)
def test_zero_points_and_fp8_give_their_weights_back(options):
    weight = np.random.default_rng(0).normal(1, size=(96, 160)).astype(np.float32)
    packed = kjit.PackedWeights.from_floats(weight, bits=8, sparsity="none", **options)
    assert np.abs(packed.dequantize() - weight).max() < (0.3 if "fp8" in options else 0.02)
    assert (packed.zeros is None) == (packed.unpack_zeros() is None) == ("fp8" in options)


def test_bad_weights_are_refused():
    with pytest.raises(kjit.InvalidArgument, match="row 0, column 2"):
        kjit.PackedWeights.from_integers(np.ones((1, 32), int), np.ones((1, 1), np.float32), sparsity="2:4")
    with pytest.raises(kjit.InvalidArgument, match="sparsity: expected one of 2:4, none"):
        kjit.PackedWeights.from_floats(np.ones((1, 32), np.float32), sparsity="1:4")


@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"sparsity": None}])
def test_nothing_prunes_unless_asked(options):
    packed = kjit.PackedWeights.from_floats(np.ones((1, 32), np.float32), **options)
    assert packed.spec["sparsity"] == "none"
    assert np.abs(packed.dequantize() - 1).max() < 0.01


def test_a_state_of_another_format_is_refused_and_an_old_one_loads(transformers):
    import torch
    from kjit.nn import QuantLinear

    def layer(bits, sparsity):
        return torch.nn.Sequential(
            QuantLinear.from_linear(torch.nn.Linear(128, 8), bits=bits, sparsity=sparsity)
        )

    state, sparse, dense = layer(4, "none").state_dict(), layer(6, "2:4"), layer(4, "none")
    before = sparse[0].packed.clone()
    with pytest.raises(RuntimeError, match=r"0\.format: the state is dense INT4 .* and the layer INT6 2:4"):
        sparse.load_state_dict(state, strict=False)
    assert torch.equal(sparse[0].packed, before)
    assert state["0.format"].tolist() == [1, 4, 0, 128, 0, 128]
    dense.load_state_dict(state)
    del state["0.format"]
    dense.load_state_dict(state)
    assert torch.equal(dense[0].packed, state["0.packed"])


def test_the_op_takes_packed_weights(torch):
    packed = kjit.PackedWeights.from_floats(torch.randn(72, 256).cuda(), sparsity="2:4").to_device()
    x, y = torch.randn(5, 256).cuda().bfloat16(), torch.empty(5, 72).cuda().bfloat16()
    kjit.compile(packed.spec)(x=x, weight=packed.weight, scales=packed.scales, y=y)
    expected = x.float() @ torch.from_numpy(packed.dequantize()).cuda().T
    assert (y - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize("activation", ["float", "int8"])
def test_the_module_stands_in_for_linear(torch, activation):
    from kjit.nn import QuantLinear

    linear, x = torch.nn.Linear(256, 75).cuda(), torch.randn(2, 200, 256).cuda()
    gram = kjit.GramAccumulator(256)
    gram.add(x)
    options = {"bits": 8, "sparsity": "none", "group_size": 0, "activation": activation}
    layer = QuantLinear.from_linear(linear, gram, **options)
    y = layer(x)
    assert y.dtype == x.dtype
    assert (y - linear(x)).norm() < 0.015 * y.norm()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(x)
    graph.replay()
    assert torch.equal(captured, y)

    other = QuantLinear.from_linear(torch.nn.Linear(256, 75), **options).cuda().float()
    other.load_state_dict(layer.state_dict())
    for same in (other, copy.deepcopy(layer), torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert torch.equal(same(x), y)
