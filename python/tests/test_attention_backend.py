"""transformers' models on kjit's attention."""

import kjit
import pytest


@pytest.fixture(autouse=True)
def registered(torch, transformers):
    import kjit.nn

    kjit.nn.register_attention()


def left_padded(torch, vocabulary, lengths):
    longest = max(lengths)
    kept = torch.arange(longest, device="cuda") >= longest - torch.tensor(lengths, device="cuda")[:, None]
    return {"input_ids": torch.randint(vocabulary, kept.shape, device="cuda"), "attention_mask": kept.long()}


def assert_within_twice_bf16(torch, load, logits_of):
    with torch.no_grad():
        exact, usual, ours = (
            logits_of(load(dtype=dtype, attn_implementation=name).cuda().eval()).float()
            for dtype, name in ((torch.float32, "eager"), (torch.bfloat16, "eager"), (torch.bfloat16, "kjit"))
        )
    errors = [float((each - exact).norm() / exact.norm()) for each in (ours, usual)]
    print(errors)
    assert errors[0] <= 2 * errors[1]


def two_steps(batch, cache=lambda model: None):
    """The logits of a prompt's real tokens, and of one more."""

    def logits_of(model):
        ids, kept = batch.values()
        first = model(ids[:, :-1], kept[:, :-1], past_key_values=cache(model), use_cache=True)
        last = model(ids[:, -1:], kept, past_key_values=first.past_key_values)
        logits = first.logits.new_empty(*ids.shape, first.logits.shape[-1])
        logits[:, :-1], logits[:, -1:] = first.logits, last.logits
        return logits[kept.bool()]

    return logits_of


@pytest.mark.parametrize("lengths", [(300, 7, 140), (40, 40)])
def test_the_real_model_takes_a_left_padded_batch(torch, transformers, real_model, lengths):
    def load(**how):
        return transformers.AutoModelForCausalLM.from_pretrained(real_model, **how)

    assert_within_twice_bf16(torch, load, two_steps(left_padded(torch, 49152, lengths)))


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
def test_windows_caps_sinks_and_a_static_cache(torch, transformers, tmp_path, model_type, more):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
    }
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=99,
        num_hidden_layers=2,
        sliding_window=20,
        initializer_range=0.2,
        **sizes,
        **more,
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)

    def load(**how):
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **how)

    batch = left_padded(torch, 99, (50, 31))
    assert_within_twice_bf16(
        torch, load, two_steps(batch, lambda model: transformers.StaticCache(model.config, 64))
    )


def test_cross_attention_with_a_bias_and_more_tokens_than_keys(torch, transformers):
    attend = transformers.AttentionInterface()["kjit"]
    query = torch.randn(2, 4, 50, 32, device="cuda", dtype=torch.float16, requires_grad=True)
    key, value = torch.randn(2, 2, 4, 20, 32, device="cuda", dtype=torch.float16)
    bias, mask = torch.randn(1, 4, 50, 20, device="cuda"), torch.rand(2, 1, 1, 20, device="cuda") < 0.7
    output, _ = attend(None, query, key, value, mask, position_bias=bias)
    exact = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), bias.masked_fill(~mask, -torch.inf)
    )
    torch.testing.assert_close(output.float(), exact.transpose(1, 2), atol=2**-8, rtol=0)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        output.sum().backward()
    with pytest.raises(kjit.InvalidArgument, match="dropout"):
        attend(None, query, key, value, mask, dropout=0.1)
