#include "kv_cache/prefix_cache.hpp"

#include <algorithm>

namespace kjit::models {

PrefixCache::Key PrefixCache::key_of(Id parent, const Prefix& prefix, int page) {
  Key key{.parent = parent, .scope = std::string{page == 0 ? prefix.scope : ""}};
  std::ranges::copy(prefix.tokens.subspan(std::size_t{page_tokens} * page, page_tokens), key.tokens.begin());
  return key;
}

PrefixCache::Match PrefixCache::find(const Prefix& prefix) const {
  const int groups = static_cast<int>(layout_.groups.size());
  const auto first_seen = [&](int group, int length) {
    return first_seen_page(length, layout_.groups[group].window);
  };
  Match match{.tables = std::vector<PageTable>(groups)};
  std::vector<int> last_lost(groups, -1);
  auto parent = static_cast<Id>(prefix.reach);
  for (int page = 0; page < std::ssize(prefix.tokens) / page_tokens; ++page) {
    const auto found = nodes_.find(key_of(parent, prefix, page));
    if (found == nodes_.end()) break;
    const Node& node = found->second;
    parent = node.id;
    const int length = (page + 1) * page_tokens;
    bool has_keys = true;
    bool has_history = true;
    for (int group = 0; group < groups; ++group) {
      const std::optional<int> place = blocks_.pages(group).find(node.pages[group]);
      match.tables[group].pages.push_back(place.value_or(0));
      if (!place) last_lost[group] = page;
      has_keys &= last_lost[group] < first_seen(group, length);
      has_history &= layout_.groups[group].window > 0 || last_lost[group] < 0;
    }
    if (has_history) match.keys = length;
    if (!has_keys) continue;
    const std::optional<int> slot = blocks_.slots().find(node.slot);
    if (layout_.recurrent && !slot) continue;
    match.length = length;
    match.slot = slot;
  }
  for (int group = 0; group < groups; ++group) {
    match.tables[group].pages.resize(match.length / page_tokens);
    match.tables[group].first_held = first_seen(group, match.length);
    std::fill_n(match.tables[group].pages.begin(), match.tables[group].first_held, 0);  // not the host's
  }
  return match;
}

void PrefixCache::add(SequenceId sequence, const Prefix& prefix, int first_page, std::optional<int> slot) {
  const std::vector<PageTable>& tables = blocks_.tables(sequence);
  const auto pages = static_cast<int>(prefix.tokens.size() / page_tokens);
  auto parent = static_cast<Id>(prefix.reach);
  for (int page = 0; page < pages; ++page) {
    const auto [place, is_new] = nodes_.try_emplace(key_of(parent, prefix, page));
    Node& node = place->second;
    if (is_new) node = {++latest_id_, std::vector<KeptPage>(tables.size())};
    parent = node.id;
    for (int group = 0; page >= first_page && group < std::ssize(tables); ++group)
      node.pages[group] = blocks_.pages(group).keep(tables[group].pages[page]);
    if (slot && page == pages - 1) node.slot = blocks_.slots().keep(*slot);
  }
  if (nodes_.size() > 2 * pruned_size_) prune();
}

void PrefixCache::forget(const Prefix& prefix, int first_page) {
  auto parent = static_cast<Id>(prefix.reach);
  for (int page = 0; page < std::ssize(prefix.tokens) / page_tokens; ++page) {
    const auto found = nodes_.find(key_of(parent, prefix, page));
    if (found == nodes_.end()) return;
    parent = found->second.id;
    if (page >= first_page) nodes_.erase(found);
  }
}

bool PrefixCache::is_useful(const Node& node) const {
  for (int group = 0; group < std::ssize(node.pages); ++group) {
    if (blocks_.pages(group).find(node.pages[group])) return true;
  }
  const auto child = nodes_.lower_bound({node.id});
  return blocks_.slots().find(node.slot) || (child != nodes_.end() && child->first.parent == node.id);
}

/// From the back, where children come before their parents.
void PrefixCache::prune() {
  for (auto place = nodes_.end(); place != nodes_.begin();) {
    if (--place; !is_useful(place->second)) place = nodes_.erase(place);
  }
  pruned_size_ = nodes_.size();
}

}  // namespace kjit::models
