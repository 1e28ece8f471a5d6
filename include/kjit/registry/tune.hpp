#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <kjit/runtime/compiler.hpp>

namespace kjit {

struct TuneOptions {
  /// Per-call sizes by name, as `kjit list` shows them. By default those of `kjit bench`.
  std::vector<std::map<std::string, std::int64_t>> sizes{};
  bool store = true;  ///< Whether later compiles and bundles use the best.
  std::function<void(std::size_t done, std::size_t total)> progress{};
  CompilerOptions compiler{};
};

struct TuneCandidate {
  std::string tuning;                  ///< JSON
  std::vector<double> microseconds{};  ///< At each size.
  double score = 0;                    ///< Their geometric mean.
  std::string rejection{};             ///< Why it was not timed, if it was not.
};

struct TuneResult {
  std::vector<TuneCandidate> candidates;  ///< The best first, the rejected last.
  TuneCandidate initial;                  ///< The spec's own tuning, or the default.
  std::filesystem::path stored_in{};
};

/// Compiles a spec's candidate plans in parallel, drops those that fail parity, and times the rest.
/// `spec` is JSON, as from `to_json`. Throws if none passes.
KJIT_API TuneResult tune(const Context& context, std::string_view spec, const TuneOptions& options = {});

}  // namespace kjit
