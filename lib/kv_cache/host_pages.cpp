#include "kv_cache/host_pages.hpp"

#include <unistd.h>

#include <unordered_set>

#include "model/arena.hpp"
#include "runtime/resource.hpp"

namespace kjit::models {

std::int64_t host_memory_bytes() { return ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE); }

HostPages::HostPages(const Context& context, const Stream& stream, std::span<const TensorView> tensors,
                     int pages)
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
  memory_ = {context, pages * page_bytes_};
}

void HostPages::move(std::span<const PageCopy> moves) const {
  const auto after = [&](const Stream& first, const Stream& second) {
    done_.record(first);
    second.wait(done_);
  };
  std::unordered_set<int> used;  // by copies to the GPU that the other stream has not waited for
  after(stream_, outward_);
  for (const PageCopy& move : moves) {
    if (move.from >= first_page_) {
      copy(move, stream_);
      used.insert({move.from, move.to});
      continue;
    }
    if (used.contains(move.from) || used.contains(move.to)) {
      after(stream_, outward_);
      used.clear();
    }
    copy(move, outward_);
    after(outward_, stream_);
  }
}

void HostPages::copy(const PageCopy& move, const Stream& stream) const {
  const auto [on_gpu, on_host] = std::minmax(move.from, move.to);
  std::byte* host = memory_.data() + (on_host - first_page_) * page_bytes_;
  for (const Run& run : runs_) {
    std::pair from{run.data + on_gpu * run.bytes, run.pitch};
    std::pair to{std::exchange(host, host + run.count * run.bytes), run.bytes};
    if (move.from == on_host) std::swap(from, to);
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
