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
