#include "generate/sampler.hpp"

namespace kjit::models {

std::unique_ptr<BatchSampler> BatchSampler::of(const Runner& runner, const CacheLayout& layout,
                                               int vocabulary, bool only_drafts) {
  return runner.gpu != nullptr ? gpu_sampler(runner, layout, vocabulary, only_drafts)
                               : reference_sampler(runner, vocabulary);
}

device::SampledRow& BatchSampler::add(const Row& row) {
  const ops::Draw& how = row.task->draw;
  const auto [repetition, presence, frequency] = row.task->penalties;
  owners_.push_back(row.task);
  return rows_.emplace_back(device::SampledRow{how.seed, row.position, how.top_k,
                                               static_cast<float>(how.temperature), how.top_p, how.min_p,
                                               repetition, presence, frequency, row.shift});
}

TensorView BatchSampler::place_of(device::Drawn what, int first, std::int64_t count) const {
  return {drawn() + static_cast<int>(what) * pitch() + first, DType::i32, drawn_.device, {count}};
}

void BatchSampler::start(const ConstTensorView& logits, const Tasks& tasks) {
  logits_ = logits;
  rows_.clear();
  owners_.clear();
  masked_.clear();
  for (const std::shared_ptr<Task>& task : tasks) {
    if (task->mask && !task->has_ended()) masked_.push_back({task.get(), static_cast<int>(rows_.size())});
    for (int i = 0; i <= std::ssize(task->drafts); ++i) {
      device::SampledRow& row = add({task.get(), static_cast<int>(task->tokens.size()) + i});
      row.earlier = i;
      row.slot = task->first_snapshot + i;
      if (i < std::ssize(task->drafts)) row.draft = task->drafts[i];
    }
  }
  prepare(true);
  for (const auto& [task, row, known] : masked_) {
    const std::vector<int>& own = task->generated;
    set_mask(row, task->allowed(static_cast<int>(own.size()),
                                own.empty() ? std::nullopt : std::optional{own.back()}, vocabulary_));
  }
  std::erase_if(masked_, [](const Masked& each) { return each.task->drafts.empty(); });
  draw();
}

void BatchSampler::draw() {
  if (!rows_.empty()) sample(logits_, place_of(device::Drawn::token, 0, std::ssize(rows_)), 0);
  verify();
}

Verdicts BatchSampler::wait() {
  for (;; draw()) {
    const std::span<const int> words = report();
    const Verdicts verdicts{words.first(pitch()), words.subspan(pitch())};
    const auto latest_of = [&](const Masked& each) { return verdicts.tokens[each.row + each.known - 1]; };
    std::erase_if(masked_, [&](const Masked& each) {
      const Task& task = *each.task;
      return verdicts.accepted[each.row] < each.known || task.has_ended() || task.is_end(latest_of(each)) ||
             each.known == task.tokens_left();
    });
    if (masked_.empty()) return verdicts;
    for (Masked& each : masked_) {
      const int count = static_cast<int>(each.task->generated.size()) + each.known;
      set_mask(each.row + each.known, each.task->allowed(count, latest_of(each), vocabulary_));
      ++each.known;
    }
  }
}

void BatchSampler::prepare_drafts(std::span<const Row> rows) {
  rows_.clear();
  owners_.clear();
  for (const Row& row : rows) add(row);
  prepare(false);
}

ConstTensorView BatchSampler::draw_drafts(const ConstTensorView& logits, int first, int later) {
  const TensorView tokens = place_of(device::Drawn::draft, first, logits.shape[0]);
  sample(logits.slice(1, 0, vocabulary_), tokens, later);
  return tokens;
}

}  // namespace kjit::models
