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
  if (pages_[page].worth == wanted && host_) keep_on_host(page, false);
  clear(page);
  return page;
}

bool PagePool::keep_on_host(int page, bool ahead) {
  const std::optional<int> known = host_->find(pages_[page].contents);
  if (!known && host_->free_count_ == 0) return false;
  const int place = known ? *known : host_->take();
  known ? host_->share(place) : host_->name(place, pages_[page].contents);
  host_->release(place);  // as the most recently used
  if (!known) moves_.push_back({page, capacity_ + place, ahead});
  return !known;
}

int PagePool::duplicate(int page) {
  const int place = take();
  moves_.push_back({page, place});
  return place;
}

void PagePool::write_ahead(int reserve, int most, bool held_too) {
  if (!host_) return;
  // What both have is room that the host has not for others.
  int left = std::min(reserve, host_->capacity_ / 4) - (free_count_ - static_cast<int>(free_[wanted].size()));
  const auto write = [&](int page) {
    --left;
    most -= keep_on_host(page, true) ? 1 : 0;
  };
  for (auto page = free_[wanted].begin(); page != free_[wanted].end() && left > 0 && most > 0; ++page)
    write(*page);
  for (int page = 0; held_too && page < std::ssize(pages_) && left > 0 && most > 0; ++page) {
    if (pages_[page].holders > 0 && pages_[page].worth != empty) write(page);
  }
}

void PagePool::share(int page) {
  if (is_on_host(page)) return host_->share(page - capacity_);
  if (pages_[page].holders++ > 0) return;
  free_[pages_[page].worth].erase(pages_[page].place);
  --free_count_;
}

void PagePool::release(int page, bool is_passed) {
  if (is_on_host(page)) return host_->release(page - capacity_, is_passed);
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
  Page& copy = host_->pages_[page - capacity_];
  name(place, copy.contents);
  copy.worth = passed;
  moves_.push_back({page, place});
  return place;
}

void PagePool::name(int page, KeptPage contents) {
  pages_[page].worth = passed;
  kept_.emplace(pages_[page].contents = contents, page);
}

void PagePool::clear(int page) {
  pages_[page].worth = empty;
  kept_.erase(pages_[page].contents);
  pages_[page].contents = KeptPage::none;
}

}  // namespace kjit::models
