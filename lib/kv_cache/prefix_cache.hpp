// Finds pages and recurrent states that were computed for the same tokens. It holds none of them: the pools
// give them to others when they must, and it notices.
#pragma once

#include <array>
#include <map>

#include "kv_cache/block_manager.hpp"

namespace kjit::models {

class PrefixCache {
 public:
  PrefixCache(BlockManager& blocks, const CacheLayout& layout) : blocks_{blocks}, layout_{layout} {}

  /// Tokens are shared only within a scope and a reach.
  struct Prefix {
    std::span<const int> tokens;
    std::string_view scope;
    Reach reach;
  };

  /// Lengths are whole pages.
  struct Match {
    int length = 0;  // that a sequence can go on from
    std::vector<PageTable> tables;
    std::optional<int> slot{};
    int keys = 0;  // the length that it could go on from, had a state and the windows been kept there
  };

  Match find(const Prefix& prefix) const;

  /// Keeps a sequence's pages from `first_page` on, for tokens that fill them, and any state after those.
  void add(SequenceId sequence, const Prefix& prefix, int first_page, std::optional<int> slot);

  /// Nothing from that page on is found again.
  void forget(const Prefix& prefix, int first_page);

  void clear() { nodes_.clear(); }
  std::size_t size() const { return nodes_.size(); }

 private:
  using Id = std::uint64_t;

  /// A page's tokens, under all that come before them.
  struct Key {
    auto operator<=>(const Key&) const = default;

    Id parent;
    std::array<int, page_tokens> tokens{};
    std::string scope{};  // of a first page
  };

  struct Node {
    Id id;  // more than its parent's
    std::vector<KeptPage> pages;
    KeptPage slot{};
  };

  static Key key_of(Id parent, const Prefix& prefix, int page);
  bool is_useful(const Node& node) const;
  void prune();

  BlockManager& blocks_;
  const CacheLayout& layout_;
  std::map<Key, Node> nodes_;
  Id latest_id_ = static_cast<Id>(Reach::far);  // each reach is a root
  std::size_t pruned_size_ = 0;
};

}  // namespace kjit::models
