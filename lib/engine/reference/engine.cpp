#include "engine/reference/engine.hpp"

#include <algorithm>
#include <deque>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "driver/api.hpp"
#include "engine/reference/steps.hpp"
#include "kv_cache/page_copier.hpp"
#include "model/tensor_parallel/ranks_state.hpp"

namespace kjit::models {
namespace {

void require_host_room(std::string_view what, std::uint64_t bytes) {
  const auto all = static_cast<std::uint64_t>(host_memory_bytes());
  if (bytes <= all) return;
  throw OutOfMemory{CUDA_ERROR_OUT_OF_MEMORY,
                    fmt::format("there is no room for {}: they take {} in f32, and this machine has {}", what,
                                format_bytes(bytes), format_bytes(all))};
}

class ReferenceEngine final : public Buffers, public Engine {
 public:
  ReferenceEngine(const ModelConfig& config, const HostWeights& weights, const CacheLayout& layout,
                  const ReferenceEngine* owner)
      : config_{config}, layout_{layout}, steps_{weights} {
    for (const auto& [op, state] : config.states()) {
      all_pages_.push_back(owner != nullptr ? owner->all_pages_.at(all_pages_.size())
                                            : std::make_shared<Pages>(Pages{layout.group_of(state.window)}));
      pages_[op] = all_pages_.back().get();
    }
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
    for (const auto& [group, from, to, ahead] : pass.copies) {
      for (const std::shared_ptr<Pages>& pages : all_pages_) {
        if (pages->group == group) pages->rows[to] = pages->rows[from];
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
        trip.tokens.push_back({piece, slot, i, piece.position + resolved(piece.shift) + i,
                               resolved(piece.tokens[i]) - config_.first_token});
        hidden.push_back(config_.lookup.table ? steps_.look_up(config_.lookup, trip.tokens.back().id)
                                              : Vector(config_.hidden));
      }
    }
    if (config_.ranks) all_reduce(hidden);
    tap(-1, hidden);
    for (int layer = 0; layer < std::ssize(config_.layers); ++layer) {
      for (const Step& step : config_.layers[layer]) run(step, trip);
      tap(layer, hidden);
    }
    if (config_.head.weight) store_logits(trip);
    for (auto& [slot, state] : trip.kept) slots_[slot] = std::move(state);
  }

 private:
  using Slot = std::map<const void*, Memory>;

  struct Token {
    const Piece& piece;
    Slot& state;
    int index;
    int position;
    int id;
  };

  struct Pages {
    int page_of(const Token& token, int position) const {
      return token.piece.tables[group].pages[position / page_tokens];
    }
    Vector& place(const Token& token) {
      return rows[page_of(token, token.position)][token.position % page_tokens];
    }
    const Vector& at(const Token& token, int position) const {
      return rows.at(page_of(token, position))[position % page_tokens];
    }

    int group;
    std::map<int, std::array<Vector, page_tokens>> rows{};
  };

  /// A pass on its way through the steps.
  struct Trip {
    const Pass& pass;
    std::vector<Token> tokens;
    std::deque<Slot> states;
    std::map<int, Slot> kept;
    std::map<Value, Rows> values;
    const Rows* side = nullptr;  // of the step that is under way
  };

  template <class T>
  static TensorView hold(std::vector<T>& memory, const Dims& shape) {
    memory.resize(shape.elements());
    return {memory.data(), dtype_of<T>, host_device, shape};
  }

  void run(const Step& step, Trip& trip) {
    trip.side = step.side ? &trip.values.at(*step.side) : nullptr;
    Rows y = std::visit([&](const auto& op) { return apply(op, trip.values.at(step.input), trip); }, step.op);
    if (step.all_reduce) all_reduce(y);
    Rows& output = trip.values[step.output];
    output = step.adds() ? sum_of(std::move(y), output) : std::move(y);
    if (const auto* norm = step.as<Norm>(); norm != nullptr && norm->rescale) steps_.rescale(*norm, output);
  }

  static Rows sum_of(Rows a, const Rows& b) {
    for (std::size_t i = 0; i < a.size(); ++i) std::ranges::transform(b[i], a[i], a[i].begin(), std::plus{});
    return a;
  }

  void tap(int layer, const Rows& hidden) {
    const std::size_t tap = std::ranges::find(layout_.taps, layer) - layout_.taps.begin();
    for (std::size_t i = 0; tap < layout_.taps.size() && i < hidden.size(); ++i)
      std::ranges::copy(hidden[i], &hidden_states_[(tap * layout_.chunk + i) * config_.hidden]);
  }

  Rows apply(const Norm& op, const Rows& x, Trip& trip) const {
    return steps_.normalized(op, trip.side != nullptr ? sum_of(x, *trip.side) : x);
  }
  Rows apply(const Projection& op, const Rows& x, Trip& /*trip*/) const { return steps_.project(op, x); }
  Rows apply(const Moe& op, const Rows& x, Trip& trip) const {
    return steps_.mix_experts(op, x, trip.side != nullptr ? *trip.side : x);
  }

  Rows apply(const TokenGate& op, Rows x, Trip& trip) const {
    for (std::size_t i = 0; i < x.size(); ++i)
      x[i] = steps_.gate_by_token(op, x[i], trip.tokens[i].id + config_.first_token);
    return x;
  }

  void all_reduce(Rows& rows) const {
    Vector all;
    for (const Vector& row : rows) all.insert(all.end(), row.begin(), row.end());
    state_of(*config_.ranks).sum({all.data(), DType::f32, host_device, {all.size()}}, nullptr);
    for (std::size_t i = 0; i < rows.size(); ++i)
      std::copy_n(&all[i * rows[i].size()], rows[i].size(), rows[i].begin());
  }

  Rows apply(const Gather& op, const Rows& /*x*/, Trip& trip) const {
    Rows y(trip.tokens.size());
    for (std::size_t i = 0; i < y.size(); ++i) {
      for (const Gather::Part& part : op.parts)
        std::ranges::copy(steps_.normalized(part.norm, {vector_of(part, trip.tokens[i], i)})[0],
                          std::back_inserter(y[i]));
    }
    return y;
  }

  Vector vector_of(const Gather::Part& part, const Token& token, std::size_t row) const {
    if (part.from == Gather::From::table) return steps_.look_up({part.table}, token.id);
    if (part.from == Gather::From::previous && token.position > 0)
      return pages_.at(nullptr)->at(token, token.position - 1);
    Vector x(part.width);
    if (part.from == Gather::From::tap)
      std::copy_n(static_cast<const float*>(tapped.data) + part.tap * tapped.strides[0] + row * x.size(),
                  x.size(), x.begin());
    return x;
  }

  Rows apply(const Keep& op, const Rows& x, Trip& trip) {
    Rows kept = steps_.normalized(op.norm, x);
    for (std::size_t i = 0; i < x.size(); ++i) pages_.at(nullptr)->place(trip.tokens[i]) = std::move(kept[i]);
    return {};
  }

  Rows apply(const Attention& op, const Rows& x, Trip& trip) {
    return attend(op, *pages_.at(&config_.owner_of(op)), x, trip);
  }

  Rows apply(const Mla& op, const Rows& x, Trip& trip) {
    Rows y = attend(ReferenceSteps::as_usual(op), *pages_.at(&op), steps_.expand(op, x), trip);
    for (Vector& row : y) row = ReferenceSteps::without_zeros(op, row);
    return y;
  }

  void normalize_jointly(const Attention& step, Rows& x) const {
    Rows means;
    for (const Vector& row : x) means.push_back(ReferenceSteps::joint_means(step, row));
    if (config_.ranks) all_reduce(means);
    for (std::size_t i = 0; i < x.size(); ++i) {
      for (float& mean : means[i]) mean /= config_.ranks ? static_cast<float>(config_.ranks->count()) : 1;
      steps_.normalize_jointly(step, x[i], means[i]);
    }
  }

  Rows attend(const Attention& step, Pages& pages, Rows x, const Trip& trip) const {
    if (step.joint_norms) normalize_jointly(step, x);
    for (std::size_t i = 0; i < x.size(); ++i) {
      steps_.prepare_heads(step, x[i], trip.tokens[i].position, trip.pass.reach);
      if (step.lender) continue;
      Vector& cached = pages.place(trip.tokens[i]);
      cached.assign(x[i].begin() + step.query_rows(), x[i].end());
      if (step.cache_format.dtype(layout_.dtype) == DType::e4m3) ReferenceSteps::round_to_fp8(step, cached);
    }
    if (step.sight == Sight::none) return {};
    const auto attend_one = [&](std::size_t i) {
      const Token& token = trip.tokens[i];
      const int reach = step.window > 0 ? step.window - 1 : max_model_positions;
      const int later =
          step.sight == Sight::both_ways ? std::min(token.piece.count - 1 - token.index, reach) : 0;
      std::vector<const float*> seen;
      for (int key = std::max(token.position - reach, std::min(step.first_key, token.position));
           key <= token.position + later; ++key)
        seen.push_back(pages.at(token, key).data());
      x[i] = steps_.attend(step, x[i], seen);
    };
    std::size_t products = 0;
    for (const Token& token : trip.tokens) products += std::size_t{2} * token.position * step.query_rows();
    const std::size_t parts = std::min(x.size(), 1 + products / products_for_thread);
    parallel_for(parts, [&](std::size_t part) {
      for (std::size_t i = part; i < x.size(); i += parts) attend_one(i);
    });
    return x;
  }

  Rows apply(const std::derived_from<Recurrence> auto& op, Rows x, Trip& trip) const {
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
  std::vector<std::shared_ptr<Pages>> all_pages_;
  std::map<const void*, Pages*> pages_;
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
                                                                              const CacheLayout& layout,
                                                                              const Buffers* owner) {
  const auto both =
      std::make_shared<ReferenceEngine>(config, weights, layout, static_cast<const ReferenceEngine*>(owner));
  return {both, both};
}

}  // namespace kjit::models
