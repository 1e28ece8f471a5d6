#include <algorithm>
#include <cstring>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "model/arena.hpp"
#include "model/tensor_parallel/nccl_link.hpp"
#include "model/tensor_parallel/ranks_state.hpp"
#include "ops/spec_checks.hpp"

namespace kjit {

using detail::RanksState;

Ranks::Ranks(int rank, int count, Sum sum) {
  if (!sum) fail("sum: expected a function");
  state_ = std::make_shared<RanksState>(rank, count, std::move(sum));
}

Ranks Ranks::nccl(const Context& context, int rank, int count, const NcclId& id, Sum on_host) {
  auto state = std::make_shared<RanksState>(rank, count, std::move(on_host));
  state->nccl = std::make_unique<models::NcclLink>(context, rank, count, id);
  return Ranks{std::move(state)};
}

int Ranks::rank() const noexcept { return state_->rank; }
int Ranks::count() const noexcept { return state_->count; }

RanksState::RanksState(int its_rank, int its_count, Ranks::Sum function)
    : rank{its_rank}, count{its_count}, function_{std::move(function)} {
  ops::require_range("count", count, 1, 1024);
  ops::require_range("rank", rank, 0, count - 1);
}

RanksState::~RanksState() = default;

void RanksState::sum(const TensorView& values, const Stream* stream) {
  require_sound();
  if (values.shape.elements() == 0) return;
  try {
    if (nccl && stream != nullptr) return nccl->sum(values, *stream);
    function_ ? function_(values, stream) : nccl->sum_on_host(values);
  } catch (...) {
    abandon();
    throw;
  }
}

void RanksState::sum(std::span<int> values) {
  sum({values.data(), DType::i32, host_device, {values.size()}}, nullptr);
}

void RanksState::copy_first(const TensorView& values, const Stream* stream) {
  if (rank != 0 && stream != nullptr) stream->fill(values.data, std::byte{0}, models::bytes_of(values));
  if (rank != 0 && stream == nullptr)
    std::fill_n(static_cast<std::byte*>(values.data), models::bytes_of(values), std::byte{0});
  sum(values, stream);
}

std::vector<int> RanksState::from_first(std::vector<int> values) {
  if (rank != 0) values.clear();
  int size = static_cast<int>(values.size());
  sum({&size, 1});
  values.resize(size);
  sum(values);
  return values;
}

std::vector<std::int64_t> RanksState::gather(std::int64_t own) {
  std::vector<std::int64_t> all(count);
  all[rank] = own;
  std::vector<int> halves(2 * all.size());
  std::memcpy(halves.data(), all.data(), sizeof own * all.size());
  sum(halves);
  std::memcpy(all.data(), halves.data(), sizeof own * all.size());
  return all;
}

void RanksState::require_same(std::initializer_list<models::Claim> claims) {
  for (const auto& [name, text] : claims) {
    const auto hashes = gather(std::stoll(Hasher{}.add(name).add(text).hex().substr(0, 15), nullptr, 16));
    const auto other = std::ranges::find_if(hashes, [&](std::int64_t hash) { return hash != hashes[0]; });
    if (other != hashes.end()) fail("ranks 0 and {} disagree on {}", other - hashes.begin(), name);
  }
}

void RanksState::watch(const Stream& stream) const {
  if (nccl) nccl->watch(stream);
}

void RanksState::require_sound() const {
  if (nccl) nccl->require_sound();
  if (abandoned_) fail<Error>("the ranks are out of step, since an earlier call failed on this one");
}

}  // namespace kjit
