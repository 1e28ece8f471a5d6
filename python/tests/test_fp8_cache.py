"""A KV cache in FP8, over the ranges that keys and values have."""

import kjit
import models
import numpy as np
import pytest
import quantizers

pytestmark = pytest.mark.usefixtures("transformers")

TOKENS = np.random.default_rng(0).integers(1000, size=200).tolist()
CUTS = [130, *range(140, 200, 3)]  # a prompt, a few tokens, and then what the megakernel takes
SCHEME = {
    "quant_method": "compressed-tensors",
    "quantization_status": "frozen",
    "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False},
}


def _times(**factors):
    return lambda name, tensor: tensor * factors.get(name.split(".")[-2], 1)


def _bias_first_keys(name, tensor):
    if name == "model.layers.0.self_attn.k_proj.bias":
        tensor[::7] = 150
    return tensor


RANGES = {
    "large keys": _times(k_proj=400, q_proj=1 / 400),
    "small keys": _times(k_proj=0.002, q_proj=500),
    "small values": _times(v_proj=0.002, o_proj=500),
    "large values": _times(v_proj=3000, o_proj=1 / 3000),
    "large key biases": _bias_first_keys,
}


@pytest.fixture(scope="module")
def plain(transformers, tmp_path_factory):
    """Its key biases are zero, so that they stay small when the keys grow."""
    root = tmp_path_factory.mktemp("fp8")
    folder = models.save_random("qwen2", root / "biased", head_dim=64)
    tensors = {
        name: each * ("k_proj.bias" not in name) for name, each in quantizers.tensors_in(folder).items()
    }
    return quantizers.save(root / "plain", tensors, folder)


@pytest.fixture(params=["reference", "composed", "megakernel"])
def engine(request):
    if request.param != "reference":
        request.getfixturevalue("torch")
    return request.param


def logits_of(folder, engine, dtype):
    model = kjit.Model(folder, reference=engine == "reference")
    cache = kjit.Cache(model, sequences=1, max_context=256, dtype=dtype, engine=engine)
    sequence = cache.add()
    rows = [model.forward(cache, [(sequence, part, len(part))]) for part in np.split(TOKENS, CUTS)]
    assert cache.engine == engine
    return np.concatenate(rows)


def error_of(folder, engine):
    return np.abs(logits_of(folder, engine, "e4m3") - logits_of(folder, engine, "bf16")).mean()


def test_any_range_is_as_accurate_as_ordinary_values(plain, engine, tmp_path):
    ordinary = error_of(plain, engine)
    for name, change in RANGES.items():
        tensors = {key: change(key, tensor.clone()) for key, tensor in quantizers.tensors_in(plain).items()}
        error = error_of(quantizers.save(tmp_path / name, tensors, plain), engine)
        print(f"{engine}, {name}: {error:.3f}, and ordinary values {ordinary:.3f}")
        assert 0 < error < 1.2 * ordinary, name


def their_logits(folder, scale_of):
    """Of transformers, with a cache that rounds."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def rounded(side, heads):
        scale = scale_of(side, heads)
        return (heads / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    class Rounding(DynamicCache):
        def update(self, keys, values, *more, **named):
            return super().update(rounded("k", keys), rounded("v", values), *more, **named)

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([TOKENS]), past_key_values=Rounding()).logits[0].numpy()


@pytest.mark.parametrize("stored", ["none", "tensor", "attn_head", "zeros"])
def test_a_checkpoints_scales_are_used_and_else_each_rows_own(plain, engine, stored, tmp_path):
    import torch

    tensors = quantizers.tensors_in(plain)
    heads = len(tensors["model.layers.0.self_attn.k_proj.bias"]) // 64
    # So small that the largest elements saturate, which a row's own scale never lets them.
    scales = {"k": torch.tensor([0.002]), "v": torch.tensor([0.003])}
    if stored == "attn_head":
        scales = {side: scale * torch.arange(1, heads + 1).view(-1, 1, 1) for side, scale in scales.items()}
    for module in {name.rpartition("k_proj")[0] for name in tensors if "k_proj" in name and stored != "none"}:
        tensors |= {f"{module}{side}_scale": scale * (stored != "zeros") for side, scale in scales.items()}
    ours = logits_of(
        quantizers.save(tmp_path / "scaled", tensors, plain, quantization_config=SCHEME), engine, "e4m3"
    )

    by_checkpoint = their_logits(plain, lambda side, _: scales[side])
    by_row = their_logits(plain, lambda _, rows: rows.abs().amax(-1, keepdim=True) / 256)
    expected = by_row if stored in ("none", "zeros") else by_checkpoint
    error, apart = (np.abs(expected - other).mean() for other in (ours, by_row + by_checkpoint - expected))
    print(f"{engine}, {stored}: {error:.2g} from transformers, whose two ways are {apart:.2g} apart")
    assert error < apart / 5
    if engine == "reference":  # until a rounding tips the other way
        assert np.abs(ours - expected)[:3].max() < 1e-3
