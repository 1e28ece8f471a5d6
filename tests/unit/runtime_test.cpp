#include "support/fake_driver.hpp"
#include "support/support.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(FakeDriver, "handles may be destroyed in any order") {
  std::mt19937 random{1};
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<std::shared_ptr<void>> handles;
    const auto keep = [&]<class T>(T handle) { handles.push_back(std::make_shared<T>(std::move(handle))); };
    {
      const Context context;
      const Stream stream{context};
      const Compiler compiler{context};
      const Pool pool{context};
      keep(context);
      keep(stream);
      keep(compiler);
      keep(pool);
      keep(Event{context});
      keep(pool.allocate<float>(stream, 16));
      keep(context.pool().allocate<float>(stream, 16));
      keep(compiler.compile(tiny_program()).kernel("fill"));
    }
    std::ranges::shuffle(handles, random);
    while (!handles.empty()) {
      CHECK(retained_contexts == 1);
      handles.pop_back();
    }
    CHECK(retained_contexts == 0);
    CHECK(live_objects == 0);
  }
  CHECK(calls_without_context == 0);
}

TEST_CASE_FIXTURE(FakeDriver, "the caller's current context is left as found") {
  auto* const theirs = reinterpret_cast<CUcontext>(this);
  context_stack = {theirs};
  {
    const Context context;
    const Stream stream{context};
    int* out = nullptr;
    Compiler{context}.compile(tiny_program()).kernel("fill").launch(stream, {}, out, 1.0F);
    CHECK(launches.at(0).context != theirs);
    CHECK_THROWS_AS(context.pool().allocate<float>(stream, memory_bytes), OutOfMemory);
    CHECK(context_stack == std::vector{theirs});
  }
  CHECK(context_stack == std::vector{theirs});
}

TEST_CASE_FIXTURE(FakeDriver, "a launch that does not fit its kernel is refused") {
  const Context context;
  const Stream stream{context};
  const Kernel fill = Compiler{context}.compile(tiny_program()).kernel("fill");
  int* out = nullptr;
  CHECK_ERROR(InvalidArgument, "takes 2 arguments, got 1", fill.launch(stream, {}, out));
  CHECK_ERROR(InvalidArgument, "parameter 2 takes 4 bytes, got 8", fill.launch(stream, {}, out, 1.0));
  CHECK_ERROR(InvalidArgument, "parameter 2 is floating-point", fill.launch(stream, {}, out, 1));
  CHECK_ERROR(InvalidArgument, "1024 threads", fill.launch(stream, {.block = {64, 32}}, out, 1.0F));
  CHECK_ERROR(InvalidArgument, "grid", fill.launch(stream, {.grid = 1LL << 31}, out, 1.0F));
  CHECK_ERROR(InvalidArgument, "232448", fill.launch(stream, {.shared_bytes = 300000}, out, 1.0F));
  CHECK_ERROR(InvalidArgument, "cluster", fill.launch(stream, {.grid = 3, .cluster = 2}, out, 1.0F));
  CHECK_ERROR(InvalidArgument, "device 1", fill.launch(Stream{Context{1}}, {}, out, 1.0F));
  fill.launch(stream, {.grid = 0}, out, 1.0F);
  CHECK(launches.empty());

  fill.launch(stream, {.grid = 4, .cluster = 2, .cooperative = true, .dependent = true}, out, 1.0F);
  CHECK(launches.at(0).attributes.size() == 3);
}

TEST_CASE_FIXTURE(FakeDriver, "an exhausted pool says so and stays usable") {
  const Context context;
  const Stream stream{context};
  const Pool pool{context, 1024};
  auto first = pool.allocate<float>(stream, 200);
  CHECK_ERROR(OutOfMemory, "the pool's limit is 1.0 KiB", pool.allocate<float>(stream, 100));
  CHECK(pool.used_bytes() == 800);

  first = {};
  auto second = pool.allocate<float>(stream, 2);
  second.upload(stream, std::vector{1.0F, 2.0F});
  CHECK(second.to_host(stream) == std::vector{1.0F, 2.0F});
  CHECK_ERROR(InvalidArgument, "2 elements", second.upload(stream, std::vector{1.0F}));
  CHECK_ERROR(InvalidArgument, "no device 2", Context{2});
}

TEST_SUITE_END();

}  // namespace kjit::test
