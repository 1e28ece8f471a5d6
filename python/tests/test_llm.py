"""Text in and text out, with no server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import kjit
import pytest
import scripted
import tokenizers_of_kinds as kinds

QUESTION = {"role": "user", "content": "How is the weather?"}


@pytest.fixture(scope="module")
def folder(transformers, openai, tmp_path_factory):
    return kinds.save_model(kinds.byte_level(), tmp_path_factory.mktemp("bytes"))


def test_it_continues_texts_as_a_decoder_does_and_shows_its_progress(folder, capsys):
    with kjit.LLM(folder, reference=True, sequences=2) as llm:
        draw = {"max_tokens": 9, "temperature": 1, "seed": 3}
        prompts = [f"Text {i}" for i in range(5)]
        answers = llm.generate(prompts, logprobs=2, **draw)
        assert "5/5" in capsys.readouterr().err
        for prompt, answer in zip(prompts, answers, strict=True):
            decoder = kjit.Decoder(folder, reference=True)
            tokens = decoder.generate(llm.tokenizer.encode(prompt), log_probs=2, **draw)
            assert (answer.tokens, answer.log_probs) == (tokens, decoder.log_probs)
            assert answer.text == llm.tokenizer.decode(tokens, skip_special_tokens=True)

        async def in_a_notebook():
            return llm.generate(prompts[0], progress=False, logprobs=2, **draw)

        assert asyncio.run(in_a_notebook()) == answers[:1]
        assert (llm.generate([]), capsys.readouterr().out) == ([], "")
    with pytest.raises(ValueError, match="closed"):
        llm.generate("a")


def test_a_chat_goes_on_after_its_calls(transformers, openai, tmp_path):
    llm, tools = (
        kjit.LLM(scripted.save(tmp_path), reference=True),
        [{"type": "function", "function": {"name": "f"}}],
    )
    [first] = llm.chat([QUESTION], tools=tools)
    assert (first.reasoning, first.text, first.finish_reason) == (
        scripted.REASONING,
        scripted.BEFORE,
        "tool_calls",
    )
    assert [call["arguments"]["city"] for call in first.tool_calls] == scripted.CITIES
    chat = [
        QUESTION,
        first.message,
        {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "sun"},
    ]
    assert [each.text for each in llm.chat([chat, [QUESTION]], tools=tools)] == [
        scripted.ANSWER,
        scripted.BEFORE,
    ]


def test_one_wrong_prompt_is_named_before_any_runs(folder):
    llm = kjit.LLM(folder, reference=True)
    with pytest.raises(ValueError, match=r"request 1: prompt: .* context"):
        llm.generate(["a", "a" * 5000])
    with pytest.raises(ValueError, match="max_new_tokens: this option is not served"):
        llm.generate("a", max_new_tokens=3)
    assert llm.scheduler.counts.prompt_tokens == 0
    with pytest.raises(ValueError, match="revision: it goes with a hub name"):
        kjit.LLM(folder, revision="main")


def test_closing_it_fails_a_call_that_runs(folder):
    llm = kjit.LLM(folder, reference=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(llm.generate, ["a"] * 50, max_tokens=4000, ignore_eos=True)
        while llm.scheduler.counts.generated_tokens == 0:
            pass
        llm.close()
        with pytest.raises(kjit.Error, match="closed"):
            running.result(30)


def test_python_exits_after_ctrl_c_stops_a_call(folder, run_python):
    printed = run_python(f"""
        import os, signal, threading, time, kjit
        llm = kjit.LLM({str(folder)!r}, reference=True)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            llm.generate(["a"] * 500, max_tokens=4000, ignore_eos=True)
        except KeyboardInterrupt:
            while llm.scheduler.counts.running + llm.scheduler.counts.waiting:
                time.sleep(0.01)
            print(llm.scheduler.counts.generated_tokens)
    """)
    assert int(printed) < 500 * 4000


def test_the_real_model_answers_and_calls_on_the_gpu(torch, real_model, openai):
    llm = kjit.LLM(real_model, tokens=16384, batch_invariant=True)
    chats = [
        [{"role": "user", "content": f"What is the capital of {each}?"}] for each in ("France", "Japan")
    ] * 40
    cities = {"choice": ["Rome", "Paris", "Tokyo"]}
    assert [each.text for each in llm.chat(chats, temperature=0, structured_outputs=cities)] == [
        "Paris",
        "Tokyo",
    ] * 40
    schema = {"properties": {"country": {"enum": ["France", "Japan"]}}, "required": ["country"]}
    tool = {
        "type": "function",
        "function": {"name": "capital", "parameters": schema | {"additionalProperties": False}},
    }
    for answer in llm.chat(chats, tools=[tool], tool_choice="required", parallel_tool_calls=False, seed=1):
        assert [call["name"] for call in answer.tool_calls] == ["capital"]
