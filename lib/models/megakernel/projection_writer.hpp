// A model's projections as the megakernel's phases. Norms have none: the projection after them applies them
// as it gathers its inputs.
#pragma once

#include "models/megakernel/list_writer.hpp"
#include "models/megakernel/product_plan.hpp"

namespace kjit::models {

class ProjectionWriter {
 public:
  explicit ProjectionWriter(ListWriter& list) : list_{list} {}

  void write(const Projection& step);
  void write_head();

 private:
  /// Completes a slab's entry, and gives its type from the arguments that all products have.
  using Finish =
      std::function<std::string(Entry& entry, const ProductPlan& plan, const std::string& arguments)>;

  /// An entry that publishes each form of the inputs, if they are many, and then one for each slab.
  void project(const Projection& step, mega::Phase name, const Finish& finish);

  // Each gives the type of what it has added to an entry. One source of a projection `leads`.
  std::string add_weights(Entry& entry, const Projection& step, const Weight& slab, const ProductPlan& plan);
  std::string add_source(Entry& entry, const Weight& slab, bool leads);
  std::string add_plain_source(Entry& entry, bool leads);
  std::string add_norm(Entry& entry, const Norm& norm, bool leads);
  std::string add_outputs(Entry& entry, const Projection& step, const ProductPlan& plan);

  /// Whether the next projection can multiply this one's outputs as they are, and they are many.
  bool hands_over(const Projection& step) const;

  bool mixes(int distance) const;
  int next_carried() const;

  ListWriter& list_;
  bool carries_ = !list_.config.steps_of<PostNorm>().empty();
  int carried_in_ = mega::no_channel;

  // The phases that last sent these. The first starts the hidden state.
  int carried_at_ = 0;
  int hidden_at_ = 0;

  int senders_ = 0;  // the blocks that have handed the next projection its inputs
};

}  // namespace kjit::models
