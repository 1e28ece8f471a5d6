#pragma once

#include <kjit/kjit.hpp>

#include "kv_cache/layout.hpp"
#include "kv_cache/pass.hpp"

namespace kjit::models {

std::int64_t host_memory_bytes();

/// A group's pages in pinned memory, each with all its layers end to end.
class HostPages {
 public:
  /// Each of `tensors` has a first axis of the GPU's pages.
  HostPages(const Context& context, const Stream& stream, std::span<const TensorView> tensors, int pages);

  /// Queues these, of which one side is the host's. The two directions overlap.
  void move(std::span<const PageCopy> moves) const;

 private:
  /// Tensors of one size at even distances, which one copy takes.
  struct Run {
    std::byte* data;
    std::size_t bytes;  // of a page in each
    std::size_t pitch;
    std::size_t count;
  };

  void copy(const PageCopy& move, const Stream& stream) const;

  const Context& context_;
  const Stream& stream_;
  Stream outward_{context_};
  mutable Event done_{context_};
  int first_page_;
  std::vector<Run> runs_;
  std::size_t page_bytes_ = 0;
  mutable PinnedBuffer<std::byte> memory_;
};

}  // namespace kjit::models
