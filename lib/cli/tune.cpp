#include <fmt/core.h>
#include <unistd.h>

#include "cli/inputs.hpp"
#include "registry/tuner.hpp"

namespace kjit::cli {
namespace {

/// A bar that redraws itself on a terminal, and a line at each quarter in a log.
void show_progress(std::size_t done, std::size_t total) {
  constexpr std::size_t width = 40;
  const std::string bar =
      fmt::format("[{:<{}}] {}/{}", std::string(width * done / total, '#'), width, done, total);
  if (::isatty(STDERR_FILENO) != 0) {
    fmt::print(stderr, "\r{}{}", bar, done == total ? "\n" : "");
  } else if (4 * done / total != 4 * (done - 1) / total) {
    fmt::print(stderr, "{}\n", bar);
  }
}

void print(const TuneResult& result, const std::vector<ops::Sizes>& sizes) {
  for (const ops::Sizes& size : sizes) fmt::print("{:>26}", registry::to_string(size));
  fmt::print("  tuning\n");
  for (const TuneCandidate& candidate : result.candidates) {
    for (const double microseconds : candidate.microseconds) fmt::print("{:>23.2f} us", microseconds);
    fmt::print("  {}{}\n", candidate.tuning,
               candidate.rejection.empty() ? "" : " is rejected: " + candidate.rejection);
  }
  const TuneCandidate& best = result.candidates[0];
  fmt::print("best: {}", best.tuning);
  if (result.initial.rejection.empty()) {
    fmt::print(", {:.2f} times as fast as {}", result.initial.score / best.score, result.initial.tuning);
  }
  fmt::print("\n{}\n", result.stored_in.empty() ? "not stored" : "stored in " + result.stored_in.native());
}

}  // namespace

Status tune(const Options& options) {
  const Context gpu = chosen_gpu(options);
  Json::Array rows;
  for (const registry::AnySpec& spec : chosen_specs(options.specs, gpu.device().arch())) {
    fmt::print(stderr, "tuning {}\n", spec.label());
    const auto sizes = chosen_sizes(options, spec.type(), spec.type().bench_sizes);
    const TuneResult result = kjit::tune(gpu, spec.json().dump(), {sizes, !options.dry_run, show_progress});
    if (!options.json) print(result, sizes);
    Json::Object row = registry::to_json(result).object();
    row.emplace(row.begin(), "spec", spec.json());
    rows.emplace_back(std::move(row));
  }
  if (options.json) fmt::print("{}\n", Json{rows}.dump(true));
  return success;
}

}  // namespace kjit::cli
