#include "models/drafts/context_drafter.hpp"

namespace kjit::models {
namespace {

/// Keys may clash in a vocabulary of millions, which only spoils a guess.
std::uint64_t key_of(std::uint64_t first, std::uint64_t second, std::uint64_t third) {
  return first << 42U ^ second << 21U ^ third;
}

}  // namespace

std::optional<std::size_t> ContextDrafter::find(std::span<const int> context, int first, int second,
                                                int third) {
  for (; indexed_ < context.size(); ++indexed_)
    followers_[key_of(context[indexed_ - 3], context[indexed_ - 2], context[indexed_ - 1])] = indexed_;
  const auto found = followers_.find(key_of(first, second, third));
  return found != followers_.end() ? std::optional{found->second} : std::nullopt;
}

bool ContextDrafter::is_hopeful(std::span<const int> context) {
  return context.size() >= 3 && find(context, context.end()[-3], context.end()[-2], context.back());
}

std::vector<int> ContextDrafter::propose(std::span<const int> context, int next, int most,
                                         const ops::Draw& /*how*/) {
  const auto first =
      context.size() >= 2 ? find(context, context.end()[-2], context.back(), next) : std::nullopt;
  if (!first) return {};
  // Past the context's end, the text goes on as it is guessed to, and so repeats.
  const std::size_t period = context.size() + 1 - *first;
  std::vector<int> drafts(most);
  for (std::size_t i = 0; i < drafts.size(); ++i)
    drafts[i] = i % period == period - 1 ? next : context[*first + i % period];
  return drafts;
}

}  // namespace kjit::models
