#pragma once

#include <kjit/kjit.hpp>

#include "kv_cache/layout.hpp"
#include "kv_cache/pass.hpp"

namespace kjit::models {

std::int64_t host_memory_bytes();

/// Copies a group's pages, on the GPU or to and from its own in pinned memory. Each of those has all its
/// layers end to end.
class PageCopier {
 public:
  /// Each of `tensors` has a first axis of the GPU's pages.
  PageCopier(const Context& context, const Stream& stream, std::span<const TensorView> tensors,
             int host_pages);
  PageCopier(const PageCopier&) = delete;
  PageCopier& operator=(const PageCopier&) = delete;
  ~PageCopier();

  /// Queues these as if in order, though the two directions overlap.
  void move(std::span<const PageCopy> moves) const;

  /// The stream waits for the copies that were made ahead.
  void settle() const;

 private:
  /// Tensors of one size at even distances, which one copy takes.
  struct Run {
    std::byte* data;
    std::size_t bytes;  // of a page in each
    std::size_t pitch;
    std::size_t count;
  };

  void follow(const Stream& first, const Stream& second) const;
  void copy(const PageCopy& move, const Stream& stream) const;

  const Context& context_;
  const Stream& stream_;
  Stream outward_{context_};
  mutable Event done_{context_};
  mutable bool is_ahead_ = false;
  int first_page_;  // of the host's
  std::vector<Run> runs_;
  std::size_t page_bytes_ = 0;
  mutable PinnedBuffer<std::byte> memory_;
};

}  // namespace kjit::models
