#include <fmt/core.h>

#include "cli/inputs.hpp"
#include "registry/timing.hpp"

namespace kjit::cli {

Status bench(const Options& options) {
  if (!options.model.empty()) return bench_model(options);
  const Context gpu = chosen_gpu(options);
  const Compiler compiler{gpu};
  auto specs = chosen_specs(options.specs, compiler.arch());
  if (options.specs.empty()) {
    for (const registry::OpType* type : registry::op_types()) specs.emplace_back(type->samples().at(0).spec);
  }
  const auto compiled = registry::compile_all(compiler, specs);
  const double limit = registry::measure_bandwidth(gpu, compiler);
  if (!options.json)
    fmt::print("{}: its limit, a plain read, is {:.2f} TB/s\n", gpu.device().name, limit / 1e12);

  Json::Array rows;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    if (!options.json) fmt::print("{}\n", specs[i].label());
    for (const ops::Sizes& sizes : chosen_sizes(options, specs[i].type(), specs[i].type().bench_sizes)) {
      const registry::Workload workload{gpu, *compiled[i], sizes};
      const double microseconds = workload.microseconds(*compiled[i]);
      const double speed = workload.work().bytes / microseconds * 1e6;
      if (!options.json) {
        fmt::print("  {:<32}{:>10.2f} us{:>8.2f} TB/s{:>6.1f}% of the limit{:>8.1f} TFLOP/s\n",
                   registry::to_string(sizes), microseconds, speed / 1e12, 100 * speed / limit,
                   workload.work().flops / microseconds / 1e6);
      }
      rows.emplace_back(Json::Object{{"op", specs[i].type().name},
                                     {"spec", compiled[i]->spec()},
                                     {"sizes", registry::to_json(sizes)},
                                     {"device", gpu.device().name},
                                     {"microseconds", microseconds},
                                     {"bytes", workload.work().bytes},
                                     {"flops", workload.work().flops},
                                     {"limit_bytes_per_second", limit},
                                     {"share_of_limit", speed / limit}});
    }
  }
  if (options.json) fmt::print("{}\n", Json{rows}.dump(true));
  return success;
}

}  // namespace kjit::cli
