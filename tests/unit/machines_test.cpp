// GPUs, drivers and toolkits other than the usual ones.

#include "jit/nvrtc.hpp"
#include "jit/toolkit.hpp"
#include "runtime/compiler_state.hpp"
#include "support/fake_driver.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

struct Toolkits {
  /// As in a wheel. Any program will do for a library, since none is loaded.
  fs::path add(const std::string& subfolder, int major, int minor) const {
    fs::path library = folder / subfolder / fmt::format("libnvrtc.so.{}", major);
    make_directories(library.parent_path());
    fs::copy_file("/bin/true", library);
    folder.write(fmt::format("{}/libnvrtc-builtins.so.{}.{}", subfolder, major, minor), "");
    return library;
  }

  static fs::path chosen(jit::NvrtcNeeds needs) {
    return jit::Nvrtc::choose(jit::find_nvrtcs(), needs)->path();
  }

  TempDir folder;
  ScopedVariable unnamed{"KJIT_NVRTC", ""};
  ScopedVariable no_loader_path{"LD_LIBRARY_PATH", ""};
  ScopedVariable first{"CUDA_HOME", folder / "first"};
  ScopedVariable second{"CUDA_PATH", folder / "second"};
  ScopedVariable third{"CONDA_PREFIX", folder / "third"};
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(Toolkits, "NVRTC comes from the first toolkit that has one which will do") {
  const fs::path newest = add("second/lib64", 13, 0);
  const fs::path middle = add("third/lib", 12, 6);
  const fs::path oldest = add("first/lib", 12, 2);
  CHECK(jit::find_nvrtcs().at(0) == oldest);
  CHECK(chosen({Arch::sm_90a}) == newest);
  CHECK(chosen({Arch::sm_90a, 12}) == middle);

  const std::string refusal = message_of<Unavailable>([&] {
    jit::Nvrtc::choose(std::array{oldest, newest, middle}, {Arch::sm_120, 12});
  });
  for (const char* part :
       {"13.0, and the driver is for CUDA 12", "12.6, and sm_120 needs 12.8", "nvrtc-cu12"})
    CHECK_CONTAINS(refusal, part);
  const ScopedVariable named{"KJIT_NVRTC", oldest};
  CHECK_ERROR(Unavailable, "12.2, and kjit needs 12.4", chosen({}));
}

TEST_CASE_FIXTURE(FakeDriver, "a GPU's compiler takes no NVRTC that is newer than the driver") {
  version = 11080;
  CHECK_ERROR(Unavailable, "the driver is for CUDA 11", Compiler{Context{}}.compile(tiny_program()));
}

TEST_CASE("a Tegra chip is not given the cubins of its desktop relatives") {
  CHECK_ERROR(Unavailable, "compute capability 8.7", Device{.compute_capability = 87}.arch());
  CHECK(Device{.compute_capability = 103}.arch() == Arch::sm_100);
}

TEST_CASE_FIXTURE(FakeDriver, "a GPU with no memory pools is refused by name") {
  has_pools = false;
  CHECK_ERROR(Unavailable, "no memory pools", Context{});
  CHECK(retained_contexts == 0);
}

TEST_CASE_FIXTURE(FakeDriver, "setting up does not spoil another's capture, and leaves the thread's mode") {
  another_thread_captures = true;
  CHECK_NOTHROW(Context{});
  CHECK(capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST_CASE_FIXTURE(FakeDriver, "attention takes clusters no larger than the GPU can place") {
  const Context context;
  const Stream stream{context};
  const Compiler compiler{context};
  auto memory = context.pool().allocate<bf16>(stream, 8);
  const TensorView heads{memory.data(), DType::bf16, 0, {1, 8, 128}};
  const TensorView cache{memory.data(), DType::bf16, 0, {1, 1, 1024, 128}};
  for (const auto& [largest, blocks] : {std::pair{16, 16U}, {14, 8U}, {7, 4U}}) {
    largest_cluster = largest;
    launches.clear();
    DecodeAttention::compile(compiler, {DType::bf16, 8, 1, 128})
        .execute(stream, {heads, cache, cache, heads});
    CHECK(launches.at(0).config.gridDimY == blocks);
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
