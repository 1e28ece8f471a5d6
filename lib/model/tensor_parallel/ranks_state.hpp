// All that ranks do together, made of their one collective.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include <kjit/models/ranks.hpp>

#include "core/access.hpp"

namespace kjit::models {
class NcclLink;

/// Something that all ranks must have alike.
struct Claim {
  std::string_view name;
  std::string text;
};
}  // namespace kjit::models

namespace kjit::detail {

class RanksState {
 public:
  RanksState(int its_rank, int its_count, Ranks::Sum function);
  ~RanksState();

  /// As Ranks::Sum.
  void sum(const TensorView& values, const Stream* stream);
  void sum(std::span<int> values);

  /// Every rank gets the first one's values.
  void copy_first(const TensorView& values, const Stream* stream);
  std::vector<int> from_first(std::vector<int> values);

  /// Each rank's value, in order.
  std::vector<std::int64_t> gather(std::int64_t own);

  /// Throws on every rank, naming the first claim that differs.
  void require_same(std::initializer_list<models::Claim> claims);

  /// Whether a graph may hold its sums. After launching one, call `watch`.
  bool can_be_captured() const { return nccl != nullptr; }
  void watch(const Stream& stream) const;

  /// For a rank that has left out some sums, since any later one would meet another's earlier one.
  void abandon() noexcept { abandoned_ = true; }
  void require_sound() const;

  const int rank;
  const int count;
  std::unique_ptr<models::NcclLink> nccl;

 private:
  Ranks::Sum function_;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace kjit::detail
