import contextlib
import ctypes
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import kjit
import numpy as np
import pytest
from c_library import BUILD, NUMBERS, PARAMETERS, ROOT, Failure, Library, Tensor, array, struct

FOLDER = ROOT / "tests/fixtures/model-1"
NORM = b'{"op": "rms_norm", "hidden": 8, "dtype": "f32", "weight": "none"}'
FILL = b"""#include "n.h"
template <class T> __global__ void fill(T* p, T v) { p[threadIdx.x] = v * n * Config::m; }"""
PROMPT = array(ctypes.c_int32, 3, 1, 4)
MASK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32), ctypes.c_size_t
)


@pytest.fixture
def c():
    with contextlib.closing(Library()) as library:
        yield library


def offline(c):
    return c.make("compiler_create", struct("compiler_options", arch=b"sm_80"))


def fill_program(**changes):
    headers = array(ctypes.c_char_p, b"n.h", b"constexpr int n = 2;", None)
    return struct("program", **{"source": FILL, "config_json": b'{"m": 3}', "headers": headers} | changes)


def tensor_of(address, shape, device="CUDA"):
    return Tensor(
        address, (NUMBERS[device], 0), len(shape), (NUMBERS["FLOAT"], 32, 1, 0), array(ctypes.c_int64, *shape)
    )


def arguments_of(**tensors):
    each = [
        struct("argument", name=name.encode(), tensor=ctypes.pointer(tensor))
        for name, tensor in tensors.items()
    ]
    listed = array(type(each[0]), *each)
    listed.held = each
    return listed, len(each)


def answer(c, scheduler, **members):
    reply = c.make(
        "scheduler_submit",
        scheduler,
        struct("request", prompt=PROMPT, prompt_count=3, max_tokens=5, **members),
    )
    part, tokens = struct("reply_part"), []
    while part.finish == NUMBERS["RUNNING"]:
        c.call("reply_read", reply, part)
        tokens += ctypes.cast(part.tokens, ctypes.POINTER(ctypes.c_int32))[: part.count]
    return tokens


def test_it_drives_a_model_and_a_scheduler(c):
    assert c.native.kjit_version().decode() == kjit.__version__
    decoder = kjit.Decoder(FOLDER, reference=True)
    decoder.prefill(PROMPT)
    model, info = c.make("model_load_reference", bytes(FOLDER)), struct("model_info")
    c.call("model_describe", model, info)
    cache, sequence, rows = c.make("cache_create", model, struct("cache_options")), ctypes.c_int64(), Tensor()
    c.call("cache_add", cache, sequence)
    c.call(
        "model_forward",
        model,
        cache,
        struct("feed", sequence=sequence, tokens=PROMPT, token_count=3, logits=1),
        1,
        rows,
    )
    assert (rows.shape[:2], rows.device[0]) == ([1, decoder.vocabulary], NUMBERS["CPU"])
    logits = np.empty(info.vocabulary, np.float32)
    c.call("cache_logits", cache, logits.ctypes.data, len(logits))
    assert np.array_equal(logits, decoder.logits())

    def allow_only_2(_user, _latest, allowed, words):
        for word in range(words):
            allowed[word] = 1 << 2 if word == 0 else 0
        return 0

    scheduler = c.make("scheduler_create", model, struct("scheduler_options"))
    assert answer(c, scheduler) == decoder.generate(max_tokens=5)
    engine = ctypes.c_char_p()
    c.call("scheduler_engine", scheduler, ctypes.byref(engine))
    assert engine.value == b"reference"
    assert answer(c, scheduler, cache_salt=b"mine") == answer(c, scheduler)
    assert answer(c, scheduler, mask=MASK(allow_only_2)) == [2] * 5
    biases = {
        "bias_tokens": array(ctypes.c_int32, 2, 3),
        "biases": array(ctypes.c_double, 99, 50),
        "bias_count": 2,
    }
    ends = {"end_tokens": array(ctypes.c_int32, 2), "end_token_count": 1}
    assert answer(c, scheduler, min_tokens=2, **biases, **ends) == [3, 3, 2]
    with pytest.raises(Failure, match=r"^ERROR: the request's mask failed"):
        answer(c, scheduler, mask=MASK(lambda *_: 1))
    with pytest.raises(Failure, match="INVALID_ARGUMENT: top_p"):
        answer(c, scheduler, top_p=2)

    drafting = c.make(
        "scheduler_create", model, struct("scheduler_options", drafts=2, draft_model=model, always_draft=1)
    )
    assert answer(c, drafting) == answer(c, scheduler)
    checked, accepted = ctypes.c_int64(), ctypes.c_int64()
    c.call("scheduler_draft_counts", drafting, checked, accepted)
    assert accepted.value == checked.value > 0


def check_nulls(c, given):
    """Each pointer of each function that these handles allow, in turn. Gives the functions' names."""
    memory = ctypes.create_string_buffer(4096)
    valid = {
        name: [
            given.get(f"{name} {own}", given.get(kind.removeprefix("const "), memory if "*" in kind else 1))
            for kind, own in parameters
        ]
        for name, parameters in PARAMETERS.items()
        if not name.endswith("destroy")
    }
    tried = set()
    for name, arguments in valid.items():
        kinds = [kind for kind, _ in PARAMETERS[name]]
        if any(
            value is memory and "kjit_" in kind and "**" not in kind and "stream" not in kind
            for kind, value in zip(kinds, arguments, strict=True)
        ):
            continue
        for index in (index for index, kind in enumerate(kinds) if "*" in kind):
            with pytest.raises(Failure, match=r"INVALID_ARGUMENT: .* is null"):
                c.call(name, *arguments[:index], None, *arguments[index + 1 :])
            tried.add(name)
    return tried


def handles_for(c, compiler):
    model = c.make("model_load_reference", bytes(FOLDER))
    scheduler = c.make("scheduler_create", model, struct("scheduler_options"))
    request = struct("request", prompt=PROMPT, prompt_count=3, max_tokens=1)
    plain = [
        "compiler_options",
        "cache_options",
        "scheduler_options",
        "model_info",
        "reply_part",
        "feed",
        "launch",
    ]
    return {f"kjit_{name}*": struct(name) for name in plain} | {
        "kjit_stream": None,
        "char*": NORM,
        "kjit_compiler*": compiler,
        "kjit_op*": c.make("op_compile", compiler, NORM),
        "kjit_module*": c.make("module_compile", compiler, fill_program()),
        "kjit_program*": fill_program(),
        "kjit_argument*": arguments_of(x=tensor_of(16, [1, 8]))[0],
        "kjit_tensor*": Tensor(),
        "kjit_model*": model,
        "kjit_cache*": c.make("cache_create", model, struct("cache_options")),
        "kjit_scheduler*": scheduler,
        "kjit_request*": request,
        "kjit_reply*": c.make("scheduler_submit", scheduler, request),
    }


def test_a_null_argument_is_an_error(c):
    tried = check_nulls(c, handles_for(c, offline(c)))
    for name in PARAMETERS.keys() - tried - {"kernel_launch"}:
        assert name.endswith("destroy")
        c.call(name, None)


def test_each_error_has_its_status_and_its_threads_message(c, tmp_path):
    compiler = offline(c)
    op, x = c.make("op_compile", compiler, NORM), tensor_of(16, [1, 8])
    text = ctypes.c_char_p()
    c.call("op_spec", op, ctypes.byref(text))
    assert json.loads(text.value) == kjit.compile(NORM.decode(), arch="sm_80").spec
    (tmp_path / "config.json").write_text("{", encoding="utf-8")
    cases = [
        ("INVALID_ARGUMENT: .*hiden", c.make, "op_compile", compiler, b'{"op": "rms_norm", "hiden": 8}'),
        ("INVALID_ARGUMENT: .*config.json", c.make, "model_load_reference", bytes(tmp_path)),
        ("INVALID_ARGUMENT: .*unknown argument", c.call, "op_execute", op, None, *arguments_of(z=x)),
        (
            "INVALID_ARGUMENT: x: .*axes",
            c.call,
            "op_execute",
            op,
            None,
            *arguments_of(x=tensor_of(16, [1] * 7)),
        ),
        (
            "INVALID_ARGUMENT: x: its shape is null",
            c.call,
            "op_execute",
            op,
            None,
            *arguments_of(x=Tensor(ndim=1, dtype=x.dtype)),
        ),
        (
            "INVALID_ARGUMENT: config_json",
            c.make,
            "module_compile",
            compiler,
            fill_program(config_json=b"[]"),
        ),
        (
            r"COMPILE_ERROR: (?s:.*)kernel.cu\(1\)",
            c.make,
            "module_compile",
            compiler,
            fill_program(source=b"?"),
        ),
        ("UNAVAILABLE: .*target alone", c.call, "op_execute", op, None, *arguments_of(x=x, y=x)),
    ]
    for cause, function, *arguments in cases:
        with pytest.raises(Failure, match=cause):
            function(*arguments)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(c.native.kjit_last_error).result() == b""


def test_structs_may_be_of_other_releases(c):
    def options(*words):
        return c.make("cache_create", model, array(ctypes.c_int64, 8 * len(words) + 8, *words))

    model = c.make("model_load_reference", bytes(FOLDER))
    older, sequence = options(1), ctypes.c_int64()
    c.call("cache_add", older, sequence)
    with pytest.raises(Failure, match="INVALID_ARGUMENT"):
        c.call("cache_add", older, sequence)
    options(1, 0, 0, 0, 0)
    with pytest.raises(Failure, match="a member that this release of kjit does not have"):
        options(1, 0, 0, 0, 1)
    with pytest.raises(Failure, match="struct_size"):
        c.make("cache_create", model, array(ctypes.c_int64, 0))
    info = array(ctypes.c_int32, 16, 0, 0, 0, 77)
    c.call("model_describe", model, info)
    assert (info[2], info[4]) == (kjit.Model(FOLDER, reference=True).vocabulary, 77)


def test_on_the_gpu_it_runs_ops_and_kernels_and_fails_cleanly(torch, c):
    compiler = c.make("compiler_create", struct("compiler_options"))
    x, stream = torch.randn(3, 8, device="cuda"), torch.cuda.current_stream().cuda_stream
    y, capsule = torch.empty_like(x), x.__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    arguments = arguments_of(
        x=Tensor.from_address(pointer_of(capsule, b"dltensor")), y=tensor_of(y.data_ptr(), y.shape)
    )
    c.call("op_execute", c.make("op_compile", compiler, NORM), stream, *arguments)
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, [8], eps=1e-6))

    kernel = c.make("kernel_load", c.make("module_compile", compiler, fill_program()), b"fill<float>")
    values = ctypes.c_void_p(y.data_ptr()), ctypes.c_float(1.5)
    addresses, sizes = array(ctypes.c_void_p, *map(ctypes.addressof, values)), array(ctypes.c_size_t, 8, 4)

    def launch(sizes=sizes, **changes):
        c.call(
            "kernel_launch",
            kernel,
            stream,
            struct("launch", **{"grid": (1,), "block": (24,)} | changes),
            addresses,
            sizes,
            2,
        )

    with pytest.raises(Failure, match="INVALID_ARGUMENT: fill<float>: parameter 2 takes 4 bytes"):
        launch(array(ctypes.c_size_t, 8, 8))
    with pytest.raises(Failure, match="DRIVER_ERROR"):
        launch(grid=(1 << 20,), cooperative=1)
    with pytest.raises(Failure, match="OUT_OF_MEMORY"):
        c.call("buffer_create", compiler, None, 1 << 40, ctypes.c_int64(), ctypes.c_int64())
    launch()
    assert y.unique().tolist() == [9]
    given = {"kjit_kernel*": kernel, "kernel_launch arguments": addresses, "kernel_launch count": 2}
    assert "kernel_launch" in check_nulls(c, handles_for(c, compiler) | given)


def test_the_example_in_c_answers_a_question(torch, transformers, real_model, tmp_path):
    flags = [
        "-std=c99",
        "-pedantic-errors",
        f"-I{ROOT}/include",
        f"-L{BUILD}",
        f"-Wl,-rpath,{BUILD}",
        "-lkjit",
    ]
    subprocess.run(["cc", ROOT / "examples/from_c.c", "-o", tmp_path / "from_c", *flags], check=True)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(real_model)
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    norm, tokens = subprocess.check_output(
        [tmp_path / "from_c", real_model, *map(str, prompt)], text=True
    ).splitlines()
    assert norm == "1.000 -1.000"
    assert "Paris" in tokenizer.decode([int(token) for token in tokens.split()])
