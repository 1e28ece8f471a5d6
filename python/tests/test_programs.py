"""Kernels as users write them."""

import dataclasses
from pathlib import Path

import kjit
import pytest

KERNELS = Path(__file__).parents[2] / "examples/kernels"
SPIN = """
__global__ void spin(float* x) {
  static_assert(Config::turns > 0);
  float own = threadIdx.x;
  for (int i = 0; i < Config::turns; ++i) own = sinf(own);
  if (Config::writes) x[threadIdx.x] = own < 2 ? 1 : 0;
}"""

TRANSPOSE = """
#include <cuda.h>
#include <cute/tensor.hpp>

extern "C" __global__ void transpose(const float* x, float* y) {
  using namespace cute;
  const auto shape = Shape<_32, _64>{};
  const auto threads = make_layout(Shape<_8, _16>{});
  copy(local_partition(make_tensor(make_gmem_ptr(x), shape, LayoutRight{}), threads, threadIdx.x),
       local_partition(make_tensor(make_gmem_ptr(y), shape, LayoutLeft{}), threads, threadIdx.x));
}"""


def program(name, **more):
    return kjit.Program((KERNELS / name).read_text(encoding="utf-8"), name=name, **more)


def test_cub_and_the_toolkits_headers_compile():
    summing = program("block_sum.cu", kernels=["block_sum<float, 64>"])
    for each in (summing, program("scale.cu")):
        assert len(kjit.compile(each, arch="sm_80").resources) == 1


def test_cute_compiles(cutlass):
    assert len(kjit.compile(kjit.Program(TRANSPOSE, include_dirs=[cutlass]), arch="sm_80").resources) == 1


def test_cute_runs(torch, cutlass):
    x, y = torch.randn(32, 64, device="cuda"), torch.empty(64, 32, device="cuda")
    kjit.compile(kjit.Program(TRANSPOSE, include_dirs=[cutlass])).kernel("transpose")(x, y, grid=1, block=128)
    assert torch.equal(y, x.T)


def test_they_run(torch):
    rows = torch.randn(5, 1000, device="cuda")
    results = torch.empty(5, device="cuda")
    summing = kjit.compile(program("block_sum.cu"))
    summing.kernel("block_sum<float, 256>")(rows, 1000, results, grid=5, block=256)
    torch.testing.assert_close(results, rows.sum(1), atol=1e-4, rtol=0)
    whole, sums = rows.mul(9).int(), results.int()
    summing.kernel("block_sum<int, 32>")(whole, 1000, sums, grid=5, block=32)
    assert sums.tolist() == whole.sum(1).tolist()

    kjit.compile(program("row_max.cu", config={"width": 1000})).kernel("row_max")(
        rows, results, grid=5, block=32
    )
    assert torch.equal(results, rows.amax(1))

    values = rows.bfloat16()
    kjit.compile(program("scale.cu")).kernel("scale")(values, 5000, 3.0, grid=20, block=256)
    assert torch.equal(values, rows.bfloat16() * 3)


def test_tuning_takes_the_fastest_that_passes_and_stores_it(torch, tmp_path):
    x = torch.empty(32, device="cuda")
    configs = [{"turns": 3000}, {"turns": 0}, {"writes": False}, {"threads": 2048}, {"turns": 300}]
    spin = kjit.Program(SPIN, {"turns": 1, "writes": True})

    def launch(module, config, stream):
        module.kernel("spin")(x, grid=1, block=config.get("threads", 32), stream=stream)

    def check(run):
        x.zero_()
        run()
        return x.sum() == 32

    def tune(program=spin, configs=configs, check=check, **options):
        return kjit.Compiler(tuning_dir=tmp_path).tune_program(program, configs, launch, check, **options)

    tuned = tune()
    assert tuned.config == {"turns": 300}
    assert tuned.candidates[0]["score"] > 3 * tuned.candidates[4]["score"]
    for index, cause in ((1, "static assertion"), (2, "fails the check"), (3, "2048")):
        assert cause in tuned.candidates[index]["rejection"]

    stored = tune(check=None)
    assert (stored.config, stored.module.key, stored.candidates) == (tuned.config, tuned.module.key, [])
    assert tune(again=True).candidates
    assert tune(problem="another").candidates
    assert tune(dataclasses.replace(spin, source=SPIN + " ")).candidates
    with pytest.raises(kjit.Error, match="no config passes"):
        tune(configs=configs[1:4])
    with pytest.raises(ZeroDivisionError):
        tune(check=lambda run: 1 / 0, again=True)


FILL = """
#include <cuda_fp16.h>

extern "C" __global__ void fill(float* y, const int* counts, __half first, kjit::device::bf16 second) {
  y[threadIdx.x] = Config::factor * counts[threadIdx.x] + __half2float(first);
  y[threadIdx.x] += kjit::device::to_float(second);
}

extern "C" __global__ void set_byte(void* any) { *static_cast<char*>(any) = 1; }
"""

COPY_BOX = r"""
#include <cuda.h>

extern "C" __global__ void copy_box(const __grid_constant__ CUtensorMap map, float* y) {
  __shared__ alignas(128) float box[4 * 8];
  __shared__ alignas(8) unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
  asm volatile(
      "mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 128;"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {16, 3}], [%1];"
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra again; }"
      :: "r"(to), "r"(done), "l"(&map) : "memory");
  for (int i = 0; i < 32; ++i) y[i] = box[i];
}"""


@dataclasses.dataclass
class Filling:
    factor: int = 2


def test_arguments_are_converted_or_refused(torch):
    module = kjit.compile(kjit.Program(FILL, Filling()))
    fill, y = module.kernel("fill"), torch.zeros(4, device="cuda")
    counts = torch.arange(8, device="cuda", dtype=torch.int32)
    fill(y, counts, 0.5, 0.25, grid=1, block=4)
    assert y.tolist() == [0.75, 2.75, 4.75, 6.75]
    fill(y, counts[::2], 0, 0, grid=1, block=4, strided=True)
    for arguments, why in [
        ((y.half(), counts, 0, 0), "parameter 1 points to f32, got f16"),
        ((y, counts.long(), 0, 0), "parameter 2 points to i32, got i64"),
        ((y, counts[::2], 0, 0), "parameter 2: the tensor of shape"),
        ((y, counts, y, 0), "parameter 3 is no pointer"),
    ]:
        with pytest.raises(kjit.InvalidArgument, match=why):
            fill(*arguments, grid=1, block=4)
    for dtype in (torch.bool, torch.float64, torch.int16, torch.uint32, torch.complex64, torch.float8_e5m2):
        memory = torch.zeros(8, device="cuda", dtype=torch.uint8)
        module.kernel("set_byte")(memory.view(dtype), grid=1, block=1)
        assert memory[0] == 1


def test_a_kernel_becomes_a_custom_op(torch):
    kernel = kjit.compile(kjit.Program(FILL, Filling(3))).kernel("fill")
    fill = kernel.torch_op("tests::fill", grid=1, block=lambda y, *_: y.numel())

    @torch.compile(fullgraph=True, backend="aot_eager")
    def filled(counts):
        y = torch.empty_like(counts, dtype=torch.float32)
        fill(y, counts + 1, 0.5, 0.0)
        return y + 1

    assert filled(torch.arange(3, device="cuda", dtype=torch.int32)).tolist() == [4.5, 7.5, 10.5]


def test_a_tensor_map_copies_its_box(torch, hopper):
    x, y = torch.randn(16, 64, device="cuda")[:, :20], torch.empty(4, 8, device="cuda")
    kjit.compile(kjit.Program(COPY_BOX)).kernel("copy_box")(kjit.tensor_map(x, (4, 8)), y, grid=1, block=1)
    assert torch.equal(y[:, :4], x[3:7, 16:]) and not y[:, 4:].any()
