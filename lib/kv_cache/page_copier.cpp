#include "kv_cache/page_copier.hpp"

#include <unistd.h>

#include <algorithm>
#include <unordered_set>

#include "core/log.hpp"
#include "model/arena.hpp"
#include "runtime/resource.hpp"

namespace kjit::models {

std::int64_t host_memory_bytes() { return ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE); }

PageCopier::PageCopier(const Context& context, const Stream& stream, std::span<const TensorView> tensors,
                       int host_pages)
    : context_{context}, stream_{stream}, first_page_{static_cast<int>(tensors[0].shape[0])} {
  constexpr std::size_t most_pitch = INT32_MAX;  // the driver's
  for (const TensorView& tensor : tensors) {
    auto* data = static_cast<std::byte*>(tensor.data);
    const std::size_t bytes = bytes_of(tensor) / first_page_;
    page_bytes_ += bytes;
    if (!runs_.empty() && runs_.back().bytes == bytes) {
      Run& run = runs_.back();
      const std::size_t pitch = run.count == 1 ? data - run.data : run.pitch;
      if (pitch <= most_pitch && data == run.data + run.count * pitch) {
        run = {run.data, bytes, pitch, run.count + 1};
        continue;
      }
    }
    runs_.push_back({data, bytes, bytes, 1});
  }
  if (host_pages > 0) memory_ = {context, host_pages * page_bytes_};
}

PageCopier::~PageCopier() {
  try {
    outward_.synchronize();
  } catch (const std::exception& error) {
    log::debug("copies to the host may not have ended: {}", error.what());
  }
}

void PageCopier::follow(const Stream& first, const Stream& second) const {
  done_.record(first);
  second.wait(done_);
}

void PageCopier::settle() const {
  if (std::exchange(is_ahead_, false)) follow(outward_, stream_);
}

void PageCopier::move(std::span<const PageCopy> moves) const {
  std::unordered_set<int> used;  // by copies that the outward stream has not waited for
  if (std::ranges::any_of(moves, [&](const PageCopy& move) { return move.to >= first_page_; }))
    follow(stream_, outward_);
  for (const PageCopy& move : moves) {
    if (move.to < first_page_) {
      copy(move, stream_);
      used.insert({move.from, move.to});
      continue;
    }
    if (used.contains(move.from) || used.contains(move.to)) {
      follow(stream_, outward_);
      used.clear();
    }
    copy(move, outward_);
    is_ahead_ = true;
    if (!move.ahead) settle();
  }
}

void PageCopier::copy(const PageCopy& move, const Stream& stream) const {
  std::size_t offset = 0;  // in a page of the host's
  for (const Run& run : runs_) {
    const auto place_of = [&](int page) {
      return page < first_page_
                 ? std::pair{run.data + page * run.bytes, run.pitch}
                 : std::pair{memory_.data() + (page - first_page_) * page_bytes_ + offset, run.bytes};
    };
    const auto from = place_of(move.from);
    const auto to = place_of(move.to);
    offset += run.count * run.bytes;
    if (run.count == 1) {
      stream.copy(to.first, from.first, run.bytes);
      continue;
    }
    const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                             .srcDevice = driver::to_device_pointer(from.first),
                             .srcPitch = from.second,
                             .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                             .dstDevice = driver::to_device_pointer(to.first),
                             .dstPitch = to.second,
                             .WidthInBytes = run.bytes,
                             .Height = run.count};
    state_of(context_).enter()->Memcpy2DAsync(&rows, stream.handle());
  }
}

}  // namespace kjit::models
