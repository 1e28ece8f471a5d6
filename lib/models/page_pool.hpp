#pragma once

#include <vector>

namespace kjit::models {

/// Counts the sequences that hold each page of a group.
class PagePool {
 public:
  explicit PagePool(int pages) : free_count_{pages} {}

  int free_count() const { return free_count_; }
  int holders(int page) const { return holders_[page]; }

  /// The caller has made sure that there is one.
  int take() {
    if (returned_.empty()) {
      returned_.push_back(static_cast<int>(holders_.size()));
      holders_.push_back(0);
    }
    const int page = returned_.back();
    returned_.pop_back();
    --free_count_;
    share(page);
    return page;
  }

  void share(int page) { ++holders_[page]; }

  void release(int page) {
    if (--holders_[page] > 0) return;
    returned_.push_back(page);
    ++free_count_;
  }

 private:
  int free_count_;
  std::vector<int> holders_;  // of the pages that have ever been taken
  std::vector<int> returned_;
};

}  // namespace kjit::models
