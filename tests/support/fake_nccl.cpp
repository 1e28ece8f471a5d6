#include "support/fake_nccl.hpp"

#include <set>

#include "driver/api.hpp"

#if __has_include(<nccl.h>) && __has_include(<cuda_runtime.h>)
#include <nccl.h>
static_assert(sizeof(ncclUniqueId) == sizeof(kjit::NcclId) && +ncclInProgress == kjit::nccl::in_progress);
static_assert(+ncclInt32 == kjit::nccl::int32 && +ncclFloat32 == kjit::nccl::float32);
static_assert(+ncclBfloat16 == kjit::nccl::bfloat16 && +ncclSum == kjit::nccl::sum);
static_assert(offsetof(ncclConfig_t, blocking) == offsetof(kjit::nccl::Config, blocking));
#endif

namespace kjit::test {
namespace {

using nccl::Communicator;
using nccl::Result;

FakeNccl* fake = nullptr;

void rule(bool kept, const char* text) {
  const std::scoped_lock lock{fake->mutex};
  if (!kept) fake->broken.emplace_back(text);
}

Result enter(Communicator* self, const auto& body) {
  rule(!self->entered.exchange(true), "one thread at a time uses a communicator");
  rule(self->stage < Communicator::destroyed, "a communicator is not used after its end");
  const Result result = body();
  self->entered = false;
  return result;
}

Result start(Communicator* self) {
  rule(self->polls_left.exchange(2) <= 0, "a call that is in progress ends before the next");
  rule(self->stage == Communicator::open, "nothing follows ncclCommFinalize but its end");
  return nccl::in_progress;
}

Result init(Communicator** made, int count, NcclId id, int rank, nccl::Config* config) {
  CUcontext current = nullptr;
  driver::api().CtxGetCurrent(&current);
  rule(current != nullptr, "a rank's device is current when it joins");
  rule(config->magic == 0xcafebeef && config->blocking == 0,
       "only a nonblocking communicator may be aborted");
  {
    const std::scoped_lock lock{fake->mutex};
    *made = &fake->communicators.emplace_back(rank, count, id);
  }
  return start(*made);
}

Result poll(Communicator* self, Result* state) {
  constexpr auto remote_error = static_cast<Result>(6);
  return enter(self, [&] {
    if (!fake->stalls && self->polls_left > 0) --self->polls_left;
    *state = fake->peer_is_lost ? remote_error : self->polls_left > 0 ? nccl::in_progress : nccl::success;
    return nccl::success;
  });
}

Result all_reduce(const void* from, void* to, std::size_t count, nccl::Type type, nccl::Operation /*sum*/,
                  Communicator* self, CUstream stream) {
  return enter(self, [&] {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    driver::api().StreamIsCapturing(stream, &capture);
    rule(from == to && to != nullptr, "in place means the same buffer");
    self->calls.push_back({count, type, capture != CU_STREAM_CAPTURE_STATUS_NONE});
    return start(self);
  });
}

Result finalize(Communicator* self) {
  return enter(self, [&] {
    const Result result = start(self);
    self->stage = Communicator::finalized;
    return result;
  });
}

template <Communicator::Stage End>
Result end(Communicator* self) {
  return enter(self, [&] {
    rule(End == Communicator::aborted || (self->stage == Communicator::finalized && self->polls_left == 0),
         "ncclCommFinalize has ended before ncclCommDestroy");
    self->stage = End;
    return nccl::success;
  });
}

constexpr nccl::Api table{[](NcclId* id) {
                            id->bytes.fill(7);
                            return nccl::success;
                          },
                          init,
                          poll,
                          all_reduce,
                          finalize,
                          end<Communicator::destroyed>,
                          end<Communicator::aborted>,
                          [](Result /*result*/) { return "remote process exited"; }};

}  // namespace

FakeNccl::FakeNccl() {
  fake = this;
  nccl::substitute(&table);
}

FakeNccl::~FakeNccl() { nccl::substitute(nullptr); }

std::vector<std::string> FakeNccl::broken_rules() const {
  std::set<int> ranks;
  for (const Communicator& each : communicators) {
    const Communicator& first = communicators[0];
    rule(each.id.bytes == first.id.bytes && each.count == first.count, "all ranks give one id and count");
    rule(ranks.insert(each.rank).second, "each rank joins once");
    rule(each.calls == first.calls,
         "all ranks sum the same counts and types in one order, captured or not alike");
    rule(each.stage >= Communicator::destroyed, "every communicator is destroyed or aborted");
  }
  return broken;
}

}  // namespace kjit::test
