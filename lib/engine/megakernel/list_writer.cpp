#include "engine/megakernel/list_writer.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "core/text.hpp"

namespace kjit::models {

namespace {

void describe_convolution(Config& spec, const auto& step) {
  spec.set("conv_width", step.conv_width)
      .set("first_channel", step.first_channel())
      .set("channels", step.channels())
      .set("conv_biased", step.conv_bias != nullptr);
}

}  // namespace

void describe(Config& spec, const DeltaNet& step) {
  describe_convolution(spec, step);
  spec.set("key_heads", step.key_heads)
      .set("value_heads", step.value_heads)
      .set("key_dim", step.key_dim)
      .set("value_dim", step.value_dim)
      .set("query_scale", static_cast<float>(1 / std::sqrt(step.key_dim)));
  spec.set("norm_heads", step.value_heads)
      .set("norm_dim", step.value_dim)
      .set("first_gate", step.channels())
      .set("gate_first", false);
}

void describe(Config& spec, const Mamba& step) {
  describe_convolution(spec, step);
  spec.set("heads", step.heads)
      .set("groups", step.groups)
      .set("head_dim", step.head_dim)
      .set("state_dim", step.state_dim);
  spec.set("norm_heads", step.groups)
      .set("norm_dim", step.outputs() / step.groups)
      .set("first_gate", 0)
      .set("gate_first", true);
}

void describe(Config& spec, const Norm& step, const std::string& prefix) {
  spec.set(prefix + "epsilon", static_cast<float>(step.epsilon))
      .set(prefix + "one_plus", step.kind == NormWeight::one_plus);
}

void ListWriter::require_chain() const {
  Value latest = Value::hidden;
  bool after_projection = false;
  for (const Step& each : layer()) {
    if (experts_.holds(each) && latest == Value::hidden) continue;
    const bool is_norm = each.as<Norm>() != nullptr;
    const bool reads_hidden = each.input == Value::hidden;
    const Step* reader = reader_of(layer(), each.output);
    const bool feeds_gate = reader != nullptr && reader->as<TokenGate>() != nullptr;
    const bool fits = each.as<Gather>() != nullptr || each.as<Keep>() != nullptr ? reads_hidden
                      : is_norm ? (reads_hidden ? !each.adds() : each.adds() && after_projection)
                      : each.as<Projection>() != nullptr
                          ? reads_hidden == feeds_gate
                          : after_projection && !each.adds() && each.as<Moe>() == nullptr;
    if (std::exchange(latest, each.output) != each.input || !fits || each.side)
      fail<Unavailable>(
          "it takes blocks that each run from a norm of the hidden state to a sum, with no side branch");
    after_projection = each.as<Projection>() != nullptr && !each.adds();
  }
}

int ListWriter::tap(const Norm* norm) const {
  const auto found = std::ranges::find(shape.taps, static_cast<int>(layer_) - 1);
  const bool is_first = norm != nullptr && norm == layer()[0].as<Norm>();
  return is_first && found != shape.taps.end() ? static_cast<int>(found - shape.taps.begin()) : -1;
}

int ListWriter::channel_of(const Attention& step) const {
  std::vector<const Attention*> lenders;
  for (const Attention* each : config.ops_of<Attention>()) {
    if (each->lender && std::ranges::count(lenders, &config.owner_of(*each)) == 0)
      lenders.push_back(&config.owner_of(*each));
  }
  if (lenders.size() > 2) fail<Unavailable>("it takes at most two layers that lend their keys");
  const auto found = std::ranges::find(lenders, &step);
  return found == lenders.end() ? mega::projected_channel
                                : mega::lent_channel + static_cast<int>(found - lenders.begin());
}

const Projection* ListWriter::next_projection() const {
  if (layer_ + 1 >= config.layers.size()) return nullptr;
  for (const Step& each : config.layers[layer_ + 1]) {
    if (const auto* op = each.as<Projection>()) return op;
  }
  return nullptr;
}

const void* ListWriter::place(const Weight& weight) const {
  return placement != nullptr ? placement->weights[weight].data : nullptr;
}

void* ListWriter::first_slot(const void* op, int part) const {
  return placement != nullptr ? placement->storage.of(op).slots[part].data : nullptr;
}

void ListWriter::need_scratch(int bytes) {
  made.scratch_bytes = std::max(made.scratch_bytes, round_up(bytes, 16));
}
void ListWriter::need_packets(int channel, int packets) {
  made.packets[channel] = std::max(made.packets[channel], packets);
}

void ListWriter::emit(const std::string& type, const Entry& entry) {
  const std::string header = entry.spec.header();
  const auto [known, is_new] = numbers_.try_emplace({type, header}, types_.size());
  if (is_new) {
    const std::string name = fmt::format("kind_{}", known->second);
    types_.push_back(name + "::Kind");
    made.kinds += fmt::format(
        "namespace {} {{\n{}using Kind = {};\nstatic_assert(sizeof(Kind) / sizeof(Word) == {});\n}}\n\n",
        name, header.substr(header.find("struct")), type, entry.words.size());
  }
  made.words.push_back(known->second);
  made.words.insert(made.words.end(), entry.words.begin(), entry.words.end());
}

PhaseList ListWriter::finish() {
  made.words.push_back(static_cast<mega::Word>(mega::end_of_list));
  made.kinds += fmt::format("using Phases = PhaseList<{}>;\n", join(types_));
  return std::move(made);
}

}  // namespace kjit::models
