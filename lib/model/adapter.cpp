#include "model/adapter.hpp"

#include <cmath>

#include "core/json_file.hpp"
#include "model/formats/pattern.hpp"
#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

struct LoraSettings {
  LoraSettings(const Json& json, std::vector<std::string>& unused) {
    Keys keys{json};
    formats::one_of(keys, "peft_type", {"lora"});
    formats::one_of(keys, "bias", {"none"});
    alpha = keys.get<double>("lora_alpha", 8);
    by_root = keys.get<bool>("use_rslora", false);
    for (const auto& [key, value] : keys.object("alpha_pattern").object())
      alphas.emplace_back(Pattern{fmt::format(R"((.*\.)?({})$)", key)}, value.number());
    keys.pass_over_words(
        "auto_mapping base_model_name_or_path revision task_type inference_mode r rank_pattern "
        "target_modules "
        "exclude_modules target_parameters modules_to_save layers_to_transform layers_pattern lora_dropout "
        "megatron_core qalora_group_size eva_config runtime_config ensure_weight_tying peft_version");
    // The other ways to start change the base model's weights.
    keys.pass_over_at({{"init_lora_weights", true},
                       {"init_lora_weights", false},
                       {"init_lora_weights", "gaussian"},
                       {"init_lora_weights", "eva"},
                       {"init_lora_weights", "orthogonal"},
                       {"loftq_config", Json::Object{}},
                       {"fan_in_fan_out", false},
                       {"use_dora", false},
                       {"use_qalora", false},
                       {"lora_bias", false}});
    keys.finish(unused, "adapter_config.");
  }

  double scale_for(const std::string& module, double rank) const {
    const auto own =
        std::ranges::find_if(alphas, [&](const auto& each) { return each.first.matches(module); });
    return (own != alphas.end() ? own->second : alpha) / (by_root ? std::sqrt(rank) : rank);
  }

  double alpha;
  bool by_root;
  std::vector<std::pair<Pattern, double>> alphas;
};

class AdapterReader {
 public:
  AdapterReader(const fs::path& folder, const Checkpoint& checkpoint, LoraSettings settings)
      : file_{Shards::of_file(folder, adapter_file_name)},
        checkpoint_{checkpoint},
        settings_{std::move(settings)} {
    for (const std::string& name : file_.names()) {
      if (!name.starts_with(wrapper))
        file_.refuse(name, fmt::format("expected a name that starts with {}", wrapper));
      stored_[formats::plain_name(name.substr(wrapper.size()))] = name;
      left_.insert(name);
    }
  }

  std::map<std::string, Patch> read() {
    for (const Weight& weight : checkpoint_.config().weights()) {
      for (const Source::Part& part : weight->parts) adapt(part);
    }
    for (const std::string& name : left_) {
      if (is_of_no_use(formats::plain_name(name.substr(wrapper.size())), checkpoint_.config())) continue;
      file_.refuse(name, name.find("lm_head") != std::string::npos && checkpoint_.config().is_tied()
                             ? "the model ties its head to its embeddings, so neither can be adapted"
                             : "the model has no such weight");
    }
    return std::move(patches_);
  }

 private:
  static constexpr std::string_view wrapper = "base_model.model.";

  /// A's and B's names.
  struct Factors {
    std::string a;
    std::string b;
    std::string module;
  };

  const std::string* find(const std::string& name) const {
    const auto found = stored_.find(name);
    return found != stored_.end() ? &found->second : nullptr;
  }

  std::optional<Factors> factors_at(const std::string& module, std::string_view a, std::string_view b) const {
    const std::string* first = find(fmt::format("{}.{}", module, a));
    if (first == nullptr) return {};
    const std::string start = first->substr(0, first->size() - a.size());
    return Factors{*first, start + std::string{b},
                   start.substr(wrapper.size(), start.size() - wrapper.size() - 1)};
  }

  /// Both layers of a module of experts are adapted under its name, one inside the other.
  std::optional<Factors> factors_of_stack(const Source::Part& stack) const {
    const std::string name = formats::plain_name(stack.name);
    const std::string module = name.substr(0, name.rfind('.'));
    for (const std::string_view inner : {"", "base_layer."}) {
      auto found =
          factors_at(module, fmt::format("{}lora_A.weight", inner), fmt::format("{}lora_B.weight", inner));
      const auto last_of = [&](const std::string& tensor, bool last) {
        const Dims& shape = file_.tensor(tensor).shape;
        return shape.rank() == 2 ? shape[last ? 1 : 0] : 0;
      };
      if (!found || last_of(found->a, true) != stack.shape[2] || last_of(found->b, false) != stack.shape[1])
        continue;
      found->module += name.substr(module.size());
      return found;
    }
    return {};
  }

  void adapt(const Source::Part& part) {
    const Source::Part& holder = checkpoint_.holder_of(part);
    const std::string name = checkpoint_.stored_name(holder);
    if (!met_.insert(name).second) return;
    const std::string own = formats::plain_name(holder.name);
    const std::string module = own.substr(0, own.rfind('.'));
    const Dims& stored = checkpoint_.files().tensor(name).shape;
    for (const std::string& whole : {own, module + ".base_layer" + own.substr(module.size())}) {
      if (const std::string* found = find(whole)) patches_[name].replacement = take(*found, stored);
    }
    const Dims& shape = holder.shape;
    if (const auto factors =
            part.is_in_stack() && part.shape.rank() == 2 ? factors_of_stack(*part.fused) : std::nullopt) {
      const Dims& all = part.fused->shape;
      const Rows rows =
          &holder == &part ? Rows{part.matrix, 1, part.rows.first, shape[0]} : Rows{0, all[0], 0, all[1]};
      add_product(patches_[name], *factors, all, rows, holder.has_inputs_first(stored));
    } else if (shape.rank() != 2 || !own.ends_with(".weight")) {
      return;
    } else if (const auto usual = factors_at(module, "lora_A.weight", "lora_B.weight")) {
      add_product(patches_[name], *usual, {1, shape[0], shape[1]}, {0, 1, 0, shape[0]}, false);
    } else if (const auto of_table = factors_at(module, "lora_embedding_A", "lora_embedding_B")) {
      add_product(patches_[name], *of_table, {1, shape[1], shape[0]}, {0, 1, 0, shape[1]}, true);
    }
  }

  std::vector<float> take(const std::string& name, const Dims& shape) {
    file_.file_of(name).require({name, stored_name_of(file_.float_dtype(name)), shape});
    left_.erase(name);
    std::vector<float> values(shape.elements());
    file_.read_as(name, {}, DType::f32, 0, std::as_writable_bytes(std::span{values}));
    return values;
  }

  /// Of a stack.
  struct Rows {
    std::int64_t first_matrix;
    std::int64_t matrices;
    std::int64_t first;
    std::int64_t count;
  };

  /// `whole` is [matrices, outputs, inputs]. The stored tensor has these `rows`, as its columns if it is
  /// `swapped`.
  void add_product(Patch& patch, const Factors& factors, const Dims& whole, const Rows& rows, bool swapped) {
    const std::int64_t stack = whole[0];
    const std::int64_t inputs = whole[2];
    const std::int64_t rank =
        std::max<std::int64_t>(file_.tensor(factors.a).shape.elements() / (stack * inputs), 1);
    if (latest_ != factors.a) {
      a_ = take(factors.a, {stack * rank, inputs});
      b_ = take(factors.b, {whole[1], rank * stack});
      latest_ = factors.a;
    }
    const auto scale = static_cast<float>(settings_.scale_for(factors.module, static_cast<double>(rank)));
    patch.rank = rank;
    patch.rows = swapped ? inputs : rows.count;
    patch.columns = swapped ? rows.count : inputs;
    for (std::int64_t matrix = rows.first_matrix; matrix < rows.first_matrix + rows.matrices; ++matrix) {
      for (std::int64_t j = 0; j < rank; ++j) {
        std::copy_n(&a_[(matrix * rank + j) * inputs], inputs,
                    std::back_inserter(swapped ? patch.of_rows : patch.of_columns));
        for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row)
          (swapped ? patch.of_columns : patch.of_rows)
              .push_back(scale * b_[(row * rank + j) * stack + matrix]);
      }
    }
  }

  Shards file_;
  const Checkpoint& checkpoint_;
  LoraSettings settings_;
  std::map<std::string, std::string> stored_;  // by plain name
  std::set<std::string> left_;
  std::set<std::string> met_;
  std::map<std::string, Patch> patches_;

  // Experts that are stored apart ask for the same factors in turn.
  std::string latest_;
  std::vector<float> a_;
  std::vector<float> b_;
};

}  // namespace

bool has_adapter(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / adapter_config_name, ignored);
}

std::map<std::string, Patch> read_adapter(const fs::path& folder, const Checkpoint& checkpoint,
                                          std::vector<std::string>& unused) {
  auto settings = with_json_file(folder / adapter_config_name, [&](const Json& json) {
    return LoraSettings{json, unused};
  });
  return AdapterReader{folder, checkpoint, std::move(settings)}.read();
}

}  // namespace kjit::models
