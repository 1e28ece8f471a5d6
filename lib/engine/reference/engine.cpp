#include "engine/reference/engine.hpp"

#include <unistd.h>

#include <algorithm>
#include <deque>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "driver/api.hpp"
#include "engine/reference/steps.hpp"
#include "model/tensor_parallel/ranks_state.hpp"

namespace kjit::models {
namespace {

void require_host_room(std::string_view what, std::uint64_t bytes) {
  const auto all = static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  if (bytes <= all) return;
  throw OutOfMemory{CUDA_ERROR_OUT_OF_MEMORY,
                    fmt::format("there is no room for {}: they take {} in f32, and this machine has {}", what,
                                format_bytes(bytes), format_bytes(all))};
}

class ReferenceEngine final : public Buffers, public Engine {
 public:
  ReferenceEngine(const ModelConfig& config, const HostWeights& weights, const CacheLayout& layout)
      : config_{config}, layout_{layout}, steps_{weights} {
    drawn = hold(drawn_, {static_cast<int>(device::Drawn::count), layout.rows});
    hidden_states = hold(hidden_states_, {layout.taps.size(), layout.chunk, config.hidden});
  }

  ConstTensorView begin_batch(int logit_rows) override {
    const Dims shape{logit_rows, config_.vocabulary};
    require_host_room(fmt::format("{} rows of logits", logit_rows), shape.elements() * sizeof(float));
    return hold(logits_, shape);
  }

  void prepare(const Pass& pass) override {
    for (const auto& [from, to] : pass.slot_copies) slots_[to] = slots_[from];
    for (const auto& [group, from, to] : pass.copies) {
      for (auto& [op, pages] : pages_) {
        if (layout_.group_of(op->window) == group) pages[to] = pages[from];
      }
    }
  }

  /// Recurrent state is changed on copies, so that an interrupt leaves it as it was.
  void run(const Pass& pass) override {
    const auto resolved = [&](int id) { return device::resolved(id, static_cast<const int*>(drawn.data)); };
    Trip trip{pass};
    Rows& hidden = trip.values[Value::hidden];
    for (const Piece& piece : pass.pieces) {
      Slot& slot = trip.states.emplace_back(piece.position == 0 ? Slot{} : slots_[resolved(piece.slot)]);
      for (int i = 0; i < piece.count; ++i) {
        trip.tokens.push_back({piece, slot, i, piece.position + resolved(piece.shift) + i});
        hidden.push_back(steps_.look_up(config_.lookup, resolved(piece.tokens[i]) - config_.first_token));
      }
    }
    if (config_.ranks) all_reduce(hidden);
    for (int layer = 0; layer < std::ssize(config_.layers); ++layer) {
      for (const Step& step : config_.layers[layer]) run(step, trip);
      tap(layer, hidden);
    }
    store_logits(trip);
    for (auto& [slot, state] : trip.kept) slots_[slot] = std::move(state);
  }

 private:
  using Slot = std::map<const void*, Recurrence>;
  using Pages = std::map<int, std::array<Vector, page_tokens>>;

  struct Token {
    const Piece& piece;
    Slot& state;
    int index;
    int position;
  };

  /// A pass on its way through the steps.
  struct Trip {
    const Pass& pass;
    std::vector<Token> tokens;
    std::deque<Slot> states;
    std::map<int, Slot> kept;
    std::map<Value, Rows> values;
  };

  template <class T>
  static TensorView hold(std::vector<T>& memory, const Dims& shape) {
    memory.resize(shape.elements());
    return {memory.data(), dtype_of<T>, host_device, shape};
  }

  void run(const Step& step, Trip& trip) {
    Rows y = std::visit([&](const auto& op) { return apply(op, trip.values.at(step.input), trip); }, step.op);
    if (step.all_reduce) all_reduce(y);
    Rows& output = trip.values[step.output];
    for (std::size_t i = 0; step.adds() && i < y.size(); ++i)
      std::ranges::transform(output[i], y[i], y[i].begin(), std::plus{});
    output = std::move(y);
  }

  void tap(int layer, const Rows& hidden) {
    const std::size_t tap = std::ranges::find(layout_.taps, layer) - layout_.taps.begin();
    for (std::size_t i = 0; tap < layout_.taps.size() && i < hidden.size(); ++i)
      std::ranges::copy(hidden[i], &hidden_states_[(tap * layout_.chunk + i) * config_.hidden]);
  }

  Rows apply(const Norm& op, const Rows& x, Trip& /*trip*/) const { return steps_.normalized(op, x); }
  Rows apply(const Projection& op, const Rows& x, Trip& /*trip*/) const { return steps_.project(op, x); }
  Rows apply(const Moe& op, const Rows& x, Trip& /*trip*/) const { return steps_.mix_experts(op, x); }

  void all_reduce(Rows& rows) const {
    Vector all;
    for (const Vector& row : rows) all.insert(all.end(), row.begin(), row.end());
    state_of(*config_.ranks).sum({all.data(), DType::f32, host_device, {all.size()}}, nullptr);
    for (std::size_t i = 0; i < rows.size(); ++i)
      std::copy_n(&all[i * rows[i].size()], rows[i].size(), rows[i].begin());
  }

  Rows apply(const Attention& op, const Rows& x, Trip& trip) { return attend(op, pages_[&op], x, trip); }

  Rows apply(const Mla& op, const Rows& x, Trip& trip) {
    Rows y = attend(ReferenceSteps::as_usual(op), pages_[&op], steps_.expand(op, x), trip);
    for (Vector& row : y) row = ReferenceSteps::without_zeros(op, row);
    return y;
  }

  Rows attend(const Attention& step, Pages& pages, Rows x, const Trip& trip) const {
    const int group = layout_.group_of(step.window);
    const auto page_of = [&](const Token& token, int position) {
      return token.piece.tables[group].pages[position / page_tokens];
    };
    for (std::size_t i = 0; i < x.size(); ++i) {
      const Token& token = trip.tokens[i];
      steps_.prepare_heads(step, x[i], token.position, trip.pass.reach);
      Vector& cached = pages[page_of(token, token.position)][token.position % page_tokens];
      cached.assign(x[i].begin() + step.query_rows(), x[i].end());
      if (layout_.dtype == DType::e4m3)
        std::ranges::transform(cached, cached.begin(),
                               [](float value) { return static_cast<float>(e4m3{value}); });
    }
    parallel_for(x.size(), [&](std::size_t i) {
      const Token& token = trip.tokens[i];
      std::vector<const float*> seen;
      for (int past = step.window > 0 ? std::max(token.position - step.window + 1, 0) : 0;
           past <= token.position; ++past)
        seen.push_back(pages.at(page_of(token, past))[past % page_tokens].data());
      x[i] = ReferenceSteps::attend(step, x[i], seen);
    });
    return x;
  }

  Rows apply(const DeltaNet& op, Rows x, Trip& trip) const {
    for (std::size_t i = 0; i < x.size(); ++i) {
      check_interrupt();
      const Token& token = trip.tokens[i];
      x[i] = steps_.recur(op, x[i], token.state[&op]);
      if (const auto slot = token.piece.slot_after(token.index)) trip.kept[*slot][&op] = token.state[&op];
    }
    return x;
  }

  void store_logits(const Trip& trip) {
    Rows wanted;
    std::vector<std::size_t> rows;
    for (std::size_t i = 0; i < trip.tokens.size(); ++i) {
      const Piece& piece = trip.tokens[i].piece;
      const int index = trip.tokens[i].index - (piece.count - piece.wanted);
      if (index < 0) continue;
      wanted.push_back(trip.values.at(Value::hidden)[i]);
      rows.push_back(piece.first_row + index);
    }
    Rows logits = steps_.logits(config_.head, wanted);
    for (Vector& row : logits) {
      row.insert(row.begin(), config_.first_token, 0);
      row.resize(config_.vocabulary);
    }
    if (config_.ranks) all_reduce(logits);
    for (std::size_t i = 0; i < rows.size(); ++i)
      std::copy_n(logits[i].begin(), config_.vocabulary, &logits_[rows[i] * config_.vocabulary]);
  }

  const ModelConfig& config_;
  const CacheLayout& layout_;
  ReferenceSteps steps_;
  std::map<const Attention*, Pages> pages_;
  std::map<int, Slot> slots_;
  Vector logits_;
  Vector hidden_states_;
  std::vector<int> drawn_;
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

std::pair<std::shared_ptr<Buffers>, std::shared_ptr<Engine>> reference_engine(const ModelConfig& config,
                                                                              const HostWeights& weights,
                                                                              const CacheLayout& layout) {
  const auto both = std::make_shared<ReferenceEngine>(config, weights, layout);
  return {both, both};
}

}  // namespace kjit::models
