"""What RL asks of a Scheduler: new weights in place, and its cache's memory."""

import kjit
import models
import pytest
from running import random_tokens


def rollout(scheduler):
    prompt = random_tokens(150, scheduler)
    reply = scheduler.submit(prompt, max_tokens=8, temperature=1, seed=1, log_probs=2)
    return reply.result(), reply.log_probs, reply.cached_tokens


def trained(transformers, family, folder):
    """Saves a model and its next version, and gives that one's trainer."""
    import torch

    models.save_random(family, folder / "old")
    trainer = transformers.AutoModelForCausalLM.from_pretrained(folder / "old", dtype=torch.bfloat16)
    with torch.no_grad():
        for weight in trainer.state_dict().values():
            weight *= 1 + torch.randn_like(weight) / 4
    trainer.save_pretrained(folder / "new")
    return trainer


def check_update(folder, weights, **options):
    scheduler = kjit.Scheduler(folder / "old", sequences=2, max_context=256, **options)
    old = rollout(scheduler)
    running = scheduler.submit(random_tokens(150, scheduler), max_tokens=8, temperature=1, seed=1)
    scheduler.update_weights(weights)
    assert (running.result(), running.cached_tokens) == (old[0], 128)
    assert (
        old
        != rollout(scheduler)
        == rollout(kjit.Scheduler(folder / "new", sequences=2, max_context=256, **options))
    )


@pytest.mark.parametrize("family", models.FAMILIES)
def test_new_weights_give_the_bits_of_a_fresh_load(transformers, tmp_path, family):
    check_update(tmp_path, trained(transformers, family, tmp_path).state_dict(), reference=True)


@pytest.mark.parametrize(
    ("family", "device", "dtype"),
    [("llama", "cuda", "bfloat16"), ("qwen3_5", "cuda", "float32"), ("qwen3_moe", "cpu", "float32")],
)
def test_so_they_do_on_the_gpu(torch, transformers, tmp_path, family, device, dtype):
    trainer = trained(transformers, family, tmp_path).to(device, getattr(torch, dtype))
    check_update(tmp_path, trainer.named_parameters(), batch_invariant=family != "llama")


def test_a_wrong_update_is_named_and_changes_nothing(transformers, tmp_path):
    import torch

    weights = trained(transformers, "llama", tmp_path).state_dict()
    model = kjit.Model(tmp_path / "old", reference=True)
    scheduler = kjit.Scheduler(model)
    before = rollout(scheduler)[:2]
    name = "model.layers.3.self_attn.o_proj.weight"
    for cause, wrong in {
        "no weight": {"model.value_head.weight": weights[name]},
        "shape": {name: weights[name][1:]},
        "dtype": {name: weights[name].to(torch.int32)},
        "contiguous": {name: weights[name].T.contiguous().T},
    }.items():
        with pytest.raises(ValueError, match=cause):
            scheduler.update_weights(weights | wrong)
    decoder = kjit.Decoder(model)
    with pytest.raises(ValueError, match="another Cache, Decoder or Scheduler"):
        scheduler.update_weights(weights)
    del decoder
    assert rollout(scheduler) == (*before, 128)
    scheduler.reset_prefix_cache()
    assert rollout(scheduler) == (*before, 0)
    scheduler.sleep()
    scheduler.update_weights(weights)
    scheduler.wake_up()
    assert rollout(scheduler) == rollout(kjit.Scheduler(tmp_path / "new", reference=True))


@pytest.mark.quiet_gpu
def test_it_takes_a_share_of_memory_and_gives_it_back_while_it_sleeps(torch, small_model):
    model = kjit.Model(small_model)
    free, whole = torch.cuda.mem_get_info()

    def taken():
        return (free - torch.cuda.mem_get_info()[0]) / whole

    with kjit.Scheduler(model, sequences=4096, gpu_memory_utilization=0.15, engine="composed") as scheduler:
        before = rollout(scheduler)
        assert 0.13 < taken() < 0.155
        scheduler.sleep()
        assert taken() < 0.01
        ballast = torch.empty(int(free - 0.05 * whole), dtype=torch.uint8, device="cuda")
        with pytest.raises(kjit.OutOfMemory):
            scheduler.wake_up()
        with pytest.raises(ValueError, match="asleep"):
            rollout(scheduler)
        del ballast
        torch.cuda.empty_cache()
        scheduler.wake_up()
        assert rollout(scheduler) == before
