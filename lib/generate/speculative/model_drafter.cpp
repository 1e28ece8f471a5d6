// A draft model takes every token that the target does, under the same numbers of pages and slots. So prefix
// caching, preemption and taking tokens back need nothing more for it.

#include "generate/sampler.hpp"
#include "generate/speculative/drafter.hpp"

namespace kjit::models {
namespace {

/// Roughly, on an H100: reading the weights, and each layer's exchanges.
double step_microseconds(const ModelConfig& config) {
  const std::int64_t bytes = config.projection_bytes() + config.head.weight->bytes();
  return static_cast<double>(bytes) / 3.2e6 + 7.0 * static_cast<double>(config.layers.size());
}

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(Runner& own, const ModelConfig& target, const CacheLayout& layout,
               std::optional<DecoderEngine> engine)
      : own_{own},
        layout_{layout},
        engine_{engine},
        sampler_{BatchSampler::of(own, layout, std::min(config_.vocabulary, target.vocabulary))} {
    draft_cost = step_microseconds(config_) / step_microseconds(target);
  }

  void propose(const Task& /*task*/, int most, std::vector<int>& ids) const override {
    ids.resize(ids.size() + most);
  }

  void run(StepPlan& step) override {
    made_ = 0;
    auto part = step.parts.begin();
    for (const Pass& pass : step.passes) {
      Pass plain{.copies = pass.copies, .reach = pass.reach, .slot_copies = pass.slot_copies};
      std::vector<Guess> guesses;
      for (const Piece& piece : pass.pieces) {
        part->drafts() > 0 ? guesses.push_back({&piece, &*part}) : plain.pieces.push_back(piece);
        ++part;
      }
      compute(std::move(plain), engine_);
      if (!guesses.empty()) draft(std::move(guesses), pass.reach);
    }
  }

  void follow(const Pass& pass) override {
    compute({pass.pieces, pass.copies, pass.reach}, pass.tokens == 1 ? engine_ : DecoderEngine::composed);
  }

 private:
  struct Guess {
    const Piece* piece;
    StepPlan::Part* part;
  };

  bool is_hopeful(const Task& task) const override {
    return task.length() + layout_.drafts <= config_.max_positions;
  }

  /// Single tokens get logits, which makes them a usual step of decoding.
  ConstTensorView compute(Pass pass, std::optional<DecoderEngine> engine) {
    pass.reach = std::min(pass.reach, config_.reach_of(layout_.max_context));
    int rows = 0;
    for (Piece& piece : pass.pieces) {
      pass.tokens += piece.count;
      piece.wanted = piece.count == 1 ? 1 : 0;
      piece.first_row = std::exchange(rows, rows + piece.wanted);
    }
    const ConstTensorView logits = own_.buffers->begin_batch(rows);
    own_.run(pass, engine);
    return logits;
  }

  /// A pass for each draft, and one that takes the last.
  void draft(std::vector<Guess> guesses, Reach reach) {
    std::ranges::stable_sort(guesses, std::greater{}, [](const Guess& guess) { return guess.piece->count; });
    std::vector<BatchSampler::Row> rows;
    rows.reserve(guesses.size());
    for (const auto& [piece, part] : guesses)
      rows.push_back({part->task.get(), piece->position + 1, piece->shift});
    sampler_->prepare_drafts(rows);
    for (int i = 0; i < guesses[0].piece->count; ++i) {
      Pass pass{.reach = reach};
      const int first = made_;
      for (const auto& [whole, part] : guesses) {
        if (i >= whole->count) break;
        Piece& piece = pass.pieces.emplace_back(*whole);
        piece.position += i;
        piece.tokens += i;
        piece.count = 1;
        if (i > 0) piece.slot = *whole->slot_after(i - 1);
        piece.first_snapshot = whole->slot_after(i);
        if (i < part->drafts()) part->ids[i + 1] = layout_.drawn_id(device::Drawn::draft, made_++);
      }
      const ConstTensorView logits = compute(std::move(pass), engine_);
      sampler_->draw_drafts(logits.slice(0, 0, made_ - first), first, i);
    }
  }

  Runner& own_;
  const ModelConfig& config_ = own_.model->config;
  const CacheLayout& layout_;
  const std::optional<DecoderEngine> engine_;
  const std::unique_ptr<BatchSampler> sampler_;
  int made_ = 0;  // in this step
};

}  // namespace

std::unique_ptr<Drafter> model_drafter(Runner& own, const ModelConfig& target, const CacheLayout& layout,
                                       std::optional<DecoderEngine> engine) {
  return std::make_unique<ModelDrafter>(own, target, layout, engine);
}

}  // namespace kjit::models
