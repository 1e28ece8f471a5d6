// Puts a PhaseList together, entry by entry, on a walk through a model's steps.
#pragma once

#include <bit>

#include "models/megakernel/phase_list.hpp"

namespace kjit::models {

namespace mega = device::megakernel;

/// One entry of the list, as it is put together.
struct Entry {
  template <class Operands>
  void add(const Operands& operands) {
    const auto more = std::bit_cast<std::array<mega::Word, sizeof(Operands) / sizeof(mega::Word)>>(operands);
    words.insert(words.end(), more.begin(), more.end());
  }

  Config spec;
  std::vector<mega::Word> words;
};

void describe(Config& spec, const Delta& step);
void describe(Config& spec, const Norm& step, const std::string& prefix = "");

class ListWriter {
 public:
  ListWriter(const ModelConfig& its_config, MegakernelShape its_shape, const Placement* its_placement);

  /// Calls `lower` with each step as its own type, the head's norm included.
  void walk(const auto& lower) {
    for (; index_ < steps_.size(); ++index_) std::visit(lower, *steps_[index_]);
  }

  /// The step so far from this one, if it is of that kind.
  template <class Kind>
  const Kind* near(int distance) const {
    return index_ + distance < steps_.size() ? std::get_if<Kind>(steps_[index_ + distance]) : nullptr;
  }

  // Null with no placement.
  const void* place(const Weight& weight) const;
  DeviceMemory::Slots slots_of(const Delta& step) const;

  void need_scratch(int bytes);
  void need_packets(int channel, int packets);

  /// `type` calls its spec `Config`.
  void emit(const std::string& type, const Entry& entry);

  PhaseList finish();

  const ModelConfig& config;
  const MegakernelShape shape;
  const Placement* const placement;
  PhaseList made;

 private:
  Step last_norm_{config.head.norm};
  std::vector<const Step*> steps_;
  std::size_t index_ = 0;
  std::map<std::pair<std::string, std::string>, std::size_t> numbers_;
  std::vector<std::string> types_;
};

}  // namespace kjit::models
