#include "models/engines/reference_engine.hpp"

#include <unistd.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "driver/api.hpp"
#include "models/engines/reference_steps.hpp"
#include "models/ranks/ranks_state.hpp"

namespace kjit::models {
namespace {

void require_host_room(std::string_view what, std::uint64_t bytes) {
  const auto all = static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  if (bytes <= all) return;
  throw OutOfMemory{CUDA_ERROR_OUT_OF_MEMORY,
                    fmt::format("there is no room for {}: they take {} in f32, and this machine has {}", what,
                                format_bytes(bytes), format_bytes(all))};
}

class ReferenceEngine final : public Engine {
 public:
  ReferenceEngine(const ModelConfig& config, const HostWeights& weights, const CacheLayout& layout)
      : config_{config}, layout_{layout}, steps_{weights} {}

  ConstTensorView begin_batch(int logit_rows) override {
    const Dims shape{logit_rows, config_.vocabulary};
    require_host_room(fmt::format("{} rows of logits", logit_rows), shape.elements() * sizeof(float));
    logits_.resize(shape.elements());
    return {logits_.data(), DType::f32, host_device, shape};
  }

  /// Recurrent state is changed on copies, so that an interrupt leaves it as it was.
  void run(const Pass& pass) override {
    for (const auto& [group, from, to] : pass.copies) {
      for (auto& [step, pages] : pages_) {
        if (layout_.group_of(*step) == group) pages[to] = pages[from];
      }
    }
    Trip trip{pass};
    for (const Piece& piece : pass.pieces) {
      trip.slots.push_back(piece.position == 0 ? Slot{} : slots_[piece.slot]);
      for (int i = 0; i < piece.count; ++i) {
        trip.tokens.push_back({piece, trip.slots.size() - 1, piece.position + i});
        trip.hidden.push_back(steps_.look_up(config_.lookup, piece.tokens[i] - config_.first_token));
      }
    }
    config_.for_each_step([&](const auto& step) { apply(step, trip); });
    store_logits(trip);
    for (std::size_t i = 0; i < pass.pieces.size(); ++i)
      slots_[pass.pieces[i].slot] = std::move(trip.slots[i]);
  }

  void copy_slot(int from, int to) override { slots_[to] = slots_[from]; }

 private:
  using Slot = std::map<const Delta*, Recurrence>;
  using Pages = std::map<int, std::array<Vector, page_tokens>>;

  struct Token {
    const Piece& piece;
    std::size_t piece_index;
    int position;
  };

  /// A pass on its way through the steps.
  struct Trip {
    void add(const Rows& terms) {
      for (std::size_t i = 0; i < hidden.size(); ++i)
        std::ranges::transform(hidden[i], terms[i], hidden[i].begin(), std::plus{});
    }

    const Pass& pass;
    std::vector<Token> tokens;
    std::vector<Slot> slots;
    Rows hidden;
    Rows x;
  };

  void apply(const Norm& step, Trip& trip) const { trip.x = steps_.normalized(step, trip.hidden); }
  void apply(const PostNorm& step, Trip& trip) const { trip.add(steps_.normalized(step.norm, trip.x)); }

  void apply(const Projection& step, Trip& trip) const {
    trip.x = steps_.project(step, trip.x);
    if (step.residual) trip.add(trip.x);
  }

  void apply(const Mixture& step, Trip& trip) const {
    trip.x = steps_.mix_experts(step, trip.x);
    if (step.residual) trip.add(trip.x);
  }

  void apply(Sum step, Trip& trip) const {
    sum_over_ranks(step == Sum::of_hidden ? trip.hidden : trip.x);
    if (step == Sum::of_residual) trip.add(trip.x);
  }

  void sum_over_ranks(Rows& rows) const {
    Vector all;
    for (const Vector& row : rows) all.insert(all.end(), row.begin(), row.end());
    state_of(*config_.ranks).sum({all.data(), DType::f32, host_device, {all.size()}}, nullptr);
    for (std::size_t i = 0; i < rows.size(); ++i)
      std::copy_n(&all[i * rows[i].size()], rows[i].size(), rows[i].begin());
  }
  void apply(const Attention& step, Trip& trip) { attend(step, pages_[&step], trip); }

  void apply(const Latent& step, Trip& trip) {
    trip.x = steps_.expand(step, trip.x);
    attend(ReferenceSteps::as_usual(step), pages_[&step], trip);
    for (Vector& row : trip.x) row = ReferenceSteps::without_zeros(step, row);
  }

  void attend(const Attention& step, Pages& pages, Trip& trip) const {
    const int group = layout_.group_of(step);
    const auto page_of = [&](const Token& token, int position) {
      return token.piece.tables[group].pages[position / page_tokens];
    };
    for (std::size_t i = 0; i < trip.x.size(); ++i) {
      const Token& token = trip.tokens[i];
      steps_.prepare_heads(step, trip.x[i], token.position, trip.pass.reach);
      Vector& cached = pages[page_of(token, token.position)][token.position % page_tokens];
      cached.assign(trip.x[i].begin() + step.query_rows(), trip.x[i].end());
      if (layout_.dtype == DType::e4m3)
        std::ranges::transform(cached, cached.begin(),
                               [](float value) { return static_cast<float>(e4m3{value}); });
    }
    parallel_for(trip.x.size(), [&](std::size_t i) {
      const Token& token = trip.tokens[i];
      std::vector<const float*> seen;
      for (int past = step.window > 0 ? std::max(token.position - step.window + 1, 0) : 0;
           past <= token.position; ++past)
        seen.push_back(pages.at(page_of(token, past))[past % page_tokens].data());
      trip.x[i] = ReferenceSteps::attend(step, trip.x[i], seen);
    });
  }

  void apply(const Delta& step, Trip& trip) {
    for (std::size_t i = 0; i < trip.x.size(); ++i) {
      check_interrupt();
      const auto& [piece, piece_index, position] = trip.tokens[i];
      Recurrence& state = trip.slots[piece_index][&step];
      trip.x[i] = steps_.recur(step, trip.x[i], state);
      if (const auto kept = piece.slot_after(position - piece.position); kept && kept != piece.slot)
        slots_[*kept][&step] = state;
    }
  }

  void store_logits(const Trip& trip) {
    Rows wanted;
    std::vector<std::size_t> rows;
    for (std::size_t i = 0; i < trip.tokens.size(); ++i) {
      const Piece& piece = trip.tokens[i].piece;
      const int index = trip.tokens[i].position - (piece.end() - piece.wanted);
      if (index < 0) continue;
      wanted.push_back(trip.hidden[i]);
      rows.push_back(piece.first_row + index);
    }
    Rows logits = steps_.logits(config_.head, wanted);
    for (Vector& row : logits) {
      row.insert(row.begin(), config_.first_token, 0);
      row.resize(config_.vocabulary);
    }
    if (config_.ranks) sum_over_ranks(logits);
    for (std::size_t i = 0; i < rows.size(); ++i)
      std::copy_n(logits[i].begin(), config_.vocabulary, &logits_[rows[i] * config_.vocabulary]);
  }

  const ModelConfig& config_;
  const CacheLayout& layout_;
  ReferenceSteps steps_;
  std::map<const Attention*, Pages> pages_;
  std::map<int, Slot> slots_;
  Vector logits_;
};

}  // namespace

HostWeights read_host_weights(const Checkpoint& checkpoint, const LoadProgress& progress) {
  const std::vector<Weight> all = checkpoint.config().weights();
  std::size_t total = 0;
  for (const Weight& weight : all) total += weight->shape.elements() * sizeof(float);
  require_host_room("the model's weights", total);
  HostWeights weights;
  std::size_t done = 0;
  for (const Weight& weight : all) {
    done += (weights[weight] = checkpoint.read_floats(*weight)).size() * sizeof(float);
    if (progress) progress(done, total);
  }
  return weights;
}

std::unique_ptr<Engine> reference_engine(const ModelConfig& config, const HostWeights& weights,
                                         const CacheLayout& layout) {
  return std::make_unique<ReferenceEngine>(config, weights, layout);
}

}  // namespace kjit::models
