#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <list>
#include <vector>

namespace kjit::models {

/// A page's contents, which last until the page is taken for others.
struct KeptPage {
  int page = -1;
  std::uint64_t use = 0;
};

/// Counts the sequences that hold each page of a group. A page that none holds is free, even if it is kept.
/// Those are taken last, in the order in which they were let go, but for the ones that a window only passed.
class PagePool {
 public:
  explicit PagePool(int pages) : capacity_{pages}, free_count_{pages} {}

  int free_count() const { return free_count_; }
  int holders(int page) const { return pages_[page].holders; }

  /// The caller has made sure that there is one.
  int take() {
    if (free_[empty].empty() && std::ssize(pages_) < capacity_) {
      free_[empty].push_front(static_cast<int>(pages_.size()));
      pages_.push_back({.place = free_[empty].begin()});
    }
    const int page = std::ranges::find(free_, false, &std::list<int>::empty)->front();
    share(page);
    pages_[page].worth = empty;
    ++pages_[page].uses;
    return page;
  }

  /// One that is held, or that it still `has`.
  void share(int page) {
    if (pages_[page].holders++ > 0) return;
    free_[pages_[page].worth].erase(pages_[page].place);
    --free_count_;
  }

  /// `is_passed` says that no later request is likely to go on from near it.
  void release(int page, bool is_passed = false) {
    Page& own = pages_[page];
    if (own.worth == passed && !is_passed) own.worth = wanted;
    if (--own.holders > 0) return;
    std::list<int>& list = free_[own.worth];
    own.place = list.insert(own.worth == empty ? list.begin() : list.end(), page);
    ++free_count_;
  }

  /// One that is held, and will not be written again.
  KeptPage keep(int page) {
    pages_[page].worth = std::max(pages_[page].worth, passed);
    return {page, pages_[page].uses};
  }

  bool has(const KeptPage& kept) const { return kept.page >= 0 && pages_[kept.page].uses == kept.use; }

 private:
  enum Worth : std::uint8_t { empty, passed, wanted };

  struct Page {
    int holders = 0;
    Worth worth = empty;
    std::uint64_t uses = 0;
    std::list<int>::iterator place;  // while it is free
  };

  int capacity_;
  int free_count_;
  std::vector<Page> pages_;             // that have ever been taken
  std::array<std::list<int>, 3> free_;  // by their worth
};

}  // namespace kjit::models
