#include "model/tensor_parallel/nccl_link.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "model/arena.hpp"
#include "ops/spec_checks.hpp"
#include "runtime/resource.hpp"

namespace kjit {

NcclId NcclId::make() {
  NcclId id;
  if (const nccl::Result result = nccl::api().GetUniqueId(&id); result != nccl::success)
    fail<Error>("NCCL made no id: {}", nccl::api().GetErrorString(result));
  return id;
}

namespace models {

std::chrono::seconds rank_patience() {
  constexpr const char* name = "KJIT_RANK_TIMEOUT";
  const std::int64_t seconds = blaming(name, [] { return parse_count(environment(name).value_or("300")); });
  ops::require_range(name, seconds, 1, 1 << 20);
  return std::chrono::seconds{seconds};
}

NcclLink::NcclLink(const Context& context, int rank, int count, const NcclId& id) : context_{context} {
  const auto current = state_of(context_).enter();
  nccl::Config config;
  if (!finish(api_.CommInitRankConfig(&communicator_, count, id, rank, &config))) {
    if (communicator_ != nullptr) api_.CommAbort(communicator_);
    require_sound();
  }
  watchdog_ = std::jthread{[this](const std::stop_token& stop) { keep_watch(stop); }};
}

NcclLink::~NcclLink() {
  watchdog_ = {};
  if (communicator_ == nullptr) return;
  const auto current = state_of(context_).enter();
  const bool quiet = failure().empty() && finish(api_.CommFinalize(communicator_));
  (quiet ? api_.CommDestroy : api_.CommAbort)(communicator_);
}

nccl::Result NcclLink::state() const {
  nccl::Result state = nccl::success;
  const nccl::Result asking = api_.CommGetAsyncError(communicator_, &state);
  return asking == nccl::success ? state : asking;
}

/// No other call may be made, of NCCL or on the stream, until one that is in progress has ended.
bool NcclLink::finish(nccl::Result result) {
  const Clock::time_point deadline = Clock::now() + patience_;
  if (result == nccl::success) result = state();
  for (; result == nccl::in_progress && Clock::now() < deadline; result = state()) std::this_thread::yield();
  if (result == nccl::in_progress) {
    note_failure(fmt::format("another rank has not answered for {} s", patience_.count()));
  } else if (result != nccl::success) {
    note_failure(api_.GetErrorString(result));
  }
  return result == nccl::success;
}

void NcclLink::sum(const TensorView& values, const Stream& stream) {
  state_of(context_).require_same(*state_of(stream).context, "NCCL communicator");
  const nccl::Type type = values.dtype == DType::bf16  ? nccl::bfloat16
                          : values.dtype == DType::f32 ? nccl::float32
                                                       : nccl::int32;
  {
    const std::scoped_lock lock{calls_};
    require_sound();
    const auto current = state_of(context_).enter();
    finish(api_.AllReduce(values.data, values.data, values.shape.elements(), type, nccl::sum, communicator_,
                          stream.handle()));
  }
  require_sound();
  if (!state_of(stream).capturing()) watch(stream);
}

void NcclLink::sum_on_host(const TensorView& values) {
  auto buffer = context_.pool().allocate<std::byte>(stream_, bytes_of(values));
  stream_.copy(buffer.data(), values.data, buffer.bytes());
  sum({buffer.data(), values.dtype, context_.device().ordinal, values.shape}, stream_);
  stream_.copy(values.data, buffer.data(), buffer.bytes());
  stream_.synchronize();
  require_sound();
}

void NcclLink::watch(const Stream& stream) {
  watched_.record(stream);  // it may wait for room in the queue, so the watchdog must be free to act
  const std::scoped_lock lock{calls_};
  deadline_ = Clock::now() + patience_;
}

void NcclLink::look_for_trouble() {
  if (!finish(nccl::success) || !deadline_) return;
  if (watched_.reached()) {
    deadline_.reset();
  } else if (Clock::now() > *deadline_) {
    note_failure(fmt::format("a sum has waited {} s for another rank", patience_.count()));
  }
}

/// Aborting waits for the graphs that hold the communicator, so it is done here, and with no lock.
void NcclLink::keep_watch(const std::stop_token& stop) {
  using namespace std::chrono_literals;
  std::condition_variable_any sleeper;
  std::unique_lock lock{calls_};
  while (failure().empty()) {
    if (sleeper.wait_for(lock, stop, 100ms, [&] { return stop.stop_requested(); })) return;
    try {
      if (failure().empty()) look_for_trouble();
    } catch (const Error& error) {
      note_failure(error.what());
    }
  }
  nccl::Communicator* const failed = std::exchange(communicator_, nullptr);
  lock.unlock();
  const auto current = state_of(context_).enter();
  api_.CommAbort(failed);
}

void NcclLink::note_failure(std::string reason) {
  const std::scoped_lock lock{failure_mutex_};
  if (failure_.empty()) failure_ = std::move(reason);
}

std::string NcclLink::failure() const {
  const std::scoped_lock lock{failure_mutex_};
  return failure_;
}

void NcclLink::require_sound() const {
  if (const std::string reason = failure(); !reason.empty())
    fail<Error>("the ranks are cut off, as when one has died: NCCL: {}", reason);
}

}  // namespace models
}  // namespace kjit
