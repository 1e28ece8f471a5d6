#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace kjit::detail {

/// A context's live buffers by address, so that a graph can find the ones it uses.
class Allocations {
 public:
  using Owners = std::vector<std::shared_ptr<void>>;

  void add(const std::shared_ptr<void>& owner, std::size_t bytes);
  void remove(const void* start);

  Owners all() const;

  /// The buffers that hold any of `addresses`.
  Owners containing(const std::vector<std::uintptr_t>& addresses) const;

 private:
  struct Range {
    std::size_t bytes;
    std::weak_ptr<void> owner;
  };

  mutable std::mutex mutex_;
  std::map<std::uintptr_t, Range> ranges_;
};

}  // namespace kjit::detail
