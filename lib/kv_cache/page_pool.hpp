#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace kjit::models {

/// A page's contents, which last until the page is taken for others.
struct KeptPage {
  int page = -1;
  std::uint64_t use = 0;
};

/// Counts the sequences that hold each page of a group. A page that none holds is free, even if it is kept;
/// those are taken last, in the order in which they were let go.
class PagePool {
 public:
  explicit PagePool(int pages) : capacity_{pages}, free_count_{pages} {}

  int free_count() const { return free_count_; }
  int holders(int page) const { return pages_[page].holders; }

  /// The caller has made sure that there is one.
  int take() {
    if ((free_.empty() || pages_[free_.front()].kept) && std::ssize(pages_) < capacity_) {
      free_.push_front(static_cast<int>(pages_.size()));
      pages_.push_back({.place = free_.begin()});
    }
    const int page = free_.front();
    pages_[page].kept = false;
    ++pages_[page].uses;
    share(page);
    return page;
  }

  /// One that is held, or that it still `has`.
  void share(int page) {
    if (pages_[page].holders++ > 0) return;
    free_.erase(pages_[page].place);
    --free_count_;
  }

  void release(int page) {
    if (--pages_[page].holders > 0) return;
    pages_[page].place = free_.insert(pages_[page].kept ? free_.end() : free_.begin(), page);
    ++free_count_;
  }

  /// One that is held, and will not be written again.
  KeptPage keep(int page) {
    pages_[page].kept = true;
    return {page, pages_[page].uses};
  }

  bool has(const KeptPage& kept) const { return kept.page >= 0 && pages_[kept.page].uses == kept.use; }

 private:
  struct Page {
    int holders = 0;
    bool kept = false;
    std::uint64_t uses = 0;
    std::list<int>::iterator place;  // while it is free
  };

  int capacity_;
  int free_count_;
  std::vector<Page> pages_;  // that have ever been taken
  std::list<int> free_;
};

}  // namespace kjit::models
