#pragma once

#include <memory>

#include <kjit/runtime/stream.hpp>

namespace kjit {

namespace detail {
struct EventState;
}

/// A point in a stream, to wait for or to time.
class KJIT_API Event {
 public:
  explicit Event(const Context& context);

  void record(const Stream& stream) const;
  bool reached() const;
  void synchronize() const;

  /// Waits for this event, and gives the GPU time between `start` and it.
  double microseconds_since(const Event& start) const;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::EventState> state_;
};

}  // namespace kjit
