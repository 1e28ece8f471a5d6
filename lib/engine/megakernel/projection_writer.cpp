#include "engine/megakernel/projection_writer.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/fail.hpp"
#include "engine/composed/plan.hpp"
#include "kernels_src/megakernel/packed_boxes.h"
#include "ops/quant/quant_linear.hpp"

namespace kjit::models {
namespace {

using mega::Phase;

/// What a matrix wants done to its inputs.
struct InputForm {
  bool operator==(const InputForm&) const = default;

  std::vector<int> order;
  std::optional<InputRounding> rounding;
  bool packed = false;
  bool magnified = false;
};

InputForm form_of(const Source& matrix) {
  if (!matrix.packing) return {};
  const bool rounded = activation_for(*matrix.packing, Arch::sm_90a) != Activation::floating;
  return {matrix.packing->order, rounded ? matrix.packing->inputs : std::nullopt, true,
          matrix.packing->format.sparsity == Sparsity::none && !matrix.packing->format.fp4};
}

void describe_form(Config& spec, const InputForm& form, const std::string& prefix = "") {
  spec.set(prefix + "packed", form.packed).set(prefix + "magnified", form.magnified);
}

/// Appends the item if it is new.
template <class T>
int index_in(std::vector<T>& items, const T& item) {
  const auto index = static_cast<int>(std::ranges::find(items, item) - items.begin());
  if (index == std::ssize(items)) items.push_back(item);
  return index;
}

}  // namespace

ProjectionWriter::ProjectionWriter(ListWriter& list) : list_{list} {
  carries_ = std::ranges::any_of(list.config.layers | std::views::join,
                                 [](const Step& step) { return step.as<Norm>() != nullptr && step.adds(); });
}

std::string ProjectionWriter::add_weights(Entry& entry, const Projection& step, const Weight& slab,
                                          const ProductPlan& plan) {
  const auto* bias = static_cast<const bf16*>(list_.place(step.bias));
  if (bias != nullptr) bias += plan.first_output;
  plan.configure(entry.spec);
  describe_form(entry.spec, form_of(*slab));
  entry.spec.set("inputs", step.inputs).set("biased", step.bias != nullptr);
  step.gate.add_to(entry.spec, "Gate");
  step.change.add_to(entry.spec);
  list_.need_scratch(plan.scratch_bytes);
  if (!slab->packing) {
    entry.spec.set("sparse", false);
    entry.add(mega::PlainOperands{bias, list_.place(slab)});
    return "PlainWeights<Config>";
  }
  packed_shape_of(*slab).configure(entry.spec);
  const int maps = index_in(list_.made.maps, PackedMaps{slab->packing->format, slab->shape, slab->stack});
  mega::PackedOperands operands{bias, maps * mega::PackedBoxes::count};
  if (list_.placement != nullptr) {
    const DeviceWeights::Tensors& own = list_.placement->weights.tensors(slab);
    std::ranges::transform(
        std::array{own.values, own.scales, own.zeros ? own.zeros : own.scales}, operands.places, [&](const TensorView& array) {
          return static_cast<int>(list_.placement->weights.offset_of(array) / mega::place_bytes);
        });
  }
  entry.add(operands);
  return "PackedWeights<Config>";
}

std::string ProjectionWriter::add_source(Entry& entry, const Projection& step, const Weight& slab,
                                         const Wiring& wiring, bool leads) {
  entry.spec.set("inputs", step.inputs)
      .set("parts", static_cast<int>(step.inputs / slab->shape[1]))
      .set("input_pitch", input_pitch(*slab, step.inputs));
  std::string source = add_plain_source(entry, wiring, leads);
  const InputForm form = form_of(*slab);
  const auto own =
      list_.placement != nullptr ? list_.placement->weights.tensors(slab) : DeviceWeights::Tensors{};
  describe_form(entry.spec, form);
  if (!form.order.empty()) {
    entry.add(mega::OrderOperands{static_cast<const int*>(own.order.data)});
    return fmt::format("Reordered<Config, {}>", source);
  }
  if (!form.rounding) return source;
  const Activation activation = activation_for(*slab->packing, Arch::sm_90a);
  entry.spec.set("rounds_to_fp8", activation == Activation::fp8)
      .set("largest_activation", ops::largest_activation(activation))
      .set("rounds_groups", form.rounding->group_size != 0)
      .set("fixed_rounding", form.rounding->scale.has_value());
  entry.add(mega::RoundingOperands{static_cast<const float*>(own.input_scale.data)});
  return fmt::format("Rounded<Config, {}>", source);
}

std::string ProjectionWriter::add_plain_source(Entry& entry, const Wiring& wiring, bool leads) {
  entry.spec.set("age", wiring.age).set("first_input", wiring.inner.value_or(0));
  if (wiring.inner) {
    entry.spec.set("from", int{mega::inner_channel});
    return "Received<Config>";
  }
  if (const Norm* norm = list_.writer<Norm>()) return add_norm(entry, *norm, leads);
  if (const DeltaNet* delta = list_.writer<DeltaNet>()) {
    describe(entry.spec, *delta);
    describe(entry.spec, delta->output_norm);
    entry.add(mega::NormOperands{list_.place(delta->output_norm.weight)});
    return "GatedHeads<Config>";
  }
  const auto* before = list_.writer<Projection>();
  entry.spec.set("from", int{reads_mixer() ? mega::mixed_channel : mega::inner_channel});
  if (before == nullptr || !before->gate || before->applies_gate()) return "Received<Config>";
  before->gate.add_to(entry.spec, "EarlierGate");
  return "ReceivedUngated<Config>";
}

std::string ProjectionWriter::add_norm(Entry& entry, const Norm& norm, bool leads) {
  describe(entry.spec, norm);
  entry.spec.set("carried_to", carries_ && leads ? next_carried() : int{mega::no_channel});
  entry.add(mega::NormOperands{list_.place(norm.weight)});
  entry.spec.set("tap", leads ? list_.tap() : -1);
  if (post_norm_ == nullptr) return "NormedHidden<Config>";
  describe(entry.spec, *post_norm_, "post_");
  entry.spec.set("carried_from", carried_in_).set("carried_age", list_.made.phases - carried_at_);
  entry.add(mega::PostNormOperands{list_.place(post_norm_->weight)});
  return "NormedSum<Config>";
}

int ProjectionWriter::next_carried() const {
  return mega::carried_channel + (carried_in_ == mega::carried_channel ? 1 : 0);
}

void ProjectionWriter::add_residual(Entry& entry) const {
  if (carries_) fail<Unavailable>("it takes a norm after every block or after none, and the model has both");
  entry.spec.set("hidden_age", list_.made.phases - hidden_at_);
}

std::string ProjectionWriter::add_outputs(Entry& entry, const Projection& step, const ProductPlan& plan) {
  if (list_.step().adds()) {
    add_residual(entry);
    return "AddedOutputs<Config>";
  }
  if (const auto* next = list_.reader<Projection>(); next != nullptr && hands_over(step, *next))
    return hand_over(entry, plan, *next);
  const int channel = feeds_mixer()                     ? mega::projected_channel
                      : list_.reader<Norm>() != nullptr ? mega::hidden_channel
                                                        : mega::inner_channel;
  list_.need_packets(channel, (plan.first_output + plan.outputs) / 2);
  entry.spec.set("to", channel);
  const DeltaNet* delta = list_.reader<DeltaNet>();
  if (delta == nullptr || plan.first_output >= delta->channels()) return "SentOutputs<Config>";
  describe(entry.spec, *delta);
  entry.add(mega::ConvolutionOperands{list_.place(delta->taps), list_.first_slot(delta, 0)});
  return "ConvolvedOutputs<Config>";
}

bool ProjectionWriter::hands_over(const Projection& step, const Projection& next) const {
  if ((step.gate ? !step.applies_gate() : step.slabs.size() > 1) || step.outputs % mega::slice_inputs != 0) return false;
  const InputForm form = form_of(*next.slabs[0]);
  return are_published(next.inputs, list_.shape.width) && form.order.empty() && !form.rounding;
}

std::string ProjectionWriter::hand_over(Entry& entry, const ProductPlan& plan, const Projection& next) {
  describe_form(entry.spec, form_of(*next.slabs[0]), "next_");
  senders_ = plan.takers();
  list_.need_packets(mega::handed_channel, list_.shape.width * plan.outputs / 4);
  list_.need_packets(mega::block_flags_channel, list_.shape.blocks);
  return "PublishedOutputs<Config>";
}

bool ProjectionWriter::reads_mixer() const {
  return list_.writer<Attention>() != nullptr || list_.writer<DeltaNet>() != nullptr;
}
bool ProjectionWriter::feeds_mixer() const {
  return list_.reader<Attention>() != nullptr || list_.reader<DeltaNet>() != nullptr;
}

void ProjectionWriter::project(const Projection& step, Phase name, const Wiring& wiring,
                               const Finish& finish) {
  const auto begin_entry = [&] {
    return Entry{Config{}.set("name", static_cast<int>(std::exchange(name, Phase::none)))};
  };
  const bool published = are_published(step.inputs, list_.shape.width);
  const int senders = std::exchange(senders_, 0);
  std::vector<InputForm> forms;
  const int form_inputs = list_.shape.width * round_up<int>(step.inputs, mega::slice_inputs);
  const auto place_form = [&](Entry& entry, int form) {
    entry.spec.set("form", published_forms_ + form)
        .set("first_published", published_inputs_ + form * form_inputs);
  };
  for (const Weight& slab : step.slabs) {
    const int form = static_cast<int>(forms.size());
    if (!published || senders > 0 || index_in(forms, form_of(*slab)) < form) continue;
    Entry entry = begin_entry();
    place_form(entry, form);
    list_.emit(fmt::format("Publish<Config, {}>", add_source(entry, step, slab, wiring, form == 0)), entry);
    list_.need_scratch(2 * input_pitch(*slab, step.inputs));
    list_.need_packets(mega::published_channel, (published_inputs_ + (form + 1) * form_inputs) / 4);
    list_.need_packets(mega::token_flags_channel, (published_forms_ + form + 1) * mega::max_tokens);
  }

  const std::vector<ProductPlan> plans =
      ProductPlan::of(step, list_.shape.blocks, list_.shape.width, wiring.routed);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Weight& slab = step.slabs[i];
    Entry entry = begin_entry();
    const std::string weights = add_weights(entry, step, slab, plans[i]);
    entry.spec.set("streamed", published).set("senders", senders);
    if (published) place_form(entry, index_in(forms, form_of(*slab)));
    const std::string source = senders > 0 ? "HandedOver<Config>"
                               : published ? "Published<Config>"
                                           : add_source(entry, step, slab, wiring, i == 0);
    list_.emit(finish(entry, plans[i], fmt::format("Config, {}, {}", weights, source)), entry);
  }
  published_forms_ += static_cast<int>(forms.size());
  published_inputs_ += static_cast<int>(forms.size()) * form_inputs;
}

void ProjectionWriter::end_step() {
  published_forms_ = published_inputs_ = 0;
  if (carries_ && list_.writer<Norm>() != nullptr) {
    post_norm_ = nullptr;
    carried_in_ = next_carried();
    carried_at_ = list_.made.phases;
    list_.need_packets(carried_in_, list_.config.hidden / 2);
  }
  if (list_.step().adds()) hidden_at_ = list_.made.phases;
  ++list_.made.phases;
}

void ProjectionWriter::write(const Projection& step) {
  if (list_.is_in_head()) return write_head(step);
  const Phase name = feeds_mixer()                     ? Phase::mixer_in
                     : reads_mixer()                   ? Phase::mixer_out
                     : list_.writer<Norm>() != nullptr ? Phase::mlp_in
                                                       : Phase::mlp_out;
  project(step, name, {}, [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
    return fmt::format("Project<{}, {}>", product, add_outputs(entry, step, plan));
  });
  end_step();
}

void ProjectionWriter::write_head(const Projection& step) {
  project(step, Phase::head, {}, [&](Entry& entry, const ProductPlan& /*plan*/, const std::string& product) {
    list_.config.head.cap.add_to(entry.spec)
        .set("vocabulary", list_.config.vocabulary)
        .set("logits_pitch", padded_rows(list_.config.vocabulary));
    return fmt::format("Head<{}>", product);
  });
  end_step();
  list_.need_packets(mega::ballots_channel, 4 * (list_.shape.blocks + 1));
}

}  // namespace kjit::models
