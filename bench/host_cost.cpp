// What kjit costs the host, for the QKV spec: a cold compile, a disk hit and an execute; and each op's
// compile. Prints JSON.

#include <fmt/core.h>

#include <deque>

#include <kjit/kjit.h>

#include <kjit/kjit.hpp>

#include "core/files.hpp"
#include "core/json.hpp"
#include "core/stopwatch.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "registry/any_spec.hpp"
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

/// The same call through the C interface.
class CallFromC {
 public:
  CallFromC(const Stream& stream, std::initializer_list<std::pair<const char*, ConstTensorView>> views)
      : stream_{stream.handle()} {
    const kjit_compiler_options options{sizeof options};
    kjit_compiler* compiler = nullptr;
    check(kjit_compiler_create(&options, &compiler));
    check(kjit_op_compile(compiler, to_json(spec()).c_str(), &op_));
    kjit_compiler_destroy(compiler);
    for (const auto& [name, view] : views) {
      Dims& shape = shapes_.emplace_back(view.shape);
      tensors_.push_back(
          {const_cast<void*>(view.data), {KJIT_CUDA, 0}, shape.rank(), {KJIT_BFLOAT, 16, 1}, &shape[0]});
      arguments_.push_back({sizeof(kjit_argument), name, &tensors_.back()});
    }
  }
  CallFromC(const CallFromC&) = delete;
  CallFromC& operator=(const CallFromC&) = delete;
  ~CallFromC() { kjit_op_destroy(op_); }

  void operator()() const { check(kjit_op_execute(op_, stream_, arguments_.data(), arguments_.size())); }

 private:
  static void check(kjit_status status) {
    if (status != KJIT_OK) throw Error{kjit_last_error()};
  }

  kjit_stream stream_;
  kjit_op* op_ = nullptr;
  std::deque<Dims> shapes_;
  std::deque<kjit_tensor> tensors_;
  std::vector<kjit_argument> arguments_;
};

/// Of each op's slowest sample, one at a time.
Json compile_seconds(const Compiler& compiler) {
  Json::Object slowest;
  for (const registry::OpType* type : registry::op_types()) {
    double most = 0;
    for (const auto& sample : type->samples()) {
      const Stopwatch stopwatch;
      type->compile(compiler, sample.spec);
      most = std::max(most, stopwatch.milliseconds() / 1000);
    }
    slowest.emplace_back(type->name, most);
  }
  return slowest;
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

  const CallFromC call_from_c{stream,
                              {{"packed", packed},
                               {"query_weight", weight},
                               {"key_weight", weight},
                               {"query", query},
                               {"key", key},
                               {"value", value}}};

  std::vector<double> from_c;
  std::vector<double> bare;
  std::vector<double> with_context;
  std::vector<double> without_context;
  for (int round = 0; round < 201; ++round) {
    without_context.push_back(burst_microseconds(stream, execute));
    const auto cuda = state_of(gpu).enter();
    with_context.push_back(burst_microseconds(stream, execute));
    from_c.push_back(burst_microseconds(stream, call_from_c));
    bare.push_back(burst_microseconds(
        stream, [&] { cuda->LaunchKernelEx(&config, state_of(kernel).function, &parameter, nullptr); }));
  }
  results.emplace_back("bare_launch_us", median(bare));
  results.emplace_back("execute_us", median(with_context));
  results.emplace_back("execute_from_c_us", median(from_c));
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
  results.emplace_back("compile_seconds", compile_seconds(offline));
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
