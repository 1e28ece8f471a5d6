import gc
import threading

import kjit
import models
import numpy as np
import pytest
from running import random_tokens


@pytest.fixture(scope="module")
def model(small_model):
    return kjit.Model(small_model, reference=True)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3", "phi3"])
def test_it_generates_what_transformers_does(transformers, tmp_path, family):
    import torch

    folder = models.save_random(family, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scheduler = kjit.Scheduler(folder, reference=True, tokens=512, chunk=50)
    long = random_tokens(140, scheduler)
    prompts = [long, [5], [*long[:135], 7], random_tokens(270, scheduler)]
    settings = {"repetition_penalty": 1.3, "do_sample": False, "max_new_tokens": 12, "eos_token_id": []}
    expected = [
        theirs.generate(torch.tensor([each]), pad_token_id=1002, **settings)[0, len(each) :].tolist()
        for each in prompts
    ]
    assert scheduler.generate(prompts, max_tokens=12, repetition_penalty=1.3, ignore_eos=True) == expected
    assert scheduler.counts.cached_tokens == 128
    assert scheduler.counts.free_tokens == scheduler.tokens


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3", "phi3"])
def test_a_prompts_log_probabilities_are_transformers(transformers, tmp_path, family):
    import torch

    folder = models.save_random(family, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scheduler = kjit.Scheduler(folder, reference=True, sequences=2, chunk=200)
    long = random_tokens(300, scheduler)
    prompts = [long, [5], long[:200]]
    for prompt, reply in [
        (each, scheduler.submit(each, max_tokens=2, prompt_log_probs=2)) for each in prompts
    ]:
        reply.result()
        expected = theirs(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
        own = [row[token].item() for row, token in zip(expected, prompt[1:], strict=True)]
        assert [each.log_prob for each in reply.prompt_log_probs] == pytest.approx(own, abs=2e-4)
        likeliest = [value for each in reply.prompt_log_probs for _, value in each.likeliest]
        assert likeliest == pytest.approx(expected.topk(2).values.flatten().tolist(), abs=2e-4)


def test_a_bias_moves_draws_and_not_log_probabilities(model):
    for generate in (
        kjit.Decoder(model).generate,
        lambda *a, **k: kjit.Scheduler(model).submit(*a, **k).result(),
    ):
        assert generate([1], max_tokens=9, logit_bias={7: 100, 8: 50}, end_tokens=[7], min_tokens=3) == [
            8,
            8,
            8,
            7,
        ]
    scheduler = kjit.Scheduler(model)
    biased = scheduler.submit([1], max_tokens=1, logit_bias={7: 100}, log_probs=0)
    scored = scheduler.submit([1, 7], max_tokens=1, prompt_log_probs=0)
    assert (biased.result(), len(scored.result())) == ([7], 1)
    assert biased.log_probs == scored.prompt_log_probs


def test_threads_stream_their_own_replies(model):
    scheduler = kjit.Scheduler(model)
    streamed = {}

    def ask(seed):
        reply = scheduler.submit(np.array([1, 2, 3]), max_tokens=9, temperature=1, seed=seed, log_probs=2)
        streamed[seed] = list(reply), reply

    threads = [threading.Thread(target=ask, args=[seed]) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(6):
        tokens, reply = streamed[seed]
        assert (
            tokens
            == reply.result()
            == kjit.Decoder(model).generate([1, 2, 3], max_tokens=9, temperature=1, seed=seed)
        )
        assert reply.finish == "max_tokens"
        assert [len(each.likeliest) for each in reply.log_probs] == [2] * 9


@pytest.mark.parametrize("twin", [False, True])
def test_it_draws_as_a_decoder_does_with_drafts_and_without(model, twin):
    two_tokens = np.array([0b110] + [0] * 31, np.uint32)  # so that the text repeats itself
    draw = {"max_tokens": 40, "temperature": 2, "seed": 3, "log_probs": 1, "ignore_eos": True}
    draw |= {"min_p": 0.01, "repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.01}
    draw |= {} if twin else {"mask": lambda _: two_tokens}
    decoder = kjit.Decoder(model)
    expected = decoder.generate([1, 2, 1], **draw)
    with kjit.Scheduler(model, drafts=3, draft_model=model if twin else None, always_draft=twin) as scheduler:
        reply = scheduler.submit([1, 2, 1], **draw)
        assert (reply.result(), reply.log_probs) == (expected, decoder.log_probs)
        checked, accepted = scheduler.draft_counts
        assert checked >= accepted > 0


def test_a_mask_hears_each_token_and_may_fail(model):
    scheduler, heard = kjit.Scheduler(model), []

    def count_up(latest):
        heard.append(latest)
        words = np.zeros(32, np.uint32)
        words[1] = 1 << len(heard)
        return words

    assert scheduler.submit([1], max_tokens=9, mask=count_up, stop_token_ids=[35]).result() == [33, 34, 35]
    assert heard == [None, 33, 34]
    with pytest.raises(kjit.Error, match="mask: ZeroDivisionError"):
        scheduler.submit([1], mask=lambda _: 1 / 0).result()
    with pytest.raises(ValueError, match="mask: expected 128 bytes, got 3"):
        scheduler.submit([1], mask=lambda _: b"abc").result()


def test_a_reply_is_cancelled_by_a_call_or_by_letting_go(model):
    with kjit.Scheduler(model, sequences=1) as scheduler:
        next(iter(scheduler.submit([1], max_tokens=4000)))
        gc.collect()
        reply = scheduler.submit([1], max_tokens=4000)
        for _ in reply:
            reply.cancel()
        assert reply.finish == "cancelled"
        assert scheduler.counts.generated_tokens < 4000
    with pytest.raises(ValueError, match="closed"):
        scheduler.submit([1])


def test_wrong_arguments_are_named(model):
    scheduler = kjit.Scheduler(model)
    for name, value in {
        "max_tokens": "9",
        "top_p": 0,
        "seed": 1 << 70,
        "log_probs": 40,
        "mask": 3,
        "min_tokens": -1,
        "logit_bias": {1003: 1},
        "prompt_log_probs": 33,
    }.items():
        with pytest.raises(ValueError, match=name):
            scheduler.submit([1], **{name: value})
    with pytest.raises(ValueError, match="request 1: prompt"):
        scheduler.generate([[1], [1003]])
    with pytest.raises(ValueError, match="flat list"):
        scheduler.generate([1, 2])
    with pytest.raises(ValueError, match="dtype"):
        kjit.Scheduler(model, dtype="int4")
    assert scheduler.generate([]) == []


def test_python_exits_with_requests_running_and_ctrl_c_stops_a_wait(small_model, run_python):
    printed = run_python(f"""
        import os, signal, threading, kjit
        scheduler = kjit.Scheduler({str(small_model)!r}, reference=True)
        ask = lambda: scheduler.generate([[1]] * 200, max_tokens=4000, mask=lambda _: b"\\xff" * 128)
        threading.Thread(target=ask, daemon=True).start()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            ask()
        except KeyboardInterrupt:
            print("stopped", flush=True)
        if os.fork() == 0:
            try:
                scheduler.submit([1])
            except ValueError as error:
                print(error)
        else:
            assert os.wait()[1] == 0
    """)
    assert "stopped" in printed
    assert "forked" in printed


def test_on_the_gpu_one_request_gets_a_decoders_tokens(torch, small_model):
    model = kjit.Model(small_model)
    prompt, settings = random_tokens(100, model), {"max_tokens": 200, "temperature": 0.8, "seed": 5}
    expected = kjit.Decoder(model).generate(prompt, **settings)
    assert kjit.Scheduler(model, sequences=4).generate([prompt], **settings) == [expected]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_on_the_gpu_a_prompt_is_scored_as_its_logits_say(torch, transformers, tmp_path, family):
    model = kjit.Model(models.save_random(family, tmp_path))
    exact = kjit.Scheduler(tmp_path, reference=True)
    scheduler = kjit.Scheduler(model, sequences=4)
    for size in (2, 5, 700):  # the megakernel takes the short ones
        prompt, scores = random_tokens(size, model), []
        for each in (scheduler, exact):
            (reply := each.submit(prompt, max_tokens=1, prompt_log_probs=1)).result()
            scores.append(np.array([[own, likeliest[0][1]] for own, likeliest in reply.prompt_log_probs]))
        print(size, np.abs(scores[0] - scores[1]).mean(), scores[1].std())
        assert np.abs(scores[0] - scores[1]).mean() < 0.05 * scores[1].std()


def test_on_the_gpu_a_row_takes_a_forced_token(torch):
    logits, forced = torch.randn(3, 1003, device="cuda"), torch.tensor([5, -1, 1003], device="cuda")
    tokens, log_probs = torch.empty_like(forced).int(), torch.empty(3, device="cuda")
    op = kjit.compile({"op": "sample", "vocabulary": 1003})
    op(logits=logits, forced=forced, tokens=tokens, log_probs=log_probs, temperature=0)
    assert tokens.tolist() == [5, *logits[1:].argmax(1).tolist()]
    torch.testing.assert_close(log_probs, logits.log_softmax(1)[range(3), tokens.long()])
