#include <kjit/registry/bundle.hpp>

#include <set>

#include "core/access.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/parallel.hpp"
#include "engine/composed/plan.hpp"
#include "engine/megakernel/plan.hpp"
#include "engine/weight_forms.hpp"
#include "jit/bundle.hpp"
#include "ops/quant/repack.hpp"
#include "registry/any_spec.hpp"
#include "registry/model_bundle.hpp"

namespace kjit {
namespace {

std::vector<registry::AnySpec> distinct_specs(const std::vector<std::string>& texts) {
  std::vector<registry::AnySpec> specs;
  std::set<std::string> seen;
  for (const std::string& text : texts) {
    for (registry::AnySpec& spec : registry::parse_specs(text)) {
      if (seen.insert(spec.json().dump()).second) specs.push_back(std::move(spec));
    }
  }
  return specs;
}

/// Bundles that the caller names lend their plans. Those of the environment do not, or old plans would
/// silently outlive new tuning.
Compiler compiler_for(Arch arch, CompilerOptions options) {
  if (!options.bundles) options.bundles.emplace();
  std::erase_if(*options.bundles, [&](const fs::path& folder) { return !jit::Bundle{folder}.holds(arch); });
  options.no_compile = options.no_compile.value_or(false);
  return Compiler{arch, options};
}

/// The multiprocessors of the GPUs here that take the target, or else of its best-known card.
std::vector<int> usual_grids(Arch arch) {
  std::set<int> own;
  for (const Device& device : devices()) {
    if (device.compute_capability == compute_capability(arch)) own.insert(device.multiprocessors);
  }
  if (!own.empty()) return {own.begin(), own.end()};
  // A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090.
  const std::map<int, int> known{{80, 108}, {86, 82}, {89, 128}, {90, 132}, {100, 148}, {120, 170}};
  return {known.at(compute_capability(arch))};
}

std::vector<models::MegakernelPlan> megakernels_for(const models::ModelConfig& config, Arch arch,
                                                    int blocks) {
  std::vector<models::MegakernelPlan> plans;
  for (const int width : models::megakernel_widths) {
    try {
      for (const models::Reach reach : config.reaches(config.max_positions)) {
        plans.emplace_back(config, arch, models::MegakernelShape{blocks, width, reach});
        if (width == 1) plans.emplace_back(config, arch, models::MegakernelShape{blocks, width, reach, true});
      }
    } catch (const Unavailable& error) {
      log::warn("the megakernel is left out{}: {}", width > 1 ? fmt::format(" from {} tokens on", width) : "",
                error.what());
      break;
    }
  }
  return plans;
}

}  // namespace

std::size_t write_bundle(const fs::path& folder, const BundleContents& contents,
                         const CompilerOptions& options) {
  return registry::write_model_bundle(folder, contents, {}, {}, options);
}

std::size_t registry::write_model_bundle(const fs::path& folder, const BundleContents& contents,
                                         std::span<const models::ModelConfig> given,
                                         std::span<const int> grids, const CompilerOptions& options) {
  if (distinct_specs(contents.specs).empty() && contents.programs.empty() && given.empty())
    fail("a bundle needs at least one spec or program");
  if (contents.archs.empty()) fail("a bundle needs at least one target");
  jit::Bundle::require_replaceable(folder);

  std::vector<jit::BundleItem> items;
  std::vector<Binary> binaries;
  std::set<std::string> hashes;
  const auto add = [&](const Binary& binary) -> jit::BundleItem& {
    const std::string& hash = state_of(binary).kernel_hash;
    if (hashes.insert(hash).second) binaries.push_back(binary);
    return items.emplace_back(jit::BundleItem{binary.arch(), hash});
  };
  for (const Arch arch : std::set(contents.archs.begin(), contents.archs.end())) {
    const Compiler compiler = compiler_for(arch, options);
    std::vector<models::ModelConfig> configs;
    for (const models::ModelConfig& config : given)
      configs.push_back(models::WeightForms::from_environment().applied_to(config, arch));
    std::vector<std::string> texts = contents.specs;
    for (const models::ModelConfig& config : configs)
      std::ranges::copy(
          models::ComposedPlan{config, arch, DType::bf16, config.max_positions, {.shares_keys = true}}
              .specs(),
          std::back_inserter(texts));
    const auto specs = distinct_specs(texts);
    const auto compiled = registry::compile_all(compiler, specs);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      jit::BundleItem& item = add(compiled[i]->binary());
      item.spec = specs[i].json();
      item.tuning = compiled[i]->spec().at("tuning");
      if (item.spec.find("tuning") == nullptr) item.spec_id = compiled[i]->spec_id();
    }
    for (const Module& module : compiler.compile_all(contents.programs)) add(module.binary());
    for (const Program& program : {models::tokens_program(), models::widen_program()}) {
      if (!configs.empty()) add(compiler.compile(program).binary()).spec = megakernel_item;
    }
    for (const models::ModelConfig& config : configs) {
      if (config.head.cap)
        add(compiler.compile(models::logits_program(config)).binary()).spec = megakernel_item;
      if (models::has_joint_norms(config))
        add(compiler.compile(models::joint_norm_program()).binary()).spec = megakernel_item;
      if (const auto latents = config.ops_of<models::Mla>(); !latents.empty())
        add(compiler.compile(models::latent_program(*latents[0])).binary()).spec = megakernel_item;
      std::vector<Program> packing = models::programs_for_forms(config);
      for (const models::Weight& weight : config.weights()) {
        if (weight->is_packed_on_gpu()) packing.push_back(ops::repack_program(weight->packing->format));
      }
      for (const Program& program : packing) {
        const Binary binary = compiler.compile(program).binary();
        if (!hashes.contains(state_of(binary).kernel_hash)) add(binary).spec = megakernel_item;
      }
      const auto compile = [&](const models::MegakernelPlan& plan) { return plan.compile(compiler); };
      for (const int blocks : grids.empty() ? usual_grids(arch) : std::vector(grids.begin(), grids.end())) {
        for (const Module& module : parallel_map(megakernels_for(config, arch, blocks), compile))
          add(module.binary()).spec = megakernel_item;
      }
    }
  }
  jit::Bundle::write(folder, items, binaries);
  return binaries.size();
}

}  // namespace kjit
