// Times GPU work by the method of docs/performance.md.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <kjit/registry/testing.hpp>

#include "registry/op_type.hpp"

namespace kjit::registry {

/// Random inputs for one problem, in enough copies that a pass over them all outruns the L2 cache.
class Workload {
 public:
  /// Any op of the same spec may then be timed, whatever its tuning.
  Workload(const Context& context, const AnyOp& op, const ops::Sizes& sizes)
      : Workload{context, op.problem(sizes, false)} {}
  Workload(const Context& context, const ops::Problem& problem);

  const ops::Work& work() const noexcept { return work_; }

  /// The median time of one call.
  double microseconds(const AnyOp& op) const;
  double microseconds(const Launcher& launch) const;

 private:
  Context context_;
  Stream stream_;
  ops::Work work_;
  std::vector<Buffer<std::byte>> buffers_;
  std::vector<Tensors> copies_;
  std::map<std::string, double> scalars_;
};

/// The median time of `work`, which the driver captures from `stream`. Its data may stay in the L2 cache.
double time_captured(const Context& context, const Stream& stream, const std::function<void()>& work);

/// How many bytes a second the card reads with a kernel that does nothing else.
double measure_bandwidth(const Context& context, const Compiler& compiler);

}  // namespace kjit::registry
