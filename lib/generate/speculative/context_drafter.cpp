#include "generate/speculative/drafter.hpp"

namespace kjit::models {
namespace {

/// The text since the last three tokens last came, or none. A search is far quicker than attention to the
/// same tokens, and needs no index.
std::span<const int> text_since_match(std::span<const int> context) {
  constexpr int size = 3;
  if (context.size() <= size) return {};
  const auto match =
      std::search(context.rbegin() + 1, context.rend(), context.rbegin(), context.rbegin() + size);
  return match == context.rend() ? std::span<const int>{} : context.last(match - context.rbegin());
}

class ContextDrafter final : public Drafter {
 public:
  ContextDrafter() { reads_tokens = true; }

  /// The text is guessed to repeat from here on, through the tokens that the host has not seen yet.
  void propose(const Task& task, int most, std::vector<int>& ids) const override {
    const std::span<const int> period = text_since_match(task.tokens);
    std::size_t next = 0;
    while (next < task.drafts.size() && task.drafts[next] == period[next % period.size()]) ++next;
    if (task.row) ++next;
    for (int i = 0; i < most; ++i) ids.push_back(period[next++ % period.size()]);
  }

  bool is_hopeful(const Task& task) const override { return !text_since_match(task.tokens).empty(); }
};

}  // namespace

std::unique_ptr<Drafter> context_drafter() { return std::make_unique<ContextDrafter>(); }

}  // namespace kjit::models
