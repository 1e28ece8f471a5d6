// A model's projections as the megakernel's phases. Norms have none: the next projection applies them
// as it gathers its inputs.
#pragma once

#include "engine/megakernel/list_writer.hpp"
#include "engine/megakernel/product_plan.hpp"

namespace kjit::models {

class ProjectionWriter {
 public:
  explicit ProjectionWriter(ListWriter& list);

  void write(const Projection& step);

  /// Three phases: the router, and the experts' two layers. A shared expert's weights are known in advance,
  /// so its layers each come a phase earlier, while the choice is awaited.
  void write(const Moe& step);
  void write(const Norm& step) { post_norm_ = list_.step().adds() ? &step : post_norm_; }

  /// It has no phase: the projections on either side do its work.
  void write(const TokenGate& /*step*/) {}

  /// Completes a slab's entry, and gives its type from the arguments that all products have.
  using Finish =
      std::function<std::string(Entry& entry, const ProductPlan& plan, const std::string& arguments)>;

  /// For a projection that is one of several in a step.
  struct Wiring {
    bool routed = false;
    int age = 1;                     // of the hidden state, in phases
    const Norm* norm = nullptr;      // of the hidden state, which it reads. Or else it reads
    int channel = mega::no_channel;  // this,
    int first = 0;                   // from here on,
    const Lookup* lookup = nullptr;  // or this, or with none of them the step's input
  };

  /// An entry that publishes each form of the inputs, if they are many, and then one for each slab.
  void project(const Projection& step, mega::Phase name, const Wiring& wiring, const Finish& finish);

  /// For an entry that adds to the hidden state.
  void add_residual(Entry& entry) const;

  /// Whether the next projection can multiply this one's outputs as they are, and they are many.
  bool hands_over(const Projection& step, const Projection& next) const;

  /// Gives the type of an entry's outputs that do so.
  std::string hand_over(Entry& entry, const ProductPlan& plan, const Projection& next);

  /// Into a channel, from its element `first` on.
  std::string send(Entry& entry, const ProductPlan& plan, int channel, int first = 0);

  void end_phase();

  /// Ends a step's last phase.
  void end_step(bool adds);

  /// The next to read the hidden state adds the block's two branches to it.
  void add_later(const ExpertBlock& block);

 private:
  // Each gives the type of what it has added to an entry. One source of a projection `leads`.
  std::string add_weights(Entry& entry, const Projection& step, const Weight& slab, const ProductPlan& plan);
  std::string add_source(Entry& entry, const Projection& step, const Weight& slab, const Wiring& wiring,
                         bool leads);
  std::string add_plain_source(Entry& entry, const Wiring& wiring, bool leads);
  std::string add_hidden(Entry& entry, const Norm* norm, int age, bool leads);
  std::string add_recurrence(Entry& entry, const auto& step) const;
  std::string add_convolution(Entry& entry, const ProductPlan& plan, const auto& step) const;
  void add_table(Entry& entry, const Lookup& lookup) const;
  std::string add_outputs(Entry& entry, const Projection& step, const ProductPlan& plan);

  void describe_logits(Entry& entry) const;
  void write_screen(Projection step);
  void write_head(const Projection& step);
  bool reads_mixer() const;
  bool feeds_mixer() const;
  int next_carried() const;

  ListWriter& list_;
  bool carries_;                     // some norms add to the hidden state
  const Norm* post_norm_ = nullptr;  // one that has yet to
  std::array<const Norm*, 2> branch_norms_{};
  bool carried_now_ = false;  // this phase sends the hidden state on
  int carried_in_ = mega::no_channel;

  // The phases that last sent these. The first starts the hidden state.
  int carried_at_ = 0;
  int hidden_at_ = 0;

  int senders_ = 0;  // the blocks that have handed the next projection its inputs

  // What a step has published so far. Its projections overlap, so each has places of its own.
  int published_forms_ = 0;
  int published_inputs_ = 0;
};

}  // namespace kjit::models
