// What kjit costs the host, for the QKV spec: a cold compile, a disk hit and an execute. Prints JSON.

#include <fmt/core.h>

#include <kjit/kjit.hpp>

#include "core/files.hpp"
#include "core/json.hpp"
#include "core/stopwatch.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "runtime/kernel_state.hpp"

namespace kjit {
namespace {

using Definition = ops::Definition<QkvPostprocessSpec>;

QkvPostprocessSpec spec(int variant = 0) {
  return {.query_heads = 32, .kv_heads = 8, .head_dim = 128, .theta = 10000.0 + variant};
}

/// The time from a spec to a launchable op, for each of some specs that this context has never loaded.
std::vector<double> load_milliseconds(const Context& gpu, const fs::path& cache, int first_variant) {
  const Compiler compiler{gpu, {.cache_dir = cache}};
  std::vector<double> times;
  for (int variant = first_variant; variant < first_variant + 9; ++variant) {
    const Stopwatch stopwatch;
    QkvPostprocess::compile(compiler, spec(variant));
    times.push_back(stopwatch.milliseconds());
  }
  return times;
}

/// Bursts are short, so that the queue never fills and the host's time alone is measured.
template <class Call>
double burst_microseconds(const Stream& stream, const Call& call) {
  constexpr int calls = 100;
  stream.synchronize();
  const Stopwatch stopwatch;
  for (int i = 0; i < calls; ++i) call();
  return stopwatch.microseconds() / calls;
}

void time_launches(const Context& gpu, const Compiler& compiler, Json::Object& results) {
  const Stream stream{gpu};
  const auto allocate = [&](const Dims& shape) { return gpu.pool().allocate<bf16>(stream, shape); };
  const auto packed = allocate({1, 48 * 128});
  const auto weight = allocate({128});
  auto query = allocate({1, 32, 128});
  auto key = allocate({1, 8, 128});
  auto value = allocate({1, 8, 128});
  const auto op = QkvPostprocess::compile(compiler, spec());
  const auto execute = [&] { op.execute(stream, {packed, weight, weight, query, key, value}); };

  // The same kernel and parameters, straight through the driver, with its context already current.
  const auto plan = Definition::plan(spec(), compiler.arch());
  auto launch = Definition::bind(plan, {packed, weight, weight, query, key, value}, gpu.device());
  const Kernel kernel = compiler.compile(Definition::program(plan)).kernel(Definition::name);
  const CUlaunchConfig config{static_cast<unsigned>(launch.config.grid.x),
                              1,
                              1,
                              static_cast<unsigned>(launch.config.block.x),
                              1,
                              1,
                              0,
                              stream.handle()};
  void* parameter = &launch.params;

  std::vector<double> bare;
  std::vector<double> with_context;
  std::vector<double> without_context;
  for (int round = 0; round < 201; ++round) {
    without_context.push_back(burst_microseconds(stream, execute));
    const auto cuda = state_of(gpu).enter();
    with_context.push_back(burst_microseconds(stream, execute));
    bare.push_back(burst_microseconds(
        stream, [&] { cuda->LaunchKernelEx(&config, state_of(kernel).function, &parameter, nullptr); }));
  }
  results.emplace_back("bare_launch_us", median(bare));
  results.emplace_back("execute_us", median(with_context));
  results.emplace_back("execute_with_no_current_context_us", median(without_context));
}

Json measure(const fs::path& cache) {
  const Context gpu;
  const auto cold = load_milliseconds(gpu, cache, 0);
  const Compiler offline{gpu.device().arch(), {.cache_dir = cache}};
  for (int variant = 100; variant < 109; ++variant) QkvPostprocess::compile(offline, spec(variant));
  const auto hits = load_milliseconds(gpu, cache, 100);

  Json::Object results{
      {"first_compile_ms", cold[0]}, {"cold_compile_ms", median(cold)}, {"disk_hit_ms", median(hits)}};
  time_launches(gpu, Compiler{gpu, {.cache_dir = cache}}, results);
  return results;
}

}  // namespace
}  // namespace kjit

int main() try {
  const auto cache = kjit::temporary_name(std::filesystem::temp_directory_path() / "kjit-host-cost");
  fmt::print("{}\n", kjit::measure(cache).dump(true));
  std::filesystem::remove_all(cache);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
