"""What works with no GPU."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import kjit
import numpy as np
import pytest

NORM = {"op": "rms_norm", "hidden": 64, "dtype": "f32"}
QKV = {"op": "qkv_postprocess", "query_heads": 32, "kv_heads": 8, "head_dim": 128}
EMPTY = 'extern "C" __global__ void k() {}'


def test_a_compiled_spec_shows_its_plan_code_and_resources():
    op = kjit.compile(QKV, arch="sm_86")
    assert op.spec["rotary_dim"] == 128
    assert op.spec["tuning"]["warps"] > 0
    assert ".target sm_86" in op.ptx
    assert "STG.E.128" in op.sass
    assert op.cubin.startswith(b"\x7fELF")
    assert [(kernel.name, kernel.spill_bytes) for kernel in op.resources] == [("qkv_postprocess", 0)]
    assert kjit.compile(json.dumps(QKV), arch="8.6").origin == "memory"


def test_numpy_values_may_stand_in_a_spec():
    spec = {"op": "rope", "heads": np.int64(2), "head_dim": 4, "frequencies": np.array([1.0, 0.5])}
    assert kjit.compile(spec, arch="sm_80").spec["frequencies"] == [1.0, 0.5]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hiden": 1}, "hiden"),
        ({"hidden": "64"}, "hidden"),
        ({"epsilon": float("nan")}, "JSON"),
        ({"hidden": {1}}, "hold"),
    ],
)
def test_a_bad_spec_names_the_cause(change, cause):
    with pytest.raises(kjit.InvalidArgument, match=cause):
        kjit.compile(NORM | change, arch="sm_80")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": np.ones((1, 64), np.float32)}, "rms_norm: x: expected a tensor on a GPU"),
        ({"weight": np.ones(64, np.complex128)}, "weight: its dtype, complex128"),
        ({"y": np.broadcast_to(np.float32(0), (1, 64))}, "y: .*read-?only"),
        ({"x": [1, 2]}, "x: expected a tensor, got list"),
        ({"x": 3}, "x: expected a tensor, got int"),
        ({"z": None}, 'unknown argument "z"'),
        ({"stream": "fast"}, "stream"),
        ({}, "x is missing"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        kjit.compile(NORM, arch="sm_80")(**arguments)


def test_a_program_gets_its_config():
    config = {
        "T": "bfloat16",
        "I": "i32",
        "n": 3,
        "big": 2**40,
        "x": 0.1,
        "on": True,
        "ns": [1, 2],
        "xs": (1, 0.5),
    }
    checks = """
        static_assert(sizeof(Config::T) == 2 && sizeof(Config::I) == 4);
        static_assert(Config::n == 3 && Config::big == 1LL << 40);
        static_assert(Config::x == 0.1f && Config::on && Config::ns[1] / 4 == 0 && Config::xs[1] == 0.5f);
    """
    assert kjit.compile(kjit.Program(checks + EMPTY, config), arch="sm_80").resources[0].name == "k"
    with pytest.raises(kjit.CompileError, match=r"mine\.cu\(1\)"):
        kjit.compile(kjit.Program("oops", name="mine.cu"), arch="sm_80")
    with pytest.raises(kjit.InvalidArgument, match='config: "n"'):
        kjit.compile(kjit.Program(EMPTY, {"n": None}), arch="sm_80")


def test_bytes_that_are_no_utf8_reach_python_as_escapes(tmp_path):
    (tmp_path / "old.h").write_bytes(b"// caf\xe9\n#ifdef BAD\nint caf\xe9 = ;\n#endif\n")
    source = '#include "old.h"\n' + EMPTY
    assert r"caf\xe9" in kjit.compile(kjit.Program(source, include_dirs=[tmp_path]), arch="sm_80").source
    with pytest.raises(kjit.CompileError, match=r"old\.h"):
        kjit.compile(kjit.Program("#define BAD\n" + source, include_dirs=[tmp_path]), arch="sm_80")
    (tmp_path / "weights").write_bytes((8).to_bytes(8, "little") + b'{"\xff": 1}')
    with pytest.raises(kjit.InvalidArgument, match="not valid JSON"):
        kjit.PackedWeights.load(tmp_path / "weights")


def test_a_tensor_is_exported_with_its_own_gpu_current(monkeypatch):
    current = []

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    members = {
        "__module__": "torch",
        "device": 1,
        "detach": lambda self: self,
        "__dlpack_device__": lambda _: (2, 1),
        "__dlpack__": lambda _, **_options: list(current),
    }
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device=device)))
    assert kjit._interop.export("x", type("Tensor", (), members)(), 0, written=False) == [1]
    assert current == []


def test_bundles_hold_specs_and_programs(tmp_path):
    program = kjit.Program(EMPTY)
    assert kjit.write_bundle(tmp_path / "bundle", [NORM, program], ["sm_80", "sm_89"]) == 4
    server = kjit.Compiler(bundles=[tmp_path / "bundle"], no_compile=True, cache_dir=tmp_path / "empty")
    assert server.compile(NORM, arch="sm_89").origin == "bundle"
    assert server.compile(program, arch="sm_80").origin == "bundle"
    with pytest.raises(kjit.Unavailable, match='"hidden":65'):
        server.compile(NORM | {"hidden": 65}, arch="sm_80")


def test_compiling_releases_the_gil():
    fresh = QKV | {"theta": time.time()}  # which no kept cache has
    thread = threading.Thread(target=kjit.compile, args=(fresh,), kwargs={"arch": "sm_80"})
    thread.start()
    turns = 0
    while thread.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 20


def test_importing_and_compiling_load_neither_the_driver_nor_pytorch(run_python):
    loaded = run_python(
        f"""
        import kjit, sys
        kjit.compile({NORM | {"hidden": 48}}, arch="sm_90a")
        print("torch" in sys.modules, "libcuda." in open("/proc/self/maps").read())
        """
    )
    assert loaded == "False False\n"


def test_the_command_is_the_cli(tmp_path):
    def run(*words):
        return subprocess.run([sys.executable, "-m", "kjit", *words], capture_output=True, text=True)

    assert json.loads(run("list", "--json").stdout) == kjit.list_ops()
    assert run("--version").stdout.strip() == kjit.__version__
    assert run("compile", tmp_path / "absent.json").returncode == 2


def test_torch_compile_holds_a_call_as_one_custom_op():
    torch = pytest.importorskip("torch")
    rope = kjit.compile({"op": "rope", "heads": 1, "head_dim": 8, "dtype": torch.float32}, arch="sm_80")
    graphs = []

    def step(x, start):
        y = torch.empty_like(x)
        rope(x=x, y=y, start_position=start)
        return y

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    with pytest.raises(kjit.InvalidArgument, match="x: expected a tensor on a GPU"):
        torch.compile(step, fullgraph=True, backend=keep)(torch.ones(2, 8), 3)
    assert "torch.ops.kjit.rope" in graphs[0]
