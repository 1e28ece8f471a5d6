// What one run shows of an op, and what may be claimed from that.
#pragma once

#include <optional>

#include "registry/any_spec.hpp"
#include "registry/parity.hpp"

namespace kjit::registry {

struct Measurements {
  Parity parity;
  ops::Work work;
  std::string reference;  // what was timed beside the op
  double reference_microseconds = 0;
  double microseconds = 0;

  double speedup() const { return reference_microseconds / microseconds; }
};

/// Where a step gave nothing, the text beside it says why.
struct Evidence {
  Json spec;
  Arch arch;
  ops::Sizes sizes;
  std::optional<Device> gpu{};

  std::optional<Binary> binary{};
  std::string why_no_binary{};

  std::optional<std::map<std::string, int>> mma{};  // how often each tensor core mnemonic is in the SASS
  std::string why_no_sass{};

  bool run_attempted = false;
  std::optional<Measurements> run{};
  std::string why_no_run{};

  /// Whether all that was tried went well.
  bool sound() const { return binary && (!run_attempted || (run && run->parity.passed())); }
};

/// Compiles the spec, reads its SASS and, if `gpu` runs the Compiler's target, checks and times it.
Evidence gather_evidence(const AnySpec& spec, Arch arch, const CompilerOptions& options,
                         const std::optional<Context>& gpu, const ops::Sizes& sizes);

/// Checks and times an op, beside its plain kernel or else its float64 reference.
Measurements measure(const Context& gpu, const Compiler& compiler, const AnyOp& op, const ops::Sizes& sizes);

struct Claim {
  std::string_view id;
  std::string_view text;
  bool allowed;
  std::string reason;
};

std::vector<Claim> judge_claims(const Evidence& evidence);

}  // namespace kjit::registry
