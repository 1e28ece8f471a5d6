#pragma once

#include <functional>
#include <memory>

#include <kjit/runtime/stream.hpp>

namespace kjit {

namespace detail {
struct GraphState;
}

/// Recorded GPU work, replayed with one launch. It keeps its kernels and the kjit buffers they use alive.
class KJIT_API Graph {
 public:
  /// Records what `work` queues on `stream`, without running it. Allocate beforehand.
  static Graph capture(const Stream& stream, const std::function<void()>& work);

  void launch(const Stream& stream) const;

 private:
  friend struct detail::Access;
  explicit Graph(std::shared_ptr<detail::GraphState> state) : state_{std::move(state)} {}

  std::shared_ptr<detail::GraphState> state_;
};

}  // namespace kjit
