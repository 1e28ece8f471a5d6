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

/// How to try a program of your own.
struct ProgramTrial {
  std::vector<Config> configs{};  ///< The candidates. Each adds to the program's own.

  /// Queues one run of `configs[config]` on `stream`. It is captured for timing, so it must not wait.
  std::function<void(const Module& module, std::size_t config, const Stream& stream)> launch{};

  /// Resets the outputs, calls `run`, which launches a candidate and waits for it, and says if they are
  /// right.
  std::function<bool(const std::function<void()>& run)> check{};

  std::string problem{};  ///< Tells this result from those for other sizes.
  bool again = false;     ///< Times them even if a result is stored.
};

struct TunedProgram {
  std::size_t config;  ///< The best one's place in `configs`.
  Module module;
  std::vector<TuneCandidate> candidates{};  ///< In the same order. None if the result was a stored one.
};

/// Gives the fastest candidate that compiles, launches and passes the check. That is stored for this GPU
/// model, and a later call with the same source, configs and problem compiles it alone.
KJIT_API TunedProgram tune(const Compiler& compiler, const Program& program, const ProgramTrial& trial);

}  // namespace kjit
