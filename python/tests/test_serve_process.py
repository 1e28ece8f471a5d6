"""`kjit serve` as a process: its start, key, queue, log and end, and the real model on the GPU."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import models
import pytest
from running import run_kjit
from serving import CITY, HELLO, Server, following, save_small_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by the client, of /v1/completions

ENDLESS = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(real_model, openai, tmp_path_factory):
    return save_small_model(real_model, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--cpu", "--batch=4", "--max-queue=4", key="secret") as running:
        yield running


def test_each_request_has_a_line_and_counts_in_the_histograms(folder, tmp_path):
    (template := tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\nA:")
    with Server(folder, "--cpu", f"--chat-template={template}") as server:
        secret = [{"role": "user", "content": "secret"}]
        response = server.send("/v1/chat/completions", {"messages": secret, "max_tokens": 3}).getresponse()
        name = response.headers["X-Request-Id"]
        assert json.loads(response.read())["id"] == f"chatcmpl-{name}"
        times = r"[\d.]+ s, first token [\d.]+ s"
        line = f"kjit: request {name}: /v1/chat/completions 200, 4 tokens in and 3 out, {times}, length\n"
        assert re.fullmatch(line, server.process.stderr.readline())
        server.ask("/v1/secret%0Aforged", {})
        assert re.fullmatch(r"kjit: request \w+: no route 404\n", server.process.stderr.readline())
        times = [
            server.metric(f"kjit_request_{each}_time_seconds_sum") for each in ("queue", "prefill", "decode")
        ]
        assert min(times) > 0
        assert sum(times) == pytest.approx(server.metric("kjit_e2e_request_latency_seconds_sum"))
        assert [server.metric(f"kjit_request_{each}_tokens_sum") for each in ("prompt", "generation")] == [
            4,
            3,
        ]
        assert server.metric('kjit_request_success_total{finished_reason="length"}') == 1
        for _ in range(1500):  # more lines than a pipe holds, which nobody reads
            server.ask("/v1/models")
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_it_is_on_localhost_and_v1_needs_the_key(server):
    assert server.host == "127.0.0.1"
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id]
    for header in ("", "Bearer wrong", "Basic secret", "Bearer s\xe9cret"):
        status, body = server.ask("/v1/models", Authorization=header)
        assert (status, body["error"]["code"]) == (401, "invalid_api_key")
    assert server.ask("/health", Authorization="")[0] == 200
    assert server.metric('kjit_requests_total{status="401"}') == 4


def test_a_full_queue_gives_429_and_clients_that_leave_free_their_pages(server, openai):
    connections = [server.send("/v1/completions", ENDLESS | {"stream": i % 2 == 0}) for i in range(8)]
    server.wait_for("kjit_requests_running", 4)
    server.wait_for("kjit_requests_waiting", 4)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        server.client.completions.create(model="m", prompt="a")
    before = server.metric("kjit_generated_tokens_total")
    for connection in connections:
        connection.close()
    server.wait_for("kjit_requests_waiting", 0)
    server.wait_for("kjit_cache_free_tokens", server.metric("kjit_cache_tokens"))
    assert server.metric("kjit_generated_tokens_total") - before < 4000
    assert server.client.completions.create(model="m", prompt="a").usage.completion_tokens > 0


def test_a_client_that_does_not_read_holds_up_no_other(server):
    body = json.dumps(
        {"messages": HELLO, "max_tokens": 700, "ignore_eos": True, "n": 3, "stream": True}
        | {"logprobs": True, "top_logprobs": 20}
    )
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect((server.host, server.port))
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret"
        stalled.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        server.wait_for("kjit_requests_running", 3)
        assert (
            server.ask("/v1/completions", ENDLESS | {"max_tokens": 750})[1]["usage"]["completion_tokens"]
            == 750
        )
        assert server.metric("kjit_requests_running") == 0


def test_sigterm_lets_running_requests_end(folder):
    with Server(folder, "--cpu") as server:
        connections = [
            server.send("/v1/completions", ENDLESS | {"max_tokens": 200, "stream": each})
            for each in (False, True)
        ]
        server.wait_for("kjit_requests_running", 2)
        server.process.send_signal(signal.SIGTERM)
        assert "stopping" in server.process.stderr.readline()
        whole, stream = (connection.getresponse().read() for connection in connections)
        assert json.loads(whole)["usage"]["completion_tokens"] == 200
        assert stream.endswith(b'"finish_reason": "length"}]}\n\ndata: [DONE]\n\n')
        assert server.process.wait(30) == 0


def test_sigterm_reads_a_body_that_is_arriving_and_gives_up_on_one_that_is_not(folder):
    body = json.dumps({"prompt": "a", "max_tokens": 3}).encode()
    with Server(folder, "--cpu") as server:
        slow, stalled = (
            server.send("/v1/completions", body[:9], **{"Content-Length": str(len(body))}) for _ in range(2)
        )
        assert server.ask("/health")[0] == 200
        server.process.send_signal(signal.SIGTERM)
        assert "stopping" in server.process.stderr.readline()
        slow.send(body[9:])
        assert json.loads(slow.getresponse().read())["usage"]["completion_tokens"] == 3
        assert server.process.wait(15) == 0
        assert stalled.getresponse().status == 503


def test_a_wrong_start_is_named(folder, small_model, server, tmp_path):
    (broken := tmp_path / "broken.jinja").write_text("{% if", encoding="utf-8")
    cases = {
        "--port": [folder, "--port=70000"],
        "--api-key": [folder, "--api-key", " "],
        "cannot listen": [folder, f"--port={server.port}"],
        "max_context": [folder, "--max-context=5000"],
        "--chat-template": [folder, "--chat-template=nowhere"],
        "cannot render": [folder, "--port=0", f"--chat-template={broken}"],
        "revision": [folder, "--revision=main"],
        "--host-cache": [folder, "--host-cache=plenty"],
        "gpu_memory_utilization": [folder, "--gpu-memory-utilization=90"],
        "kjit calls this --max-context": [folder, "--max-model-len", "8k"],
        "torchrun": [folder, "-tp", "2"],
        "finds the dialect": [folder, "--enable-auto-tool-choice"],
        "has no tokenizer": [small_model, "--port=0"],
    }
    for part, arguments in cases.items():
        result = run_kjit("serve", "--cpu", *arguments)
        assert (result.returncode, part in result.stderr) == (2, True), result.stderr


def test_the_real_model_serves_on_the_gpu(torch, real_model, openai):
    questions = [
        f"What is the capital of {country}?" for country in ("France", "Italy", "Japan", "Spain")
    ] * 8

    def ask(question, **settings):
        turn = [{"role": "user", "content": question}]
        stream = server.client.chat.completions.create(
            model="m", messages=turn, stream=True, max_tokens=60, temperature=0, **settings
        )
        return "".join(chunk.choices[0].delta.content for chunk in stream)

    for flags in ([], ["--batch-invariant"]):
        with Server(real_model, "--cache-tokens=16384", *flags) as server, ThreadPoolExecutor(32) as pool:
            assert ("engine: composed" if flags else "engine: megakernel") in server.log
            answers = list(pool.map(ask, questions))
            print(answers[:4])
            for answer, city in zip(answers, ["Paris", "Rome", "Tokyo", "Madrid"] * 8, strict=True):
                assert city in answer
            assert json.loads(ask(questions[0], response_format=following(CITY)))["city"] == "Paris"
            if flags:
                assert answers == [ask(question) for question in questions[:4]] * 8


def test_drafts_are_accepted_where_the_real_model_repeats_a_text(torch, real_model, openai):
    turn = [{"role": "user", "content": f"Repeat this text exactly: {models.PASSAGE}"}]
    with Server(real_model, "--cache-tokens=16384", "--drafts=7") as server:
        chat = server.client.chat.completions.create(model="m", messages=turn, temperature=0)
        assert models.PASSAGE[-50:] in chat.choices[0].message.content
        assert server.metric("kjit_drafts_accepted_total") > chat.usage.completion_tokens / 2


@pytest.mark.quiet_gpu
def test_two_servers_that_start_together_share_the_gpu(torch, real_model, openai):
    """Each would fill the room that it finds."""
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        starts = [
            pool.submit(lambda: stack.enter_context(Server(real_model, "--batch=1024"))) for _ in range(2)
        ]
        for server in [each.result() for each in starts]:
            print(server.log)
            assert server.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 3})[0] == 200
