#pragma once

#include <kjit/runtime/graph.hpp>

#include "runtime/resource.hpp"

namespace kjit::detail {

/// Builds a graph node by node. The driver's capture would fail, in both threads, if another thread
/// synchronised the device meanwhile, and a library cannot rule that out.
class KernelChain {
 public:
  /// As Graph::capture, for `work` that only launches kernels, on a stream that no other thread uses.
  static Graph record(const Stream& stream, const std::function<void()>& work);

  void add(CUfunction function, const CUlaunchConfig& launch, void** arguments);

  KernelChain(const KernelChain&) = delete;
  KernelChain& operator=(const KernelChain&) = delete;
  ~KernelChain() { stream_.chain = nullptr; }

 private:
  explicit KernelChain(StreamState& stream);

  StreamState& stream_;
  Resource<CUgraph, &driver::Api::GraphDestroy> graph_{stream_.context};
  CUgraphNode last_ = nullptr;
};

}  // namespace kjit::detail
