#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace kjit::models {

/// Names a page's contents, wherever they are.
enum class KeptPage : std::uint64_t { none };

/// Counts the sequences that hold each page of a group. A page that none holds is free, even if it is kept.
/// Those are taken last, in the order in which they were let go, but for the ones that a window only passed.
///
/// Kept contents then move to any pages of host memory, whose numbers follow the GPU's.
class PagePool {
 public:
  explicit PagePool(int pages, int host_pages = 0);

  int free_count() const { return free_count_; }
  int holders(int page) const { return pages_[page].holders; }
  bool is_on_host(int page) const { return page >= capacity_; }

  /// The caller has made sure that there is one.
  int take();

  /// One that is held, or that `find` gave.
  void share(int page);

  /// `is_passed` says that no later request is likely to go on from near it.
  void release(int page, bool is_passed = false);

  /// One that is held, and will not be written again.
  KeptPage keep(int page);
  std::optional<int> find(KeptPage kept) const;

  /// Takes a page for the contents of a held one of the host's. If that is released as passed, it is the
  /// first to go, and until then spares a copy the other way.
  int bring_back(int page);

  /// Takes a page for a copy of a held one.
  int duplicate(int page);

  /// Copies up to `most` kept pages to the host, so that `reserve` can be taken with no copy. Held ones count
  /// if `held_too`. It comes last in a step.
  void write_ahead(int reserve, int most, bool held_too);

  struct Move {
    int from;
    int to;
    bool ahead = false;
  };

  /// The copies that are due, in their order.
  std::vector<Move> take_moves() { return std::exchange(moves_, {}); }

 private:
  enum Worth : std::uint8_t { empty, passed, wanted };

  struct Page {
    int holders = 0;
    Worth worth = empty;
    KeptPage contents{};
    std::list<int>::iterator place;  // while it is free
  };

  // Of a held page.
  void name(int page, KeptPage contents);
  void clear(int page);

  /// Says whether that takes a copy.
  bool keep_on_host(int page, bool ahead);

  int capacity_;
  int free_count_;
  std::vector<Page> pages_;             // that have ever been taken
  std::array<std::list<int>, 3> free_;  // by their worth
  std::unordered_map<KeptPage, int> kept_;
  std::uint64_t names_ = 0;
  std::unique_ptr<PagePool> host_;
  std::vector<Move> moves_;
};

}  // namespace kjit::models
