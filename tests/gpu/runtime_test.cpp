#include <numeric>
#include <thread>

#include "driver/api.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

const Program kernels{.source = R"(
#include <kjit/common/dependent_launch.cuh>

extern "C" __global__ void add(int* data, int amount) {
  kjit::device::allow_next_kernel();
  kjit::device::wait_for_previous_kernel();
  data[threadIdx.x] += amount;
}

extern "C" __global__ void through_shared(int* data, int index) {
  extern __shared__ int shared[];
  if (threadIdx.x == 0) shared[index] = 42;
  __syncthreads();
  if (threadIdx.x == 1) *data = shared[index];
}

extern "C" __global__ void meet(int* arrived) {
  atomicAdd(arrived, 1);
  while (atomicAdd(arrived, 0) < gridDim.x) {}
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void cluster_rank(int* data) { data[blockIdx.x] = __clusterRelativeBlockRank(); }
#endif
)"};

struct Runtime : Gpu {
  Buffer<int> zeros(int count) const {
    auto buffer = context.pool().allocate<int>(stream, count);
    stream.fill(buffer.data(), std::byte{0}, buffer.bytes());
    return buffer;
  }

  Module module = compiler.compile(kernels);
  Kernel add = module.kernel("add");
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Runtime, "pinned memory and events carry data between streams") {
  PinnedBuffer<int> host{context, 32};
  std::iota(host.begin(), host.end(), 0);
  auto data = zeros(32);
  const Event start{context};
  const Event added{context};
  start.record(stream);
  data.upload(stream, host);
  add.launch(stream, {.block = 32}, data.data(), 100);
  added.record(stream);

  const Stream owner{context};
  const Stream borrowed = Stream::borrow(context, owner.handle());
  borrowed.wait(added);
  data.download(borrowed, host);
  owner.synchronize();
  CHECK(host[31] == 131);
  CHECK(added.reached());
  CHECK(added.microseconds_since(start) > 0);
}

TEST_CASE_FIXTURE(Runtime, "launches take shared memory and may be cooperative or dependent or clustered") {
  auto data = zeros(4);
  const std::size_t bytes = context.device().shared_bytes_per_block;
  module.kernel("through_shared")
      .launch(stream, {.block = 2, .shared_bytes = bytes}, data.data(), static_cast<int>(bytes / 4 - 1));
  for (int i = 0; i < 100; ++i) add.launch(stream, {.dependent = true}, data.data(), 1);
  const int blocks = context.device().multiprocessors;
  module.kernel("meet").launch(stream, {.grid = blocks, .cooperative = true}, data.data() + 1);
  CHECK(data.to_host(stream) == std::vector{142, blocks, 0, 0});

  if (compiler.arch() < Arch::sm_90a) return;
  module.kernel("cluster_rank").launch(stream, {.grid = 4, .cluster = 2}, data.data());
  CHECK(data.to_host(stream) == std::vector{0, 1, 0, 1});
}

TEST_CASE_FIXTURE(Runtime, "a graph replays its work and keeps its buffers") {
  const Pool pool{context};
  auto data = pool.allocate<int>(stream, 1);
  data.upload(stream, std::vector{0});
  PinnedBuffer<int> host{context, 1};
  std::optional graph = Graph::capture(stream, [&] {
    add.launch(stream, {}, data.data(), 5);
    data.download(stream, host);
  });
  data = {};
  CHECK(pool.used_bytes() == sizeof(int));
  for (int i = 0; i < 3; ++i) graph->launch(stream);
  stream.synchronize();
  CHECK(host[0] == 15);
  graph.reset();
  CHECK(pool.used_bytes() == 0);
}

TEST_CASE_FIXTURE(Runtime, "errors leave the context and the stream usable") {
  auto data = zeros(1);
  const Pool small{context, 1024};
  CHECK_ERROR(OutOfMemory, "limit", small.allocate<int>(stream, 1000));
  CHECK_ERROR(InvalidArgument, "arguments", add.launch(stream, {}, data.data()));
  CHECK_ERROR(InvalidArgument, "captured", Graph::capture(stream, [&] { zeros(1); }));
  const RmsNorm norm = RmsNorm::compile(compiler, {.hidden = 8});
  CHECK_ERROR(InvalidArgument, "rms_norm: x: expected dtype bf16, got i32",
              norm.execute(stream, {.x = data}));
  add.launch(stream, {}, data.data(), 7);
  CHECK(data.to_host(stream) == std::vector{7});
}

TEST_CASE_FIXTURE(Runtime, "asking for more memory than the device has is survivable") {
  CHECK_ERROR(OutOfMemory, "free of", context.pool().allocate<int>(stream, context.device().memory_bytes));
  CHECK(zeros(1).to_host(stream) == std::vector{0});
}

TEST_CASE_FIXTURE(Runtime, "a pool keeps freed memory until it is trimmed") {
  const Pool pool{context};
  pool.allocate<int>(stream, 1 << 20);
  stream.synchronize();
  CHECK(pool.reserved_bytes() >= 4U << 20U);
  pool.trim();
  CHECK(pool.reserved_bytes() == 0);
}

TEST_CASE_FIXTURE(Runtime, "any thread may call and is left with no current context") {
  std::vector<int> results(4);
  std::vector<CUcontext> current(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&, i] {
        const Stream own{Context{}};
        auto data = context.pool().allocate<int>(own, 1);
        compiler.compile(tiny_program(i)).kernel("fill").launch(own, {}, data.data(), 2.0F);
        results[i] = data.to_host(own)[0];
        driver::api().CtxGetCurrent(&current[i]);
      });
    }
  }
  CHECK(results == std::vector{0, 2, 4, 6});
  CHECK(current == std::vector<CUcontext>(4));
}

TEST_SUITE_END();

}  // namespace kjit::test
