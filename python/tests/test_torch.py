"""kjit inside PyTorch, on a GPU."""

import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import kjit
import pytest

HIDDEN = 512
NORM = {"op": "rms_norm", "hidden": HIDDEN}


class Norm:
    def __init__(self, torch):
        self.torch = torch
        self.op = kjit.compile(NORM)
        self.weight = torch.nn.Parameter(self.random(HIDDEN))

    def random(self, *shape):
        return self.torch.randn(*shape, device="cuda", dtype=self.torch.bfloat16)

    def __call__(self, x):
        y = self.torch.empty_like(x)
        self.op(x=x, weight=self.weight, y=y)
        return y

    def check(self, x, y):
        expected = self.torch.nn.functional.rms_norm(x.double(), (HIDDEN,), self.weight.double(), 1e-6)
        self.torch.testing.assert_close(y.double(), expected, rtol=1.001 * 2**-8, atol=0)


@pytest.fixture
def norm(torch):
    return Norm(torch)


def test_a_call_runs_on_the_current_stream(torch, norm):
    x, late = norm.random(64, HIDDEN), norm.random(64, HIDDEN)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        x.copy_(late)
        y = norm(x)
    named = torch.empty_like(x)
    norm.op(x=x, weight=norm.weight, y=named, stream=side)
    side.synchronize()
    norm.check(late, y)
    norm.check(late, named)


def test_sliced_views_are_read_and_written_in_place(torch, norm):
    x = norm.random(6, 9, 2 * HIDDEN)[::2, 1:8, 3 : 3 + HIDDEN]
    whole = torch.zeros(3, 7, 3 * HIDDEN, device="cuda", dtype=torch.bfloat16)
    norm.op(x=x, weight=norm.weight, y=whole[..., HIDDEN:-HIDDEN])
    norm.check(x, whole[..., HIDDEN:-HIDDEN])
    assert not whole[..., :HIDDEN].any() and not whole[..., -HIDDEN:].any()


def test_a_captured_graph_replays_on_new_inputs(torch, norm):
    x = norm.random(8, HIDDEN)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = norm(x)
    x.copy_(norm.random(8, HIDDEN))
    graph.replay()
    norm.check(x, y)


def test_torch_compile_takes_the_whole_graph(torch, norm):
    rope = kjit.compile({"op": "rope", "heads": 4, "head_dim": HIDDEN // 4})

    def step(x, start):
        y = norm(x * 2)
        rope(x=y, y=y, start_position=start)
        return -y

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for tokens, start in ((8, 3), (21, 500)):
            x = norm.random(tokens, HIDDEN)
            assert torch.equal(compiled(x, start), step(x, start))


def test_another_thread_may_call(norm):
    x = norm.random(8, HIDDEN)
    with ThreadPoolExecutor(1) as pool:
        norm.check(x, pool.submit(norm, x).result())


def test_a_wrong_tensor_is_named(norm):
    x = norm.random(2, HIDDEN)
    with pytest.raises(
        kjit.InvalidArgument, match=r"weight: expected a tensor on GPU \d, got one in host memory"
    ):
        norm.op(x=x, weight=norm.weight.cpu(), y=x)
    with pytest.raises(kjit.InvalidArgument, match="y: expected dtype bf16, got f32"):
        norm.op(x=x, weight=norm.weight, y=x.float())
    norm.check(x, norm(x))
    assert norm(x[:0]).shape == (0, HIDDEN)


def test_a_child_forked_after_a_compile_can_use_cuda(torch, run_python):
    output = run_python(
        """
        import kjit, os, torch
        spec = {"op": "rms_norm", "hidden": 24, "dtype": "f32", "weight": "none", "epsilon": 0}
        op = kjit.compile(spec, arch="sm_90a")
        if os.fork() == 0:
            x = torch.full((24,), 4.0, device="cuda")
            op(x=x, y=x)
            print(x.sum().item(), flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert float(output) == 24


def test_an_own_kernel_takes_tensors_scalars_and_structs(torch):
    source = """
        struct Line { float slope; int offset; };
        extern "C" __global__ void fill(float* out, const float* unused, int count, double scale, Line line) {
          if (threadIdx.x >= count || unused) return;
          out[threadIdx.x] = Config::sign * scale * (line.slope * threadIdx.x + line.offset);
        }
    """
    fill = kjit.compile(kjit.Program(source, {"sign": -1})).kernel("fill")
    out = torch.zeros(4, device="cuda")
    line = struct.pack("fi", 0.5, 1)
    fill(out, None, 3, 2, line, grid=1, block=(32, 1))
    assert out.tolist() == [-2, -3, -4, 0]
    for arguments, cause in (
        ((out,), "takes 5 arguments"),
        ((out.cpu(), None, 3, 2, line), "parameter 1: expected a tensor on GPU"),
        ((out, None, 2**32, 2, line), "parameter 3: .* does not fit"),
        ((out, None, 0.5, 2, line), "parameter 3: expected an integer"),
        ((out, None, 3, 2, b"short"), "parameter 5 takes 8 bytes"),
    ):
        with pytest.raises(kjit.InvalidArgument, match=cause):
            fill(*arguments, grid=1, block=32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_attention_errs_at_most_twice_as_much_as_pytorch(torch, dtype):
    shapes = [(1, 1, 1, 64, 32), (1, 2, 2, 300, 64), (1, 32, 32, 2048, 128), (1, 32, 8, 2048, 128)]
    shapes += [(1, 64, 8, 2048, 128), (1, 16, 1, 2048, 128), (2, 8, 2, 300, 64)]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    random = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
    ratios = []
    for (batch, heads, kv_heads, keys, dim), sharpness in product(shapes, (0.1, 1, 8)):
        spec = {"dtype": dtype, "query_heads": heads, "kv_heads": kv_heads, "head_dim": dim}
        q, (k, v) = sharpness * random(batch, heads, 1, dim), random(2, batch, kv_heads, keys, dim)
        ours = torch.empty_like(q)
        kjit.compile({"op": "decode_attention"} | spec)(
            query=q[:, :, 0], key_cache=k, value_cache=v, output=ours[:, :, 0]
        )
        exact = attend(q.double(), k.double(), v.double())
        ratios.append(float((ours - exact).abs().max() / (attend(q, k, v) - exact).abs().max()))
    print("worst ratio of errors:", max(ratios))
    assert all(ratio <= 2 for ratio in ratios)


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_compiled_step_appends_to_a_paged_cache_and_attends(torch, cache_dtype):
    heads = {"query_heads": 8, "kv_heads": 2, "head_dim": 64, "cache_dtype": getattr(torch, cache_dtype)}
    plain = {"normalize_query": False, "normalize_key": False, "normalize_value": False, "rotary_dim": 0}
    append = kjit.compile({"op": "qkv_postprocess", "write_cache": True} | heads | plain)
    attend = kjit.compile({"op": "decode_attention", "page_size": 16} | heads)
    caches = [torch.zeros(90, 16, 2, 64, device="cuda", dtype=heads["cache_dtype"]) for _ in "kv"]
    cache = {"key_cache": caches[0].transpose(1, 2), "value_cache": caches[1].transpose(1, 2)}
    table = torch.randperm(90, device="cuda")[None]
    packed = torch.randn(1400, 12, 64, device="cuda", dtype=torch.bfloat16)

    def step(tokens, positions):
        query = torch.empty_like(tokens[:, :8])
        append(
            packed=tokens.flatten(1),
            query=query,
            slots=table[0, positions // 16] * 16 + positions % 16,
            **cache,
        )
        output = torch.empty_like(query[-1:])
        attend(query=query[-1:], page_table=table, lengths=positions[-1:] + 1, output=output, **cache)
        return output

    positions = torch.arange(1400, device="cuda")
    step(packed[:-1], positions[:-1])
    output = torch.compile(step, fullgraph=True)(packed[-1:], positions[-1:])

    k, v = packed[:, 8:].to(heads["cache_dtype"]).double().transpose(0, 1).chunk(2)
    exact = torch.nn.functional.scaled_dot_product_attention(
        packed[-1, :8, None].double(), k, v, enable_gqa=True
    )
    torch.testing.assert_close(output[0].double(), exact[:, 0], rtol=2**-8, atol=1e-5)
    assert attend.workspace_bytes(query=output, page_table=table, output=output, **cache) > 0


def test_tuning_is_used_by_later_compiles(torch, tmp_path):
    compiler = kjit.Compiler(tuning_dir=tmp_path)
    spec = {"op": "rope", "heads": 8, "head_dim": 64}
    steps = []
    result = compiler.tune(spec, [{"tokens": 256}], progress=lambda done, total: steps.append(done / total))
    assert steps[-1] == 1
    assert compiler.compile(spec).spec["tuning"] == result["candidates"][0]["tuning"]
