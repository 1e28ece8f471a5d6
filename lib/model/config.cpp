#include "model/config.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "core/json_file.hpp"
#include "core/text.hpp"
#include "model/adapter.hpp"
#include "model/families/table.hpp"
#include "model/formats/scheme.hpp"
#include "model/generation.hpp"

namespace kjit::models {
namespace {

/// Neighbouring parts that are packed alike stay together.
std::vector<Weight> slabs_of(const Source& whole, const Gate& gate, const auto& packing_of) {
  std::vector<Source> slabs;
  for (const Source::Part& part : whole.parts) {
    std::optional<Packing> packing = packing_of(part);
    const bool shares_scales = packing && ops::scales_of(packing->format) == ops::ScaleKind::block;
    if (slabs.empty() || slabs.back().packing != packing ||
        (shares_scales && slabs.back().rows() % device::strip_rows != 0))
      slabs.push_back({.packing = std::move(packing), .widened = whole.widened});
    slabs.back().parts.push_back(part);
    slabs.back().shape = {padded_rows(slabs.back().rows()), whole.shape[1]};
  }
  if (slabs.size() == 1 && slabs[0].packing)
    slabs[0].packing->format.gated = gate && whole.rows() % (2 * device::strip_rows) == 0;
  std::vector<Weight> weights;
  weights.reserve(slabs.size());
  for (Source& slab : slabs) weights.push_back(std::make_shared<Source>(std::move(slab)));
  return weights;
}

/// One launch serves all experts, so both stacks must have one format.
void pack_experts(Moe& step, const auto& packing_of) {
  const std::string first = quote(step.gate_up->parts[0].name);
  int group_size = 0;
  for (const Weight& stack : {step.gate_up, step.down})
    group_size = std::max(group_size,
                          packing_of(stack->parts[0]).value_or(Packing{{.group_size = 0}}).format.group_size);
  const auto in_groups = [&](const Source::Part& part) {  // a whole row may be just one of them
    std::optional<Packing> own = packing_of(part);
    if (own && is_integer(ops::type_of(own->format)) && own->format.group_size == 0 &&
        part.shape[1] <= group_size)
      own->format.group_size = group_size;
    // transformers rounds no expert's inputs. The GPU does so for speed, unless each has a scale of its own.
    if (own && own->inputs) own->inputs->on_cpu = false;
    if (own && own->inputs && own->inputs->scale) own->inputs.reset();
    return own;
  };
  const std::optional<Packing> packing = in_groups(step.gate_up->parts[0]);
  if (packing && !packing->order.empty()) fail("{}: experts with reordered inputs are not supported", first);
  for (Weight* stack : {&step.gate_up, &step.down}) {
    Source source = **stack;
    for (const Source::Part& part : source.parts) {
      if (in_groups(part) != packing)
        fail("{} differs in format from {}, and a layer's experts must have one", quote(part.name), first);
    }
    source.packing = packing;
    if (packing) source.packing->format.gated = step.gate && stack == &step.gate_up;
    *stack = std::make_shared<Source>(std::move(source));
  }
}

}  // namespace

std::vector<Weight> matrices_of(const Step& step) {
  std::vector<Weight> all;
  for_each_projection(
      step, [&](const Projection& own) { all.insert(all.end(), own.slabs.begin(), own.slabs.end()); });
  if (const auto* mla = step.as<Mla>()) all.push_back(mla->expansion);
  if (const auto* moe = step.as<Moe>()) all.insert(all.end(), {moe->gate_up, moe->down});
  return all;
}

ModelConfig ModelConfig::load(const fs::path& folder) {
  if (std::error_code ignored; has_adapter(folder) && !fs::exists(folder / "config.json", ignored))
    fail(
        "{} has an adapter alone: put its base model's files beside it, or use the Python package, which "
        "finds them",
        quote(folder.native()));
  ModelConfig config = with_json_file(folder / "config.json", describe_model);
  config.end_tokens = read_end_tokens(folder);
  config.scheme = read_scheme(folder, config.unused);
  return config;
}

void ModelConfig::pack(const std::function<std::optional<Packing>(const Source::Part&)>& packing_of) {
  for (Layer& layer : layers) {
    for (Step& step : layer) {
      for_each_projection(
          step, [&](Projection& own) { own.slabs = slabs_of(*own.slabs[0], own.gate, packing_of); });
      if (auto* mla = std::get_if<Mla>(&step.op))
        mla->expansion = slabs_of(*mla->expansion, {}, packing_of)[0];
      if (auto* moe = std::get_if<Moe>(&step.op)) pack_experts(*moe, packing_of);
    }
  }
  if (head.weight && !is_tied() && !head.weight->origin)
    head.weight = slabs_of(*head.weight, {}, packing_of)[0];
}

void ModelConfig::pack_as_declared() {
  if (!scheme) return;
  if (!scheme->skips("lm_head")) tie(false);
  pack([&](const Source::Part& part) -> std::optional<Packing> {
    const StoredModule module{(part.fused && !part.is_in_stack() ? *part.fused : part).name, part.shape};
    if (scheme->skips(module.name)) return {};
    return scheme->describe(module).declared_packing();
  });
}

bool ModelConfig::is_packed() const {
  return std::ranges::any_of(weights(), [](const Weight& weight) { return weight->packing.has_value(); });
}

std::vector<Weight> ModelConfig::matrices() const {
  std::vector<Weight> all;
  for (const Layer& layer : layers) {
    for (const Step& step : layer) std::ranges::move(matrices_of(step), std::back_inserter(all));
  }
  return all;
}

std::int64_t ModelConfig::projection_bytes() const {
  std::int64_t bytes = 0;
  for (const Weight& matrix : matrices()) bytes += matrix->bytes();
  for (const Moe* step : ops_of<Moe>()) {
    const auto& [experts, top_k] = std::tie(step->routing.experts, step->routing.top_k);
    bytes -= (step->gate_up->bytes() + step->down->bytes()) / experts * (experts - top_k);
  }
  return bytes;
}

void ModelConfig::tie(bool tied) {
  Source own = *lookup.table;
  own.parts[0].name = "lm_head.weight";
  head.weight = tied ? lookup.table : std::make_shared<Source>(std::move(own));
}

std::vector<Weight> ModelConfig::weights() const {
  std::vector<Weight> all{lookup.table, head.norm.weight, is_tied() ? nullptr : head.weight};
  for (const Layer& layer : layers) {
    std::vector<Weight> last;  // after the layer's norms and projections
    for (const Step& step : layer) {
      if (const auto* norm = step.as<Norm>()) all.insert(all.end(), {norm->weight, norm->rescale});
      for_each_projection(step, [&](const Projection& own) {
        all.insert(all.end(), own.slabs.begin(), own.slabs.end());
        all.push_back(own.bias);
      });
      std::visit(
          [&](const auto& op) {
            if constexpr (requires { op.weights(); })
              std::ranges::copy(op.weights(), std::back_inserter(last));
          },
          step.op);
    }
    all.insert(all.end(), last.begin(), last.end());
  }
  std::set<Weight> seen{nullptr};
  std::erase_if(all, [&](const Weight& weight) { return !seen.insert(weight).second; });
  return all;
}

std::vector<std::pair<const void*, State>> ModelConfig::states() const {
  std::vector<std::pair<const void*, State>> all;
  for_each_op([&](const auto& op) {
    if constexpr (requires { op.state(); }) {
      if (State own = op.state(); !own.of_token.empty() || !own.of_sequence.empty())
        all.emplace_back(&op, std::move(own));
    }
  });
  if (kept_width > 0)
    all.emplace_back(nullptr, State{{Dims{1, kept_width}}, all[0].second.window, {}, {.exact = true}});
  return all;
}

const Attention& ModelConfig::owner_of(const Attention& step) const {
  if (!step.lender) return step;
  return *std::ranges::find_if(layers[*step.lender], [](const Step& each) {
            return each.as<Attention>();
          })->as<Attention>();
}

bool ModelConfig::is_recurrent() const {
  return std::ranges::any_of(states(), [](const auto& kept) { return !kept.second.of_sequence.empty(); });
}

std::vector<Reach> ModelConfig::reaches(int length) const {
  return reach_of(length) == Reach::far ? std::vector{Reach::near, Reach::far} : std::vector{Reach::near};
}

void ModelConfig::require_tokens(std::span<const int> tokens) const {
  if (tokens.empty()) fail("the prompt is empty");
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocabulary)
      fail("the token id {}, at index {}, is out of range: the vocabulary has 0 to {}", tokens[i], i,
           vocabulary - 1);
  }
}

}  // namespace kjit::models
