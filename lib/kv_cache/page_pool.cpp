#include "kv_cache/page_pool.hpp"

#include <algorithm>

namespace kjit::models {

PagePool::PagePool(int pages, int host_pages)
    : capacity_{pages},
      free_count_{pages},
      host_{host_pages > 0 ? std::make_unique<PagePool>(host_pages) : nullptr} {}

int PagePool::take() {
  if (free_[empty].empty() && std::ssize(pages_) < capacity_) {
    free_[empty].push_front(static_cast<int>(pages_.size()));
    pages_.push_back({.place = free_[empty].begin()});
  }
  const int page = std::ranges::find(free_, false, &std::list<int>::empty)->front();
  share(page);
  const bool moves = pages_[page].worth == wanted && host_ && host_->free_count_ > 0;
  const KeptPage contents = clear(page);
  if (moves) {
    const int place = host_->take();
    host_->name(place, contents);
    host_->release(place);
    moves_.emplace_back(page, capacity_ + place);
  }
  return page;
}

void PagePool::share(int page) {
  if (is_on_host(page)) return host_->share(page - capacity_);
  if (pages_[page].holders++ > 0) return;
  free_[pages_[page].worth].erase(pages_[page].place);
  --free_count_;
}

void PagePool::release(int page, bool is_passed) {
  if (is_on_host(page)) return host_->release(page - capacity_);
  Page& own = pages_[page];
  if (own.worth == passed && !is_passed) own.worth = wanted;
  if (--own.holders > 0) return;
  std::list<int>& list = free_[own.worth];
  own.place = list.insert(own.worth == empty ? list.begin() : list.end(), page);
  ++free_count_;
}

KeptPage PagePool::keep(int page) {
  if (pages_[page].worth == empty) name(page, KeptPage{++names_});
  return pages_[page].contents;
}

std::optional<int> PagePool::find(KeptPage kept) const {
  if (const auto found = kept_.find(kept); found != kept_.end()) return found->second;
  const std::optional<int> place = host_ ? host_->find(kept) : std::nullopt;
  return place ? std::optional{capacity_ + *place} : std::nullopt;
}

int PagePool::bring_back(int page) {
  const int place = take();
  name(place, host_->clear(page - capacity_));
  moves_.emplace_back(page, place);
  return place;
}

void PagePool::name(int page, KeptPage contents) {
  pages_[page].worth = passed;
  kept_.emplace(pages_[page].contents = contents, page);
}

KeptPage PagePool::clear(int page) {
  pages_[page].worth = empty;
  kept_.erase(pages_[page].contents);
  return std::exchange(pages_[page].contents, KeptPage::none);
}

}  // namespace kjit::models
