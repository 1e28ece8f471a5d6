"""kjit among a process's other threads, signals, children, streams and captures."""

import subprocess
import sys
import threading
import time

import kjit
import models
import pytest

COMPILES = """
def work():
    for hidden in itertools.count(1):
        kjit.compile({"op": "rms_norm", "hidden": hidden}, arch="sm_80")
"""
GENERATES = """
decoder = kjit.Decoder(os.environ["MODEL"], reference=os.environ["CPU"] == "1")
def work():
    while True:
        decoder.reset()
        decoder.generate([1], max_tokens=4000, on_token={})
"""
GENERATORS = [
    GENERATES.format(hear) for hear in ("None", "lambda _: time.sleep(0.001)", "lambda _: time.sleep(99)")
]


def exit_during(run_python, work, **environment):
    start = "threading.Thread(target=work, daemon=True).start()"
    code = f"import itertools, kjit, os, threading, time\n{work}\n{start}\ntime.sleep(0.5)\nprint('done')"
    assert run_python(code, **environment) == "done\n"


@pytest.mark.parametrize("work", [COMPILES, *GENERATORS], ids=["compile", "silent", "heard", "stuck"])
def test_python_exits_while_a_daemon_thread_works(run_python, small_model, tmp_path, work):
    exit_during(run_python, work, MODEL=str(small_model), CPU="1", KJIT_CACHE_DIR=str(tmp_path))


def test_python_exits_while_a_daemon_thread_generates_on_the_gpu(torch, run_python, small_model):
    for work in GENERATORS:
        exit_during(run_python, work, MODEL=str(small_model), CPU="0")


@pytest.mark.parametrize(
    "call",
    [
        "kjit.write_bundle(cache + '/b', [dict(op='rms_norm', hidden=n) for n in range(1, 999)], ['sm_80'])",
        "decoder.prefill([1] * 60000)",
        "decoder.generate([1], max_tokens=60000)",
    ],
)
@pytest.mark.quiet_host
def test_ctrl_c_ends_a_long_call(run_python, small_model, tmp_path, call):
    (tmp_path / "model.safetensors").symlink_to(small_model / "model.safetensors")
    config = (small_model / "config.json").read_text(encoding="utf-8")
    (tmp_path / "config.json").write_text(config.replace("4096", "65536"), encoding="utf-8")
    seconds = run_python(
        f"""
        import kjit, os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cache = os.environ["KJIT_CACHE_DIR"]
        decoder = kjit.Decoder(cache, reference=True, max_context=65536)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        try:
            {call}
        except KeyboardInterrupt:
            print(time.monotonic() - start - 1)
        """,
        KJIT_CACHE_DIR=str(tmp_path),
    )
    assert float(seconds) < 3


def test_a_child_forked_during_a_compile_can_compile_the_same(run_python, tmp_path):
    status = run_python(
        """
        import kjit, os, signal, threading, time
        spec = {"op": "linear", "in_features": 64, "out_features": 64}
        threading.Thread(target=kjit.compile, args=(spec,), kwargs={"arch": "sm_80"}).start()
        time.sleep(0.2)
        if os.fork() == 0:
            signal.alarm(60)
            kjit.compile(spec, arch="sm_80")
            kjit.compile({"op": "rms_norm", "hidden": 8}, arch="sm_80")
            os._exit(0)
        print(os.wait()[1])
        """,
        KJIT_CACHE_DIR=str(tmp_path),
    )
    assert status == "0\n"


def test_output_that_cannot_be_written_is_a_failure(small_model):
    command = [sys.executable, "-m", "kjit", "generate", small_model, "--cpu", "--tokens=1", "--max-tokens=2"]
    with open("/dev/full", "wb") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, "writ" in result.stderr) == (1, True)


def test_a_first_compile_and_call_inside_a_capture_keep_it(torch, run_python):
    run_python(
        """
        import kjit, torch
        x, y = torch.full((2, 40), 3.0, device="cuda"), torch.zeros(2, 40, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            kjit.compile({"op": "rms_norm", "dtype": "f32", "hidden": 40, "weight": "none"})(x=x, y=y)
        graph.replay()
        assert torch.allclose(y, torch.ones_like(y))
        """
    )


@pytest.mark.quiet_gpu
def test_greedy_generation_lets_other_streams_in(torch, transformers, tmp_path):
    decoder = kjit.Decoder(models.save_random("llama 1B", tmp_path, "cuda"))
    assert decoder.engine == "megakernel"
    x, stream, waits = torch.ones(4096, 4096, device="cuda").bfloat16(), torch.cuda.Stream(), []
    thread = threading.Thread(
        target=decoder.generate, args=([1],), kwargs={"max_tokens": 2000, "ignore_eos": True}
    )
    with torch.cuda.stream(stream):
        float((x @ x).sum())
        thread.start()
        while thread.is_alive():
            start = time.perf_counter()
            float((x @ x).sum())
            waits.append(time.perf_counter() - start)
            time.sleep(0.02)
    print(f"another stream waited up to {1e3 * max(waits):.1f} ms, in {len(waits)} turns")
    assert sorted(waits)[-2] < 0.04
