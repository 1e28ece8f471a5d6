#include "model/formats/scheme.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "core/json_file.hpp"

namespace kjit::models {
namespace {

using Reader = std::shared_ptr<const Scheme> (*)(Keys&);

/// With the names that older releases of their tools wrote.
constexpr auto readers =
    std::to_array<std::pair<std::string_view, Reader>>({{"gptq", formats::gptq},
                                                        {"awq", formats::awq},
                                                        {"compressed-tensors", formats::compressed_tensors},
                                                        {"fp8", formats::fine_grained_fp8},
                                                        {"auto-round", formats::auto_round},
                                                        {"modelopt", formats::modelopt},
                                                        {"mxfp4", formats::mxfp4},
                                                        {"kjit", formats::own},
                                                        {"compressed_tensors", formats::compressed_tensors},
                                                        {"sparseml", formats::compressed_tensors},
                                                        {"intel/auto-round", formats::auto_round}});
constexpr std::size_t current_readers = 8;

std::shared_ptr<const Scheme> parse_as(const Json& json, std::string_view usual_method,
                                       std::vector<std::string>& unused) {
  Keys keys{json};
  const std::string method = keys.word("quant_method", usual_method);
  if (method.empty()) fail("quant_method is missing");
  const auto* reader = std::ranges::find(readers, method, &std::pair<std::string_view, Reader>::first);
  if (reader == readers.end())
    fail("the quant_method {} is not supported; these are: {}", quote(method),
         join(std::span{readers}.first(current_readers) | std::views::keys));
  auto scheme = reader->second(keys);
  keys.finish(unused, "quantization_config.");
  return scheme;
}

std::shared_ptr<const Scheme> scheme_in(const Json& config, std::vector<std::string>& unused) {
  Keys top{config};
  Keys nested{top.object("text_config")};
  // The second is where llm-compressor first wrote it.
  for (const auto& [key, usual_method] :
       {std::pair{"quantization_config", ""}, {"compression_config", "compressed-tensors"}}) {
    const Json& found = top.object(key).object().empty() ? nested.object(key) : top.object(key);
    const std::string_view method = usual_method;
    if (!found.object().empty()) return blaming(key, [&] { return parse_as(found, method, unused); });
  }
  return nullptr;
}

std::string replaced(std::string text, std::string_view part, std::string_view by) {
  const std::size_t place = text.find(part);
  return place == std::string::npos ? text : text.replace(place, part.size(), by);
}

}  // namespace

std::shared_ptr<const Scheme> parse_scheme(const Json& json, std::vector<std::string>& unused) {
  return parse_as(json, "gptq", unused);
}

std::shared_ptr<const Scheme> read_scheme(const fs::path& folder, std::vector<std::string>& unused) {
  const auto parse = [&](const Json& json) { return parse_scheme(json, unused); };
  auto scheme =
      with_json_file(folder / "config.json", [&](const Json& config) { return scheme_in(config, unused); });
  std::error_code ignored;
  if (const fs::path apart = folder / "hf_quant_config.json"; !scheme && fs::exists(apart, ignored))
    return with_json_file(
        apart, [&](const Json& json) { return parse_as(json.at("quantization"), "modelopt", unused); });
  const fs::path older = folder / "quantize_config.json";  // of AutoGPTQ
  return scheme || !fs::exists(older, ignored) ? scheme : with_json_file(older, parse);
}

std::string formats::one_of(Keys& keys, std::string_view key,
                            std::initializer_list<std::string_view> served) {
  std::string word = keys.word(key, *served.begin());
  if (std::ranges::count(served, word) == 0)
    fail("the {} {} is not supported; these are: {}", key, quote(word), join(served));
  return word;
}

std::vector<std::string> formats::names_in(Keys& keys, std::string_view key) {
  std::vector<std::string> names;
  if (const Json* list = keys.find(key))
    blaming(key, [&] { std::ranges::transform(list->array(), std::back_inserter(names), &Json::string); });
  return names;
}

bool formats::is_head_or_listed(const std::string& module, std::span<const std::string> listed) {
  return module.ends_with("lm_head") || std::ranges::any_of(listed, [&](const std::string& part) {
           return module.find(part) != std::string::npos;
         });
}

int formats::read_group_size(Keys& keys, std::optional<int> usual) {
  const int size = keys.get<int>("group_size", usual);
  if (size < 1 && size != -1) fail("group_size: expected a positive size or -1, got {}", size);
  return std::max(size, 0);
}

void formats::require_fp8_blocks(Keys& keys, std::string_view key) {
  if (keys.find(key) != nullptr && *keys.find(key) == Json{"128x128"}) return;
  if (keys.get<std::vector<double>>(key) != std::vector<double>{fp8_block, fp8_block})
    fail("the {} {} is not supported; [128, 128] is", key, quote(keys.find(key)->dump()));
}

void formats::pass_over_making(Keys& keys) {
  // GPTQ's tools, and transformers.
  keys.pass_over_words(
      "method meta damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse "
      "gptaq model_name_or_path model_file_base_name dataset tokenizer batch_size pad_token_id "
      "model_seqlen block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize "
      "cache_block_outputs use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length "
      "backend pack_impl");
  // AutoRound.
  keys.pass_over_words(
      "autoround_version provider amp iters lr minmax_lr nsamples n_samples seqlen train_bs scale_dtype "
      "gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
      "use_quant_input enable_alg_ext low_gpu_mem_usage quant_block_list to_quant_block_names "
      "supported_types");
  keys.pass_over_at({{"data_type", "int"}, {"act_bits", 16}, {"act_bits", 32}});
}

std::string formats::plain_name(const std::string& name) {
  return replaced(names_of(name)[0], "model.language_model.", "model.");
}

std::vector<std::string> formats::names_of(const std::string& module) {
  const std::string own = replaced(
      replaced(replaced(module.starts_with("backbone.") ? replaced(module, "backbone.", "model.") : module,
                        "language_model.model.", "model.language_model."),
               "language_model.lm_head", "lm_head"),
      ".block_sparse_moe.", ".mlp.");
  std::vector<std::string> names{own};
  for (const std::string& other : {module, replaced(own, "model.language_model.", "model.")}) {
    if (std::ranges::count(names, other) == 0) names.push_back(other);
  }
  return names;
}

}  // namespace kjit::models
