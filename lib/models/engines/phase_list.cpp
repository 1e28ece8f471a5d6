#include "models/engines/phase_list.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "ops/attention/decode_attention.hpp"
#include "ops/rotary/head_tiling.hpp"
#include "ops/rotary/rotary.hpp"

namespace kjit::models {
namespace {

namespace mega = device::megakernel;
using mega::Phase;

/// One phase, as it is put together.
struct Draft {
  template <class Operands>
  void add(const Operands& operands) {
    const auto more = std::bit_cast<std::array<mega::Word, sizeof(Operands) / sizeof(mega::Word)>>(operands);
    words.insert(words.end(), more.begin(), more.end());
  }

  Config spec;
  std::vector<mega::Word> words;
};

void describe(Config& spec, const Delta& step) {
  spec.set("key_heads", step.key_heads)
      .set("value_heads", step.value_heads)
      .set("key_dim", step.key_dim)
      .set("value_dim", step.value_dim)
      .set("conv_width", step.conv_width)
      .set("query_scale", static_cast<float>(1 / std::sqrt(step.key_dim)));
}

void describe(Config& spec, const Norm& step, const std::string& prefix = "") {
  spec.set(prefix + "epsilon", static_cast<float>(step.epsilon))
      .set(prefix + "one_plus", step.kind == NormWeight::one_plus);
}

/// Norms have no phases: the projection after them applies them as it gathers its inputs.
class Lowering {
 public:
  Lowering(const ModelConfig& config, Reach reach, int blocks, const Placement* placement)
      : config_{config}, reach_{reach}, blocks_{blocks}, placement_{placement} {
    for (const Layer& layer : config.layers) {
      for (const Step& step : layer) steps_.push_back(&step);
    }
    steps_.push_back(&last_norm_);
  }

  PhaseList run() {
    embed();
    for (; index_ < steps_.size(); ++index_)
      std::visit([&](const auto& step) { lower(step); }, *steps_[index_]);
    head();
    list_.words.push_back(static_cast<mega::Word>(mega::end_of_list));
    list_.kinds += fmt::format("using Phases = PhaseList<{}>;\n", join(types_));
    return list_;
  }

 private:
  /// The step so far from this one, if it is of that kind.
  template <class Kind>
  const Kind* near(int distance) const {
    return index_ + distance < steps_.size() ? std::get_if<Kind>(steps_[index_ + distance]) : nullptr;
  }

  const void* place(const Weight& weight) const {
    return placement_ != nullptr ? placement_->weights[weight].data : nullptr;
  }
  DeviceMemory::Slots slots_of(const Delta& step) const {
    return placement_ != nullptr ? placement_->memory[step] : DeviceMemory::Slots{};
  }

  void need_scratch(int bytes) { list_.scratch_bytes = std::max(list_.scratch_bytes, round_up(bytes, 16)); }
  void need_blocks(int blocks) { list_.least_blocks = std::max(list_.least_blocks, blocks); }
  void need_packets(int channel, int packets) {
    list_.packets[channel] = std::max(list_.packets[channel], packets);
  }

  /// `type` calls its spec `Config`.
  void emit(const std::string& type, const Draft& draft) {
    const std::string header = draft.spec.header();
    const auto [known, is_new] = numbers_.try_emplace({type, header}, types_.size());
    if (is_new) {
      const std::string name = fmt::format("kind_{}", known->second);
      types_.push_back(name + "::Kind");
      list_.kinds += fmt::format(
          "namespace {} {{\n{}using Kind = {};\nstatic_assert(sizeof(Kind) / sizeof(Word) == {});\n}}\n\n",
          name, header.substr(header.find("struct")), type, draft.words.size());
    }
    list_.words.push_back(known->second);
    list_.words.insert(list_.words.end(), draft.words.begin(), draft.words.end());
    ++list_.phases;
  }

  void embed() {
    Draft draft;
    draft.spec.set("hidden", config_.hidden).set("scale", static_cast<float>(config_.lookup.scale));
    draft.add(place(config_.lookup.table));
    need_packets(mega::hidden_channel, config_.hidden / 2);
    need_blocks(ceil_div(config_.hidden, mega::pass_rows));
    emit("Embed<Config>", draft);
  }

  void lower(const Norm& /*step*/) {}
  void lower(const PostNorm& /*step*/) {}

  /// Adds the matrix and the way to its inputs, and gives that way's type.
  std::string begin_product(Draft& draft, const Projection& step, int outputs) {
    draft.spec.set("inputs", step.inputs).set("outputs", outputs).set("biased", step.bias != nullptr);
    draft.spec.set("gated", step.gate != Gate::none).set("gelu", step.gate == Gate::gelu_tanh);
    draft.add(mega::Matrix{place(step.slabs[0]), place(step.bias)});
    need_scratch(2 * step.inputs);
    if (const Norm* norm = near<Norm>(-1)) return take_normed(draft, *norm);
    if (const Delta* delta = near<Delta>(-1)) {
      describe(draft.spec, *delta);
      describe(draft.spec, delta->output_norm);
      draft.add(mega::NormOperands{place(delta->output_norm.weight)});
      return "GatedHeads<Config>";
    }
    draft.spec.set("from", int{near<Attention>(-1) != nullptr ? mega::mixed_channel : mega::inner_channel});
    return "PlainInputs<Config>";
  }

  std::string take_normed(Draft& draft, const Norm& norm) {
    describe(draft.spec, norm);
    draft.add(mega::NormOperands{place(norm.weight)});
    const PostNorm* post = near<PostNorm>(-2);
    if (post != nullptr) {
      describe(draft.spec, post->norm, "post_");
      draft.spec.set("carried_from", carried_in_).set("carried_age", list_.phases - carried_at_);
      draft.add(mega::PostNormOperands{place(post->norm.weight)});
    }
    if (carries_) {
      carried_in_ = mega::carried_channel + (carried_in_ == mega::carried_channel ? 1 : 0);
      carried_at_ = list_.phases;
      need_packets(carried_in_, config_.hidden / 2);
    }
    draft.spec.set("carried_to", carried_in_);
    return post != nullptr ? "NormedSum<Config>" : "NormedHidden<Config>";
  }

  /// Gives the type of the way to the outputs.
  std::string end_product(Draft& draft, const Projection& step, int outputs) {
    if (step.residual && carries_)
      fail<Unavailable>("it takes a norm after every block or after none, and the model has both");
    if (step.residual) return "AddedOutputs<Config>";
    const int channel = mixes(1)                       ? mega::projected_channel
                        : near<PostNorm>(1) != nullptr ? mega::hidden_channel
                                                       : mega::inner_channel;
    need_packets(channel, outputs / 2);
    draft.spec.set("to", channel);
    const Delta* delta = near<Delta>(1);
    if (delta == nullptr) return "SentOutputs<Config>";
    describe(draft.spec, *delta);
    draft.add(mega::ConvolutionOperands{place(delta->taps), slots_of(*delta).recent.data});
    return "ConvolvedOutputs<Config>";
  }

  bool mixes(int distance) const {
    return near<Attention>(distance) != nullptr || near<Delta>(distance) != nullptr;
  }

  void lower(const Projection& step) {
    const Phase name = mixes(1)                    ? Phase::mixer_in
                       : mixes(-1)                 ? Phase::mixer_out
                       : near<Norm>(-1) != nullptr ? Phase::mlp_in
                                                   : Phase::mlp_out;
    const int outputs = round_up(step.outputs, 4);  // as they are received
    Draft draft;
    draft.spec.set("name", static_cast<int>(name));
    const std::string inputs = begin_product(draft, step, outputs);
    emit(fmt::format("Project<Config, {}, {}>", inputs, end_product(draft, step, outputs)), draft);
  }

  void head() {
    const int outputs = round_up(config_.vocabulary, 2);
    Draft draft;
    draft.spec.set("vocabulary", config_.vocabulary)
        .set("soft_cap", static_cast<float>(config_.head.soft_cap));
    emit(fmt::format("Head<Config, {}>",
                     begin_product(draft, {{config_.head.weight}, nullptr, config_.hidden}, outputs)),
         draft);
    need_packets(mega::ballots_channel, 4 * (blocks_ + 1));
  }

  void lower(const Attention& step) {
    const int group = step.query_heads / step.kv_heads;
    if (const int most = 8 * std::min(256 / round_up(step.head_dim, 16), 4);
        group > most)  // a warp has registers for
      fail<Unavailable>("it takes at most {} query heads of {} dims to a KV head, and the model has {}", most,
                        step.head_dim, group);
    const auto layout = ops::Definition<DecodeAttentionSpec>::plan(
        {DType::bf16, step.query_heads, step.kv_heads, step.head_dim}, Arch::sm_90a);
    const int head_tiles = ops::HeadShape{DType::bf16, step.head_dim}.tiles(group, 1) + 2;
    need_scratch(head_tiles * ops::warp_size * ops::chunk_bytes +
                 mega::attention_warps * group * layout.record_floats * 4);
    need_blocks(step.kv_heads);
    need_packets(mega::partials_channel, blocks_ * group * mega::record_packets(step.head_dim));
    need_packets(mega::mixed_channel, step.outputs() / 2);

    Draft draft;
    const std::vector<double>& frequencies = step.rotation.frequencies_at(reach_);
    const int rotary_dim = 2 * static_cast<int>(frequencies.size());
    ops::Rotary{RopeSpec{.head_dim = step.head_dim,
                         .rotary_dim = rotary_dim,
                         .pairing_dim = rotary_dim,
                         .frequencies = frequencies,
                         .scale = step.rotation.scale}}
        .configure(draft.spec);
    describe(draft.spec, step.query_norm);
    draft.spec.set("Element", DType::bf16)
        .set("Cached", DType::bf16)
        .set("kv_heads", step.kv_heads)
        .set("heads_per_block", group)
        .set("window", step.window)
        .set("gated", step.gated)
        .set("head_norms", step.query_norm.weight != nullptr)
        .set("attention_scale", static_cast<float>(step.scale))
        .set("soft_cap", 0.0F)
        .set("padded_dim", layout.padded_dim)
        .set("row_pitch", layout.row_pitch)
        .set("record_floats", layout.record_floats);
    const Draft merge = draft;
    draft.add(operands_of(step));
    emit("Attend<Config>", draft);
    emit("Merge<Config>", merge);
  }

  mega::AttentionOperands operands_of(const Attention& step) const {
    if (placement_ == nullptr) return {};
    const auto& [group, keys, values] = placement_->memory[step];
    return {place(step.query_norm.weight), place(step.key_norm), keys.data, values.data,
            static_cast<const int*>(placement_->page_tables.slice(0, group, group + 1).data)};
  }

  void lower(const Delta& step) {
    need_scratch(2 * step.outputs() + mega::workers * (4 * step.key_dim + 32));
    need_packets(mega::mixed_channel, step.outputs() / 2);
    Draft draft;
    describe(draft.spec, step);
    draft.spec.set("Element", DType::bf16);
    draft.add(mega::DeltaOperands{static_cast<const float*>(place(step.a_log)),
                                  static_cast<const float*>(place(step.dt_bias)),
                                  static_cast<float*>(slots_of(step).state.data)});
    emit("Recur<Config>", draft);
  }

  const ModelConfig& config_;
  Reach reach_;
  int blocks_;
  const Placement* placement_;
  Step last_norm_{config_.head.norm};
  std::vector<const Step*> steps_;
  std::size_t index_ = 0;

  bool carries_ = !config_.steps_of<PostNorm>().empty();
  int carried_in_ = mega::no_channel;
  int carried_at_ = 0;

  PhaseList list_;
  std::map<std::pair<std::string, std::string>, std::size_t> numbers_;
  std::vector<std::string> types_;
};

}  // namespace

PhaseList PhaseList::of(const ModelConfig& config, Reach reach, int blocks, const Placement* placement) {
  if (config.is_packed()) fail<Unavailable>("it takes weights in bf16, and the model is quantised");
  return Lowering{config, reach, blocks, placement}.run();
}

}  // namespace kjit::models
