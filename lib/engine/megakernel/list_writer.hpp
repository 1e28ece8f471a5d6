// Puts a PhaseList together, entry by entry, on a walk through a model's steps.
#pragma once

#include <bit>

#include "engine/megakernel/expert_block.hpp"
#include "engine/megakernel/phase_list.hpp"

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

void describe(Config& spec, const DeltaNet& step);
void describe(Config& spec, const Mamba& step);
void describe(Config& spec, const Norm& step, const std::string& prefix = "");

class ListWriter {
 public:
  ListWriter(const ModelConfig& its_config, BlockRoom its_room, MegakernelShape its_shape,
             const Placement* its_placement)
      : config{its_config}, room{its_room}, shape{std::move(its_shape)}, placement{its_placement} {}

  /// Calls `lower` with each step's op as its own type, and then with the head's norm and projection.
  void walk(const auto& lower) {
    for (; layer_ <= config.layers.size(); ++layer_) {
      experts_ = ExpertBlock::of(layer());
      require_chain();
      for (const Step& each : layer()) {
        if (!experts_.speaks_for(each)) std::visit(lower, (step_ = &each)->op);
      }
    }
  }

  const Step& step() const { return *step_; }
  const ExpertBlock& experts() const { return experts_; }
  bool is_in_head() const { return layer_ == config.layers.size(); }

  // The ops that write this step's input and that read its output, if they are of that kind.
  template <class Kind>
  const Kind* writer() const {
    return step_->input != Value::hidden ? writer_of(layer(), step_->input)->as<Kind>() : nullptr;
  }
  template <class Kind>
  const Kind* reader() const {
    return !step_->adds() ? reader_of(layer(), step_->output)->as<Kind>() : nullptr;
  }

  /// The place among the taps of the hidden state that this norm reads, or -1.
  int tap(const Norm* norm) const;

  /// That has an attention's inputs. One that lends its keys keeps them for the rest of the step.
  int channel_of(const Attention& step) const;

  /// The first to run of the next layer's, if there is one.
  const Projection* next_projection() const;

  // Null with no placement.
  const void* place(const Weight& weight) const;
  void* first_slot(const void* op, int part) const;

  void need_scratch(int bytes);
  void need_packets(int channel, int packets);

  /// `type` calls its spec `Config`.
  void emit(const std::string& type, const Entry& entry);

  PhaseList finish();

  const ModelConfig& config;
  const BlockRoom room;
  const MegakernelShape shape;
  const Placement* const placement;
  PhaseList made;
  std::map<int, int> sent_at;  // the phase of the latest inputs of an attention, by their channel

 private:
  const Layer& layer() const { return is_in_head() ? head_ : config.layers[layer_]; }

  /// A phase's inputs are the outputs of the one before.
  void require_chain() const;

  Layer head_{{config.head.norm, Value::hidden, Value{1}},
              {Projection{{config.head.weight}, nullptr, config.hidden}, Value{1}, Value{2}}};
  std::size_t layer_ = 0;
  const Step* step_ = nullptr;
  ExpertBlock experts_;
  std::map<std::pair<std::string, std::string>, std::size_t> numbers_;
  std::vector<std::string> types_;
};

}  // namespace kjit::models
