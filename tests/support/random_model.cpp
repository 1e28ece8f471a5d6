#include "support/random_model.hpp"

#include <cstring>
#include <numeric>

#include "core/json.hpp"
#include "registry/operands.hpp"

namespace kjit::test {
namespace {

double element_of(const StoredTensor& tensor, NormWeight norm, double noise) {
  const auto has = [&](std::string_view part) { return tensor.name.find(part) != std::string::npos; };
  const double base = norm == NormWeight::one_plus && !has("linear_attn") ? 0 : 1;
  if (has("A_log")) return noise - 3;
  if (has("norm")) return base + (has("q_norm") ? 1 : 0) + 0.3 * noise;
  if (has("bias") || has("conv1d")) return noise / 2;
  if (tensor.shape.rank() == 1) return 1 + 0.2 * noise;
  return (has("embed") || has("lm_head") ? 2 : 1) * noise / std::sqrt(tensor.shape[1]);
}

}  // namespace

std::vector<StoredTensor> stored_tensors(const models::ModelConfig& config) {
  std::vector<StoredTensor> tensors;
  for (const models::Weight& weight : config.weights()) {
    for (const models::Source::Part& part : weight->parts) {
      const std::string& name = part.name;
      const bool inner = name.starts_with("model.");
      tensors.push_back({inner ? "model.language_model" + name.substr(name.find('.')) : name,
                         name.ends_with("A_log") ? "F32" : "BF16", part.shape});
    }
  }
  return tensors;
}

void write_random_model(const TempDir& folder, std::string_view config,
                        const std::function<void(std::vector<StoredTensor>&)>& change) {
  folder.write("config.json", config);
  const auto parsed = models::ModelConfig::load(folder.path());
  std::vector<StoredTensor> tensors = stored_tensors(parsed);
  if (change) change(tensors);
  write_safetensors(folder / "model.safetensors", {}, tensors, [&](const ByteSink& sink) {
    for (const StoredTensor& tensor : tensors) {
      const DType dtype = tensor.dtype == "F32" ? DType::f32 : DType::bf16;
      // Gemma 4's scores have no scale.
      const bool tames =
          config.find("gemma4") != std::string::npos && tensor.name.find("q_norm") != std::string::npos;
      const double factor = tames ? 1 / std::sqrt(tensor.shape[0]) : 1;
      std::vector<std::byte> bytes(tensor.bytes());
      for (std::int64_t i = 0; i < tensor.shape.elements(); ++i) {
        const double value = factor * element_of(tensor, parsed.head.norm.kind,
                                                 registry::noise_at(&tensor - tensors.data(), i));
        ops::write_element(dtype, ops::round_to(DType::bf16, value), &bytes[i * size_of(dtype)]);
      }
      sink(bytes);
    }
  });
}

void plant_nan(const TempDir& folder, std::string_view tensor, std::int64_t offset) {
  std::string bytes = read_text(folder / "model.safetensors");
  std::uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof header);
  const Json entry =
      Json::parse(bytes.substr(sizeof header, header)).at(fmt::format("model.language_model.{}", tensor));
  bytes.replace(sizeof header + header + entry.at("data_offsets").array()[0].integer() + 2 * offset, 2,
                "\xff\x7f");
  folder.write("model.safetensors", bytes);
}

std::vector<int> random_tokens(int count, unsigned seed) {
  Random random{seed};
  std::vector<int> tokens(count);
  for (int& token : tokens) token = random.between(0, 300);
  return tokens;
}

double largest_difference(const std::vector<float>& a, const std::vector<float>& b) {
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i)
    largest = std::isfinite(a[i] - b.at(i)) ? std::max<double>(largest, std::abs(a[i] - b[i])) : HUGE_VAL;
  return largest;
}

double mean_difference(const std::vector<float>& a, const std::vector<float>& b) {
  const auto distance = [](float x, float y) { return std::abs(x - y); };
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{}, distance) /
         static_cast<double>(a.size());
}

}  // namespace kjit::test
