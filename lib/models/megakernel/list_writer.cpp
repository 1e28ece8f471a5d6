#include "models/megakernel/list_writer.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/math.hpp"
#include "core/text.hpp"

namespace kjit::models {

void describe(Config& spec, const Delta& step) {
  spec.set("key_heads", step.key_heads)
      .set("value_heads", step.value_heads)
      .set("key_dim", step.key_dim)
      .set("value_dim", step.value_dim)
      .set("conv_width", step.conv_width)
      .set("query_scale", static_cast<float>(1 / std::sqrt(step.key_dim)));
}

void describe(Config& spec, const Norm& step, const std::string& prefix) {
  spec.set(prefix + "epsilon", static_cast<float>(step.epsilon))
      .set(prefix + "one_plus", step.kind == NormWeight::one_plus);
}

ListWriter::ListWriter(const ModelConfig& its_config, MegakernelShape its_shape,
                       const Placement* its_placement)
    : config{its_config}, shape{its_shape}, placement{its_placement} {
  for (const Layer& layer : config.layers) {
    for (const Step& step : layer) steps_.push_back(&step);
  }
  steps_.push_back(&last_norm_);
}

const void* ListWriter::place(const Weight& weight) const {
  return placement != nullptr ? placement->weights[weight].data : nullptr;
}

DeviceMemory::Slots ListWriter::slots_of(const Delta& step) const {
  return placement != nullptr ? placement->memory[step] : DeviceMemory::Slots{};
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
