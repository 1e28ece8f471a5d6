// The comparator and the timer that kjit's ops meet, for any kernel.
#pragma once

#include <functional>
#include <optional>
#include <ostream>

#include <kjit/core/operand.hpp>
#include <kjit/runtime/context.hpp>
#include <kjit/runtime/stream.hpp>

namespace kjit {

using Tensors = std::map<std::string, TensorView>;

/// Queues work on `stream`.
using Launcher = std::function<void(const Stream& stream, const Tensors& tensors)>;

/// Gives each output, from the inputs as rounded to their dtypes.
using Reference = std::function<Values(const Values& inputs)>;

struct CheckOptions {
  /// What an element may be off by beyond its own rounding, as a share of its size plus the RMS of its
  /// tensor. By default 2^-16 against a function, and against other kernels two roundings to the coarsest
  /// operand's dtype.
  std::optional<double> tolerance{};
  bool strided = false;  ///< Also tries rows with gaps between them, which start on 16 bytes.
  std::uint64_t seed = 1;
};

struct KJIT_API Parity {
  bool passed() const { return failure.empty(); }
  explicit operator bool() const { return passed(); }

  /// One line.
  std::string report() const;

  double worst = 0;       ///< The largest error, as a share of its element's tolerance.
  std::string failure{};  ///< The first thing that was wrong.
  double largest_error = 0;
  std::int64_t wrong = 0;  ///< Elements.
  std::int64_t compared = 0;
  double reference_microseconds = 0;
};

inline std::ostream& operator<<(std::ostream& out, const Parity& parity) { return out << parity.report(); }

/// Runs the kernel on seeded inputs, with outputs of NaN between guard bands. It must write each output's
/// every element as the reference has it, and nothing else.
KJIT_API Parity check(const Context& context, const std::vector<Operand>& operands, const Launcher& kernel,
                      const Reference& reference, const CheckOptions& options = {});

/// The same against other kernels, which get tensors of their own.
KJIT_API Parity check(const Context& context, const std::vector<Operand>& operands, const Launcher& kernel,
                      const Launcher& composed, const CheckOptions& options = {});

struct Timing {
  double microseconds = 0;  ///< The median of one call.
  double bytes = 0;         ///< Of its operands, with one that is updated counted twice.

  double bytes_per_second() const { return bytes / microseconds * 1e6; }
};

/// From a graph of calls, on enough copies of the operands to outrun the L2 cache. The kernel is captured, so
/// it must not wait.
KJIT_API Timing benchmark(const Context& context, const std::vector<Operand>& operands,
                          const Launcher& kernel);

}  // namespace kjit
