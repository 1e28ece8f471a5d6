#include "model/drafters/drafter_checkpoint.hpp"

#include <set>

#include "core/json_file.hpp"
#include "model/formats/scheme.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::models {
namespace {

using device::WeightType;

std::optional<Packing> rounded(const Source::Part& part, std::optional<WeightType> type, int hidden) {
  const int usual_size = std::gcd(hidden, 128);
  const int group_size = std::gcd(usual_size, static_cast<int>(part.shape[1]));
  const bool is_uneven_expert =
      part.is_in_stack() && (part.shape[0] % usual_size != 0 || group_size != usual_size);
  if (!type || part.delicate || group_size < 32 || is_uneven_expert) return {};
  Packing packing{.format = {.group_size = is_integer(*type) ? group_size : 0}, .on_load = true};
  ops::set_type(packing.format, *type);
  if (!is_integer(*type)) packing.inputs = {DType::e4m3};
  return packing;
}

/// The target's, or only for training.
bool is_spare(std::string_view name) {
  return name == "t2d" || name == "d2t" || name.starts_with("verifier_") ||
         name.ends_with("embed_tokens.weight") || name.ends_with("shared_head.head.weight") ||
         name.ends_with("rotary_emb.inv_freq") || name.ends_with("k_scale") || name.ends_with("v_scale");
}

}  // namespace

std::optional<DrafterSource> open_drafter(const fs::path& folder) {
  std::optional<DrafterSource> source;
  with_json_file(folder / "config.json", [&](const Json& json) {
    if (is_drafter(json)) source = {.json = json};
  });
  if (!source) return {};
  std::vector<std::string> notes;
  source->scheme = read_scheme(folder, notes);
  source->files = std::make_shared<Shards>(folder);
  return source;
}

std::optional<WeightType> drafter_type(const std::optional<std::string>& format, const ModelConfig& target) {
  using enum WeightType;
  if (!format) {
    const std::vector<Weight> all = target.matrices();
    const auto packed = std::ranges::find_if(all, &Source::is_packed_on_gpu);
    const WeightType own = packed != all.end() ? ops::type_of((*packed)->packing->format) : int8;
    return own == int6 || is_fp4(own) ? int4 : own;
  }
  const std::map<std::string, std::optional<WeightType>> types{
      {"bf16", {}}, {"fp8", e4m3}, {"int8", int8}, {"int4", int4}};
  const auto found = types.find(lowercase(trim(*format)));
  if (found == types.end()) fail("draft_format: expected bf16, fp8, int8 or int4, got {}", quote(*format));
  return found->second;
}

DrafterCheckpoint::DrafterCheckpoint(const DrafterSource& source, const ModelConfig& target,
                                     std::optional<WeightType> type) {
  const Shards* files = source.files.get();
  const bool is_mtp = source.json.is_null();
  if (is_mtp && !target.mtp) fail("the model's family has no MTP head");
  if (files != nullptr) tensors.emplace(source.files, source.scheme);
  std::set<std::string> taken;
  const DrafterTensors asked{
      .has = [&](const std::string& name) { return files != nullptr && files->has(name); },
      .numbers =
          [&](const std::string& name, int count) {
            return files != nullptr ? files->numbers(*taken.insert(name).first, count)
                                    : std::vector<double>(count);
          },
      .packing_of =
          [&](const Source::Part& part) {
            const std::optional<Packing> own =
                tensors && !part.name.empty() ? tensors->find_packing(part) : std::nullopt;
            return own ? own : rounded(part, type, target.hidden);
          }};
  config = is_mtp ? describe_mtp(*target.mtp, target, asked) : describe_drafter(source.json, target, asked);

  stored = config.weights();
  std::erase_if(stored, [&](const Weight& weight) {
    return weight->origin || weight == target.lookup.table || weight == target.head.norm.weight;
  });
  if (!tensors) return;
  tensors->require(stored);
  std::ranges::move(tensors->tensors_of(stored), std::inserter(taken, taken.end()));
  for (const std::string& name : files->names()) {
    if (!taken.contains(name) && !is_spare(name) && (!is_mtp || name.starts_with(target.mtp->prefix)))
      files->refuse(name, "the drafter has no use for it, so it would be misread");
  }
}

std::int64_t DrafterCheckpoint::bytes() const {
  const Weight& head = config.draft.head.weight;
  std::int64_t total = head->origin && head->packing ? head->bytes() : 0;
  for (const Weight& weight : stored) total += weight->bytes();
  return total;
}

}  // namespace kjit::models
