#include "model/cache_format.hpp"

#include <cmath>

#include "model/formats/scheme.hpp"

namespace kjit::models {
namespace {

/// A key's rounding error grows with its bias, but what tells keys apart does not, and no scale helps that. A
/// head's keys are otherwise of about size 1.
bool has_large_key_bias(const Checkpoint& checkpoint, const Attention& step, const Projection& heads) {
  constexpr float most_rms = 2;
  if (!heads.bias || step.key_norm) return false;
  const std::vector<float> bias = checkpoint.read_floats(*heads.bias);
  for (int head = 0; head < step.kv_heads; ++head) {
    const float* own = &bias[step.query_rows() + head * step.head_dim];
    if (std::inner_product(own, own + step.head_dim, own, 0.0) > 1.0 * most_rms * most_rms * step.head_dim)
      return true;
  }
  return false;
}

/// None unless each head gets one that it can use. Some writers leave zeros for what they never calibrated.
std::vector<float> stored_scales(const Shards& files, const std::string& module, char side, int heads) {
  for (const std::string& name : {fmt::format("{}{}_scale", module, side), module + "kv_scale",
                                  fmt::format("{}{}_proj.output_scale", module, side),
                                  fmt::format("{0}{1}_proj.{1}_scale", module, side)}) {
    const std::int64_t count = files.has(name) ? files.tensor(name).shape.elements() : 0;
    if (count != 1 && count != heads) continue;
    const std::vector<double> numbers = files.numbers(name, count);
    std::vector<float> scales{numbers.begin(), numbers.end()};
    scales.resize(heads, scales[0]);
    if (std::ranges::all_of(scales, [](float scale) { return scale > 0 && std::isnormal(scale); }))
      return scales;
  }
  return {};
}

}  // namespace

CacheFormat cache_format_of(const Checkpoint& checkpoint, const Attention& step, const Projection& heads) {
  if (has_large_key_bias(checkpoint, step, heads)) return {.exact = true};
  if (!checkpoint.config().scheme || !checkpoint.config().scheme->scales_cache) return {};
  const std::string weight = checkpoint.stored_name(heads.slabs[0]->parts[0]);
  const std::string module = weight.substr(0, weight.rfind('.', weight.rfind('.') - 1) + 1);
  CacheFormat format{.key_scales = stored_scales(checkpoint.files(), module, 'k', step.kv_heads),
                     .value_scales = stored_scales(checkpoint.files(), module, 'v', step.kv_heads)};
  return format.key_scales.empty() || format.value_scales.empty() ? CacheFormat{} : format;
}

}  // namespace kjit::models
