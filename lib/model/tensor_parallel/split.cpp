#include "model/tensor_parallel/split.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "core/math.hpp"

namespace kjit::models {
namespace {

struct Span {
  /// Of the rows of heads that have `each`, from the row `after` on.
  Span rows(int each, int after = 0) const { return {after + first * each, count * each}; }

  int first;
  int count;
};

using Spans = std::vector<Span>;

Weight rows_of(const Weight& whole, const Spans& spans, bool padded = true) {
  if (!whole) return {};
  Source own = *whole;
  own.parts.clear();
  for (const Span span : spans) {
    int top = 0;
    for (Source::Part part : whole->parts) {
      const int start = std::exchange(top, top + static_cast<int>(part.shape[0]));
      const int first = std::max(span.first, start);
      part.cut = {part.shape, first - start};
      part.shape[0] = std::min(span.first + span.count, top) - first;
      if (part.shape[0] > 0) own.parts.push_back(part);
    }
  }
  own.shape[own.transposed ? 1 : 0] = padded ? padded_rows(own.rows()) : own.rows();
  return std::make_shared<Source>(std::move(own));
}

void take_rows(Projection& step, const Spans& spans) {
  step.slabs[0] = rows_of(step.slabs[0], spans);
  step.bias = rows_of(step.bias, spans);
  step.outputs = step.slabs[0]->rows() / (step.gate ? 2 : 1);
}

class Splitter {
 public:
  explicit Splitter(const Ranks& ranks) : rank_{ranks.rank()}, count_{ranks.count()} {}

  void split(Layer& layer) const {
    for (Step& step : layer) {
      Step* writer = writer_of(layer, step.input);
      step.all_reduce = std::visit([&](auto& op) { return cut(op, writer); }, step.op);
    }
  }

  /// Any size will do, so the last rank may have fewer. Sixteen rows of FP8 may share a scale.
  Span tokens_of(int vocabulary) const {
    const int each = round_up(ceil_div(vocabulary, count_), 16);
    if (each * (count_ - 1) >= vocabulary)
      fail("a vocabulary of {} is too small for {} ranks", vocabulary, count_);
    return {rank_ * each, std::min(each, vocabulary - rank_ * each)};
  }

 private:
  // Each says whether a rank then has a term of the result. A kind of op that has none here does not compile.

  static bool cut(Norm& /*op*/, Step* /*writer*/) { return false; }
  static bool cut(Gather& /*op*/, Step* /*writer*/) { return false; }
  static bool cut(TokenGate& /*op*/, Step* /*writer*/) { return false; }
  static bool cut(Keep& /*op*/, Step* /*writer*/) { return false; }

  bool cut(Projection& op, Step* writer) const {
    if (op.split != Split::by_inputs) return false;  // if by its outputs, its reader knows which
    if (writer->as<Projection>() != nullptr) cut_width(split_by_outputs(writer));
    cut_inputs(op);
    return true;
  }

  bool cut(auto& mixer, Step* writer) const {
    take_rows(split_by_outputs(writer), cut_heads(mixer));
    return false;
  }

  static Projection& split_by_outputs(Step* writer) {
    auto* op = writer != nullptr ? std::get_if<Projection>(&writer->op) : nullptr;
    if (op == nullptr || op->split != Split::by_outputs)
      fail("a step that ranks share must read a projection that they split by outputs");
    return *op;
  }

  Span share_of(int total, std::string_view what) const {
    if (total % count_ != 0) fail("{} ranks do not divide the {} {}", count_, total, what);
    return {total / count_ * rank_, total / count_};
  }

  /// With fewer heads than ranks, neighbours have the same one.
  Span share_or_copy_of(int heads, std::string_view what) const {
    if (heads >= count_) return share_of(heads, what);
    if (count_ % heads != 0) fail("{} ranks are no multiple of the {} {}", count_, heads, what);
    return {rank_ / (count_ / heads), 1};
  }

  void cut_width(Projection& step) const {
    const Span width = share_of(step.outputs, "inner features of the MLP");
    take_rows(step, step.gate ? Spans{width, width.rows(1, step.outputs)} : Spans{width});
  }

  /// Its result is then a term of the sum, which the first rank's bias is added to.
  void cut_inputs(Projection& step) const {
    const Span inputs = share_of(step.inputs, "inputs of a projection");
    Source own = *step.slabs[0];
    for (Source::Part& part : own.parts) {
      part.cut = {part.shape, 0, inputs.first};
      part.shape[1] = inputs.count;
    }
    own.shape[1] = step.inputs = inputs.count;
    step.slabs[0] = std::make_shared<Source>(std::move(own));
    if (rank_ != 0) step.bias = nullptr;
  }

  // A mixer gives the rows that it needs of the projection that it reads.

  Spans cut_heads(Attention& step) const {
    const Span queries = share_of(step.query_heads, "attention heads");
    const Span keys = share_or_copy_of(step.kv_heads, "key and value heads");
    Spans rows{queries.rows(step.query_rows() / step.query_heads)};
    for (int first = step.query_rows(); first < step.inputs(); first += step.key_rows())
      rows.push_back(keys.rows(step.head_dim, first));
    step.sinks = rows_of(step.sinks, {queries}, false);
    if (step.joint_norms) {
      step.query_norm.weight = rows_of(step.query_norm.weight, {queries.rows(step.head_dim)}, false);
      step.key_norm = rows_of(step.key_norm, {keys.rows(step.head_dim)}, false);
    }
    step.query_heads = queries.count;
    step.kv_heads = keys.count;
    for (std::vector<float>* scales : {&step.cache_format.key_scales, &step.cache_format.value_scales}) {
      if (!scales->empty())
        *scales = {scales->begin() + keys.first, scales->begin() + keys.first + keys.count};
    }
    return rows;
  }

  /// Every rank keeps the whole latent.
  Spans cut_heads(Mla& step) const {
    const Span heads = share_of(step.query_heads, "attention heads");
    const Span queries = heads.rows(step.query_dim());
    const Spans rows{step.query ? Span{0, step.first_latent()} : queries,
                     {step.first_latent(), step.head_dim}};
    if (step.query) take_rows(*step.query, {queries});
    step.expansion = rows_of(step.expansion, {heads.rows(step.plain_dim + step.value_dim)}, false);
    step.query_heads = heads.count;
    return rows;
  }

  Spans cut_heads(DeltaNet& step) const {
    const Span values = share_of(step.value_heads, "recurrent value heads");
    const Span keys = share_or_copy_of(step.key_heads, "recurrent key heads");
    Spans rows{keys.rows(step.key_dim), keys.rows(step.key_dim, step.key_rows()),
               values.rows(step.value_dim, 2 * step.key_rows())};
    step.taps = rows_of(step.taps, rows, false);
    step.a_log = rows_of(step.a_log, {values}, false);
    step.dt_bias = rows_of(step.dt_bias, {values}, false);
    rows.insert(rows.end(), {values.rows(step.value_dim, step.channels()), values.rows(1, step.first_a()),
                             values.rows(1, step.first_a() + step.value_heads)});
    step.key_heads = keys.count;
    step.value_heads = values.count;
    return rows;
  }

  /// Its norm is of whole groups.
  Spans cut_heads(Mamba& step) const {
    const Span groups = share_of(step.groups, "groups of Mamba's heads");
    const Span heads = groups.rows(step.heads / step.groups);
    const Span outputs = heads.rows(step.head_dim);
    const Spans channels{outputs, groups.rows(step.state_dim, step.outputs()),
                         groups.rows(step.state_dim, step.outputs() + step.group_rows())};
    Spans rows{outputs};
    for (const Span span : channels) rows.push_back(span.rows(1, step.first_channel()));
    rows.push_back(heads.rows(1, step.first_dt()));
    for (Weight* weight : {&step.taps, &step.conv_bias}) *weight = rows_of(*weight, channels, false);
    for (Weight* weight : {&step.a_log, &step.dt_bias, &step.skip})
      *weight = rows_of(*weight, {heads}, false);
    step.output_norm.weight = rows_of(step.output_norm.weight, {outputs}, false);
    step.heads = heads.count;
    step.groups = groups.count;
    return rows;
  }

  /// A rank has whole experts, and every rank routes every token.
  bool cut(Moe& step, Step* /*writer*/) const {
    const Span experts = share_of(step.routing.experts, "experts");
    for (Weight* stack : {&step.gate_up, &step.down, &step.gate_up_bias, &step.down_bias}) {
      if (!*stack) continue;
      Source own = **stack;
      const auto [first, count] = experts.rows(static_cast<int>(own.parts.size()) / own.stack);
      own.parts.assign((*stack)->parts.begin() + first, (*stack)->parts.begin() + first + count);
      own.shape[0] /= count_;
      own.stack = experts.count;
      *stack = std::make_shared<Source>(std::move(own));
    }
    step.first_expert = experts.first;
    if (step.shared) {
      cut_width(step.shared->expand);
      cut_inputs(step.shared->contract);
    }
    return true;
  }

  int rank_;
  int count_;
};

}  // namespace

ModelConfig split(ModelConfig whole, const Ranks& ranks) {
  const Splitter splitter{ranks};
  for (Layer& layer : whole.layers) splitter.split(layer);

  const Span tokens = splitter.tokens_of(whole.vocabulary);
  const bool tied = whole.is_tied();
  whole.lookup.table = rows_of(whole.lookup.table, {tokens});
  whole.head.weight = tied ? whole.lookup.table : rows_of(whole.head.weight, {tokens});
  whole.first_token = tokens.first;
  whole.ranks = ranks;
  return whole;
}

}  // namespace kjit::models
