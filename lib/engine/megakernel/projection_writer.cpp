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
  bool magnified = false;
};

InputForm form_of(const Source& matrix, Arch arch) {
  if (!matrix.packing) return {};
  const bool rounded = activation_for(*matrix.packing, arch) != Activation::floating;
  return {matrix.packing->order, rounded ? matrix.packing->inputs : std::nullopt,
          matrix.packing->format.sparsity == Sparsity::none};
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
  entry.spec.set("magnified", form_of(*slab, list_.room.arch).magnified);
  entry.spec.set("inputs", step.inputs).set("biased", step.bias != nullptr);
  step.gate.add_to(entry.spec, "Gate");
  step.change.add_to(entry.spec);
  list_.need_scratch(plan.scratch_bytes);
  if (!slab->packing) {
    entry.spec.set("sparse", false);
    entry.add(mega::PlainOperands{bias, list_.place(slab)});
    return slab->bf12 ? "Bf12Weights<Config>" : "PlainWeights<Config>";
  }
  packed_shape_of(*slab).configure(entry.spec);
  const int maps =
      list_.room.is_hopper()
          ? index_in(list_.made.maps, PackedMaps{slab->packing->format, slab->shape, slab->stack})
          : 0;
  mega::PackedOperands operands{bias, maps * mega::PackedBoxes::count};
  if (list_.placement != nullptr) {
    const DeviceWeights::Tensors& own = list_.placement->weights.tensors(slab);
    std::ranges::transform(
        std::array{own.values, own.scales, own.zeros ? own.zeros : own.scales}, operands.places,
        [&](const TensorView& array) {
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
  const InputForm form = form_of(*slab, list_.room.arch);
  const auto own =
      list_.placement != nullptr ? list_.placement->weights.tensors(slab) : DeviceWeights::Tensors{};
  entry.spec.set("magnified", form.magnified);
  if (!form.order.empty()) {
    entry.add(mega::OrderOperands{static_cast<const int*>(own.order.data)});
    return fmt::format("Reordered<Config, {}>", source);
  }
  if (!form.rounding) return source;
  const Activation activation = activation_for(*slab->packing, list_.room.arch);
  entry.spec.set("rounds_to_fp8", activation == Activation::fp8)
      .set("largest_activation", ops::largest_activation(activation))
      .set("rounds_groups", form.rounding->group_size != 0)
      .set("fixed_rounding", form.rounding->scale.has_value());
  entry.add(mega::RoundingOperands{static_cast<const float*>(own.input_scale.data)});
  return fmt::format("Rounded<Config, {}>", source);
}

void ProjectionWriter::add_table(Entry& entry, const Lookup& lookup) const {
  entry.spec.set("table_scale", static_cast<float>(lookup.scale));
  entry.add(mega::TableOperands{list_.place(lookup.table)});
}

std::string ProjectionWriter::add_recurrence(Entry& entry, const auto& step) const {
  describe(entry.spec, step);
  describe(entry.spec, step.output_norm);
  entry.add(mega::NormOperands{list_.place(step.output_norm.weight)});
  return "GatedHeads<Config>";
}

std::string ProjectionWriter::add_plain_source(Entry& entry, const Wiring& wiring, bool leads) {
  entry.spec.set("first_input", wiring.first);
  if (wiring.channel != mega::no_channel) {
    entry.spec.set("from", wiring.channel);
    return "Received<Config>";
  }
  if (wiring.lookup != nullptr) {
    add_table(entry, *wiring.lookup);
    return "Embedded<Config>";
  }
  const Norm* norm = wiring.norm != nullptr ? wiring.norm : list_.writer<Norm>();
  if (norm != nullptr || list_.step().input == Value::hidden)
    return add_hidden(entry, norm, wiring.age, leads);
  if (const auto* delta = list_.writer<DeltaNet>()) return add_recurrence(entry, *delta);
  if (const auto* mamba = list_.writer<Mamba>()) return add_recurrence(entry, *mamba);
  if (const auto* gate = list_.writer<TokenGate>()) {
    describe(entry.spec, gate->norm);
    gate->gate.add_to(entry.spec, "EarlierGate");
    entry.add(mega::NormOperands{list_.place(gate->norm.weight)});
    add_table(entry, gate->own);
    return "GatedByToken<Config>";
  }
  const auto* before = list_.writer<Projection>();
  entry.spec.set("from", int{reads_mixer() ? mega::mixed_channel : mega::inner_channel});
  if (before == nullptr || !before->gate || before->applies_gate()) return "Received<Config>";
  before->gate.add_to(entry.spec, "EarlierGate");
  return "ReceivedUngated<Config>";
}

std::string ProjectionWriter::add_hidden(Entry& entry, const Norm* norm, int age, bool leads) {
  const bool is_carried = carried_in_ != mega::no_channel && post_norm_ == nullptr;
  const int carried_age = list_.made.phases - carried_at_;
  carried_now_ = carries_ && !is_carried;
  describe(entry.spec, norm != nullptr ? *norm : Norm{});
  entry.spec.set("normed", norm != nullptr)
      .set("carried_to", carried_now_ && leads ? next_carried() : int{mega::no_channel})
      .set("tap", leads ? list_.tap(norm) : -1)
      .set("from", is_carried ? carried_in_ : int{mega::hidden_channel})
      .set("age", is_carried ? carried_age : age);
  entry.add(mega::NormOperands{norm != nullptr ? list_.place(norm->weight) : nullptr});
  if (post_norm_ == nullptr) return "NormedHidden<Config>";
  describe(entry.spec, *post_norm_, "post_");
  entry.spec.set("carried_from", carried_in_)
      .set("carried_age", carried_age)
      .set("rescales", post_norm_->rescale != nullptr);
  entry.add(mega::PostNormOperands{list_.place(post_norm_->weight),
                                   static_cast<const float*>(list_.place(post_norm_->rescale))});
  if (branch_norms_[0] == nullptr) return "NormedSum<Config, OneTerm<Config>>";
  entry.add(
      mega::BranchOperands{list_.place(branch_norms_[0]->weight), list_.place(branch_norms_[1]->weight)});
  return "NormedSum<Config, TwoBranches<Config>>";
}

void ProjectionWriter::add_later(const ExpertBlock& block) {
  post_norm_ = block.post_norm;
  branch_norms_ = block.branch_norms;
}

int ProjectionWriter::next_carried() const {
  return mega::carried_channel + (carried_in_ == mega::carried_channel ? 1 : 0);
}

void ProjectionWriter::add_residual(Entry& entry) const {
  if (carries_) fail<Unavailable>("it takes a norm after every block or after none, and the model has both");
  entry.spec.set("hidden_age", list_.made.phases - hidden_at_);
}

std::string ProjectionWriter::add_convolution(Entry& entry, const ProductPlan& plan, const auto& step) const {
  if (plan.first_output >= step.first_channel() + step.channels()) return "SentOutputs<Config>";
  describe(entry.spec, step);
  entry.add(mega::ConvolutionOperands{list_.place(step.taps), list_.place(step.conv_bias),
                                      list_.first_slot(&step, 0)});
  return "ConvolvedOutputs<Config>";
}

std::string ProjectionWriter::add_outputs(Entry& entry, const Projection& step, const ProductPlan& plan) {
  if (list_.step().adds()) {
    add_residual(entry);
    return "AddedOutputs<Config>";
  }
  if (const auto* next = list_.reader<Projection>(); next != nullptr && hands_over(step, *next))
    return hand_over(entry, plan, *next);
  if (const auto* attention = list_.reader<Attention>()) {
    list_.sent_at[list_.channel_of(*attention)] = list_.made.phases;
    return send(entry, plan, list_.channel_of(*attention));
  }
  std::string type = send(entry, plan,
                          feeds_mixer()                     ? mega::projected_channel
                          : list_.reader<Norm>() != nullptr ? mega::hidden_channel
                                                            : mega::inner_channel);
  if (const auto* delta = list_.reader<DeltaNet>()) return add_convolution(entry, plan, *delta);
  if (const auto* mamba = list_.reader<Mamba>()) return add_convolution(entry, plan, *mamba);
  return type;
}

std::string ProjectionWriter::send(Entry& entry, const ProductPlan& plan, int channel, int first) {
  entry.spec.set("to", channel).set("first_output", first + plan.first_output);
  list_.need_packets(channel, (first + plan.first_output + plan.outputs) / 2);
  return "SentOutputs<Config>";
}

bool ProjectionWriter::hands_over(const Projection& step, const Projection& next) const {
  if ((step.gate ? !step.applies_gate() : step.slabs.size() > 1) || step.outputs % mega::slice_inputs != 0)
    return false;
  const InputForm form = form_of(*next.slabs[0], list_.room.arch);
  return are_published(next.inputs, list_.room, list_.shape.width) && form.order.empty() && !form.rounding;
}

std::string ProjectionWriter::hand_over(Entry& entry, const ProductPlan& plan, const Projection& next) {
  entry.spec.set("next_magnified", form_of(*next.slabs[0], list_.room.arch).magnified);
  senders_ = plan.takers();
  list_.need_packets(mega::handed_channel, list_.shape.width * plan.outputs / 4);
  list_.need_packets(mega::block_flags_channel, list_.shape.blocks);
  return "PublishedOutputs<Config>";
}

bool ProjectionWriter::reads_mixer() const {
  return list_.writer<Attention>() != nullptr || list_.writer<DeltaNet>() != nullptr ||
         list_.writer<Mamba>() != nullptr;
}
bool ProjectionWriter::feeds_mixer() const {
  return list_.reader<Attention>() != nullptr || list_.reader<DeltaNet>() != nullptr ||
         list_.reader<Mamba>() != nullptr;
}

void ProjectionWriter::project(const Projection& step, Phase name, const Wiring& wiring,
                               const Finish& finish) {
  const auto begin_entry = [&] {
    return Entry{Config{}.set("name", static_cast<int>(std::exchange(name, Phase::none)))};
  };
  const bool published = are_published(step.inputs, list_.room, list_.shape.width);
  const int senders = std::exchange(senders_, 0);
  std::vector<InputForm> forms;
  const int form_inputs = list_.shape.width * round_up<int>(step.inputs, mega::slice_inputs);
  const auto place_form = [&](Entry& entry, int form) {
    entry.spec.set("form", published_forms_ + form)
        .set("first_published", published_inputs_ + form * form_inputs);
  };
  for (const Weight& slab : step.slabs) {
    const int form = static_cast<int>(forms.size());
    if (!published || senders > 0 || index_in(forms, form_of(*slab, list_.room.arch)) < form) continue;
    Entry entry = begin_entry();
    place_form(entry, form);
    list_.emit(fmt::format("Publish<Config, {}>", add_source(entry, step, slab, wiring, form == 0)), entry);
    list_.need_scratch(2 * input_pitch(*slab, step.inputs));
    list_.need_packets(mega::published_channel, (published_inputs_ + (form + 1) * form_inputs) / 4);
    list_.need_packets(mega::token_flags_channel, (published_forms_ + form + 1) * mega::max_tokens);
  }

  const std::vector<ProductPlan> plans =
      ProductPlan::of(step, list_.room, list_.shape.blocks, list_.shape.width, wiring.routed);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Weight& slab = step.slabs[i];
    Entry entry = begin_entry();
    const std::string weights = add_weights(entry, step, slab, plans[i]);
    entry.spec.set("streamed", published).set("senders", senders);
    if (published) place_form(entry, index_in(forms, form_of(*slab, list_.room.arch)));
    const std::string source = senders > 0 ? "HandedOver<Config>"
                               : published ? "Published<Config>"
                                           : add_source(entry, step, slab, wiring, i == 0);
    list_.emit(finish(entry, plans[i], fmt::format("Config, {}, {}", weights, source)), entry);
  }
  published_forms_ += static_cast<int>(forms.size());
  published_inputs_ += static_cast<int>(forms.size()) * form_inputs;
}

void ProjectionWriter::end_phase() {
  if (std::exchange(carried_now_, false)) {
    post_norm_ = nullptr;
    branch_norms_ = {};
    carried_in_ = next_carried();
    carried_at_ = list_.made.phases;
    list_.need_packets(carried_in_, list_.config.hidden / 2);
  }
  ++list_.made.phases;
}

void ProjectionWriter::end_step(bool adds) {
  published_forms_ = published_inputs_ = 0;
  if (adds) hidden_at_ = list_.made.phases;
  end_phase();
}

void ProjectionWriter::write(const Projection& step) {
  if (list_.is_in_head()) return write_head(step);
  const Phase name = feeds_mixer()   ? Phase::mixer_in
                     : reads_mixer() ? Phase::mixer_out
                     : list_.writer<Norm>() != nullptr || list_.step().input == Value::hidden
                         ? Phase::mlp_in
                         : Phase::mlp_out;
  project(step, name, {}, [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
    return fmt::format("Project<{}, {}>", product, add_outputs(entry, step, plan));
  });
  if (const auto* gate = list_.reader<TokenGate>()) {
    project(gate->projection, Phase::none, {.lookup = &gate->embedding},
            [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
              return fmt::format("Project<{}, {}>", product, send(entry, plan, mega::mixed_channel));
            });
  }
  end_step(list_.step().adds());
}

void ProjectionWriter::describe_logits(Entry& entry) const {
  list_.config.head.cap.add_to(entry.spec)
      .set("vocabulary", list_.config.vocabulary)
      .set("logits_pitch", padded_rows(list_.config.vocabulary));
}

void ProjectionWriter::write_screen(Projection step) {
  const void* exact = list_.place(std::exchange(step.slabs[0], list_.config.head.screen));
  list_.made.head_word = static_cast<int>(list_.made.words.size());
  list_.need_packets(mega::floors_channel, 2 * list_.shape.blocks);
  project(step, Phase::head, {}, [&](Entry& entry, const ProductPlan& plan, const std::string& product) {
    const int offset = round_up(plan.scratch_bytes, 16);
    list_.need_scratch(offset + 2 * (round_up<int>(step.inputs, mega::slice_inputs) + mega::screened_rows) +
                       512);
    describe_logits(entry);
    entry.spec.set("screen_offset", offset);
    const void* bounds =
        list_.placement != nullptr ? list_.placement->weights.tensors(step.slabs[0]).bounds.data : nullptr;
    entry.add(mega::ScreenOperands{static_cast<const float*>(bounds), exact});
    return fmt::format("Screen<{}>", product);
  });
}

void ProjectionWriter::write_head(const Projection& step) {
  const bool screened =
      list_.config.head.screen && list_.shape.width == 1 && !are_published(step.inputs, list_.room, 1);
  if (screened) write_screen(step);
  project(step, screened ? Phase::none : Phase::head, {},
          [&](Entry& entry, const ProductPlan& /*plan*/, const std::string& product) {
            describe_logits(entry);
            entry.spec.set("screened", screened);
            return fmt::format("Head<{}>", product);
          });
  end_step(false);
  list_.need_packets(mega::ballots_channel, 4 * (list_.shape.blocks + 1));
}

}  // namespace kjit::models
