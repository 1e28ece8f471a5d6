#pragma once

#include <array>
#include <functional>
#include <memory>

#include <kjit/runtime/context.hpp>

namespace kjit {

namespace detail {
class RanksState;
}

/// What NCCL's ranks find each other by. Make it on one, and send its bytes to the others.
struct KJIT_API NcclId {
  /// Loads NCCL, or throws Unavailable.
  static NcclId make();

  std::array<char, 128> bytes{};
};

/// One of the processes that share a model, and its way to the others. Copies refer to the same one.
///
/// All ranks must make the same calls in the same order, so one thread at a time may use what holds it. Once
/// a sum has failed, every later one does.
class KJIT_API Ranks {
 public:
  /// Replaces each element with its sum over the ranks, the same bits on all. The values are dense, and of
  /// bf16, f32 or i32. Those on a GPU come with a stream, in whose order it must work.
  using Sum = std::function<void(const TensorView& values, const Stream* stream)>;

  /// With a collective of your own. Steps are then launched one by one, and not as graphs.
  Ranks(int rank, int count, Sum sum);

  /// With NCCL, which needs a GPU for each rank. It waits for them all. Host values go to `on_host`, if there
  /// is one, which spares a GPU the wait. A rank that is silent for KJIT_RANK_TIMEOUT seconds is an error.
  static Ranks nccl(const Context& context, int rank, int count, const NcclId& id, Sum on_host = {});

  int rank() const noexcept;
  int count() const noexcept;

 private:
  friend struct detail::Access;

  explicit Ranks(std::shared_ptr<detail::RanksState> state) : state_{std::move(state)} {}

  std::shared_ptr<detail::RanksState> state_;
};

}  // namespace kjit
