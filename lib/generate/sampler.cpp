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

void BatchSampler::add_draws(Task& task) {
  const std::vector<int>& own = task.generated;
  if (task.mask && !task.has_ended())
    masked_.push_back(
        {&task, static_cast<int>(rows_.size()), own.empty() ? std::nullopt : std::optional{own.back()}});
  for (int i = 0; i <= std::ssize(task.drafts); ++i) {
    for (const auto& [token, value] : task.biases(static_cast<int>(own.size()) + i))
      biases_.push_back({static_cast<int>(rows_.size()), token, static_cast<float>(value)});
    device::SampledRow& row = add({&task, static_cast<int>(task.tokens.size()) + i});
    row.earlier = i;
    row.slot = task.first_snapshot + i;
    if (i < std::ssize(task.drafts)) row.draft = task.drafts[i];
  }
}

void BatchSampler::mask_next_rows(const std::function<void()>& meanwhile) {
  std::vector<std::function<void()>> parallel;
  std::vector<std::function<void()>> serial;
  for (Masked& each : masked_) {
    const int count = static_cast<int>(each.task->generated.size()) + each.known;
    (each.task->parallel_mask ? parallel : serial)
        .emplace_back([&each, count, words = add_mask(each.row + each.known++)] {
          each.task->allow(count, each.latest, words);
        });
  }
  mask_threads_.run(parallel, meanwhile);
  for (const auto& write : serial) write();
}

void BatchSampler::start(const ConstTensorView& logits, const Tasks& tasks,
                         const std::function<void()>& meanwhile) {
  logits_ = logits;
  rows_.clear();
  owners_.clear();
  biases_.clear();
  masked_.clear();
  for (const std::shared_ptr<Task>& task : tasks) {
    for (int position = task->scored - task->scoring; position < task->scored; ++position) {
      owners_.push_back(task.get());
      rows_.push_back({.repetition_penalty = 1, .forced = task->tokens[position + 1]});
    }
    if (task->row || task->scoring == 0) add_draws(*task);
  }
  prepare(true);
  mask_next_rows(meanwhile);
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
    std::erase_if(masked_, [&](const Masked& each) {
      return verdicts.accepted[each.row] < each.known || each.task->has_ended() ||
             each.known == each.task->tokens_left();
    });
    for (Masked& each : masked_) each.latest = verdicts.tokens[each.row + each.known - 1];
    std::erase_if(masked_, [](const Masked& each) { return each.task->is_end(*each.latest); });
    if (masked_.empty()) return verdicts;
    mask_next_rows([] {});
  }
}

void BatchSampler::prepare_drafts(std::span<const Row> rows) {
  rows_.clear();
  owners_.clear();
  biases_.clear();
  for (const Row& row : rows) add(row);
  prepare(false);
}

ConstTensorView BatchSampler::draw_drafts(const ConstTensorView& logits, int first, int later) {
  const TensorView tokens = place_of(device::Drawn::draft, first, logits.shape[0]);
  sample(logits.slice(1, 0, vocabulary_), tokens, later);
  return tokens;
}

}  // namespace kjit::models
