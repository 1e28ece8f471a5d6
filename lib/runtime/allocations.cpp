#include "runtime/allocations.hpp"

#include <set>

namespace kjit::detail {

void Allocations::add(const std::shared_ptr<void>& owner, std::size_t bytes) {
  const std::scoped_lock lock{mutex_};
  ranges_[reinterpret_cast<std::uintptr_t>(owner.get())] = {bytes, owner};
}

void Allocations::remove(const void* start) {
  const std::scoped_lock lock{mutex_};
  ranges_.erase(reinterpret_cast<std::uintptr_t>(start));
}

Allocations::Owners Allocations::all() const {
  Owners owners;
  const std::scoped_lock lock{mutex_};
  for (const auto& [start, range] : ranges_) owners.push_back(range.owner.lock());
  return owners;
}

Allocations::Owners Allocations::containing(const std::vector<std::uintptr_t>& addresses) const {
  Owners owners;
  std::set<std::uintptr_t> taken;
  const std::scoped_lock lock{mutex_};
  for (const std::uintptr_t address : addresses) {
    const auto after = ranges_.upper_bound(address);
    if (after == ranges_.begin()) continue;
    const auto& [start, range] = *std::prev(after);
    if (address - start < range.bytes && taken.insert(start).second) owners.push_back(range.owner.lock());
  }
  return owners;
}

}  // namespace kjit::detail
