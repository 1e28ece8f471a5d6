#include <algorithm>

#include "core/fail.hpp"
#include "engine/megakernel/projection_writer.hpp"
#include "ops/experts/route_experts.hpp"
#include "ops/program_of.hpp"

namespace kjit::models {
namespace {

using mega::Phase;

constexpr int least_width = 32;
constexpr int most_early_bytes = 80 << 10;  // for a block; more delay the exchanges

class MoeWriter {
 public:
  MoeWriter(ListWriter& list, ProjectionWriter& projections, const Moe& step)
      : list_{list}, projections_{projections}, step_{step} {
    if (step.width % least_width != 0)
      fail<Unavailable>("it takes experts whose width is a multiple of {}, and the model has {}", least_width,
                        step.width);
    if (block_.expand != nullptr && block_.expand->gate && !block_.expand->applies_gate())
      fail<Unavailable>("it takes a shared expert whose gate and up projections have one format");
  }

  void write() {
    route();
    projections_.end_phase();
    expand();
    projections_.end_phase();
    contract();
    projections_.end_step(block_.post_norm == nullptr);
    if (block_.post_norm != nullptr) projections_.add_later(block_);
  }

 private:
  void route() {
    project(step_.router, Phase::route, {.norm = block_.router_norm},
            [&](Entry& /*entry*/, const ProductPlan& plan) {
              list_.need_packets(mega::routed_channel, plan.first_output + plan.outputs);
              return "SentLogits<Config>";
            });
    if (block_.expand != nullptr)
      send(*block_.expand, Phase::none, {.norm = block_.mlp_norm}, mega::inner_channel, inner_);
    if (block_.into != nullptr)
      send(*block_.into, Phase::none, {.norm = block_.experts_norm}, mega::projected_channel);
  }

  void expand() {
    if (block_.contract != nullptr)
      send(*block_.contract, Phase::mlp_in, {.channel = mega::inner_channel, .first = inner_},
           mega::shared_channel);
    choose(block_.contract != nullptr ? Phase::none : Phase::mlp_in);
    const int channel = block_.into != nullptr ? mega::projected_channel : mega::no_channel;
    project(gate_up_, Phase::none, {true, 2, block_.experts_norm, channel},
            [&](Entry& entry, const ProductPlan& plan) {
              return fmt::format("Weighted<Config, {}>",
                                 projections_.hands_over(gate_up_, down_)
                                     ? projections_.hand_over(entry, plan, down_)
                                     : projections_.send(entry, plan, mega::inner_channel));
            });
  }

  void contract() {
    const ProjectionWriter::Wiring inner{.routed = true, .channel = mega::inner_channel};
    if (block_.post_norm != nullptr) return send(down_, Phase::mlp_out, inner, mega::hidden_channel);
    if (block_.out_of == nullptr) return add(down_, inner, 1);
    send(down_, Phase::mlp_out, inner, mega::mixed_channel);
    projections_.end_phase();
    add(*block_.out_of, {.channel = mega::mixed_channel}, 2);
  }

  /// With the shared expert's outputs, which are so many phases old.
  void add(const Projection& step, const ProjectionWriter::Wiring& wiring, int shared_age) {
    project(step, Phase::mlp_out, wiring, [&](Entry& entry, const ProductPlan& /*plan*/) {
      projections_.add_residual(entry);
      entry.spec.set("experts", step_.routing.experts)
          .set("shared_gated", step_.shared && step_.shared->gated)
          .set("shared_age", shared_age);
      return block_.contract != nullptr ? "AddedWithShared<Config>" : "AddedOutputs<Config>";
    });
  }

  /// `add_outputs(entry, plan)` gives the type of the outputs that it has added.
  void project(const Projection& step, Phase name, const ProjectionWriter::Wiring& wiring,
               const auto& add_outputs) {
    projections_.project(step, name, wiring,
                         [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
                           return fmt::format("Project<{}, {}>", product, add_outputs(entry, plan));
                         });
  }

  void send(const Projection& step, Phase name, const ProjectionWriter::Wiring& wiring, int channel,
            int first = 0) {
    project(step, name, wiring, [&](Entry& entry, const ProductPlan& plan) {
      return projections_.send(entry, plan, channel, first);
    });
  }

  ProductPlan plan_of(const Projection& step, bool routed) const {
    return ProductPlan::of(step, list_.room, list_.shape.blocks, list_.shape.width, routed)[0];
  }

  void choose(Phase name) {
    Entry entry;
    const ops::ConfigWriter writer{entry.spec};
    ops::Definition<RouteExpertsSpec>::fields(step_.routing, writer);
    entry.spec.set("name", static_cast<int>(name))
        .set("takers", std::max(plan_of(gate_up_, true).takers(), plan_of(down_, true).takers()));
    entry.add(mega::ChoiceOperands{static_cast<const float*>(list_.place(step_.bias)),
                                   static_cast<const float*>(list_.place(step_.scales)),
                                   describe_next(entry.spec)});
    list_.emit("Choose<Config>", entry);
    list_.made.top_k = std::max(list_.made.top_k, step_.routing.top_k);
  }

  /// Memory would idle until the choice, so each block brings in the start of its share of the next layer.
  const unsigned char* describe_next(Config& spec) const {
    const auto* next = list_.next_projection();
    if (next == nullptr) {
      spec.set("early_bytes", 0).set("early_pitch", 0).set("early_blocks", 0);
      return nullptr;
    }
    const ProductPlan plan = plan_of(*next, false);
    const Source& matrix = *next->slabs[0];
    const auto pitch = static_cast<int>(matrix.bytes() / matrix.shape[0] * plan.outputs_per_block);
    spec.set("early_bytes", std::min(pitch, most_early_bytes))
        .set("early_pitch", pitch)
        .set("early_blocks", plan.outputs / plan.outputs_per_block);
    return static_cast<const unsigned char*>(list_.place(next->slabs[0]));
  }

  ListWriter& list_;
  ProjectionWriter& projections_;
  const Moe& step_;
  const ExpertBlock& block_ = list_.experts();
  int inner_ = step_.routing.top_k * step_.width;
  Projection gate_up_{{step_.gate_up}, step_.gate_up_bias, step_.inputs(), inner_, step_.gate, {},
                      step_.change};
  Projection down_{{step_.down}, step_.down_bias, inner_, step_.inputs()};
};

}  // namespace

void ProjectionWriter::write(const Moe& step) { MoeWriter{list_, *this, step}.write(); }

}  // namespace kjit::models
