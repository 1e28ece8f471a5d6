#include "engine/engine_names.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {
namespace {

constexpr std::array<std::string_view, 3> names{"composed", "megakernel", "reference"};

}  // namespace

std::string_view to_string(DecoderEngine engine) noexcept {
  const auto index = static_cast<std::size_t>(engine);
  return index < names.size() ? names[index] : "unknown";
}

DecoderEngine models::parse_engine(std::string_view name) {
  const auto* found = std::ranges::find(names, lowercase(trim(name)));
  if (found == names.end()) fail("engine: expected composed or megakernel, got {}", quote(name));
  return static_cast<DecoderEngine>(found - names.begin());
}

DType models::parse_cache_dtype(std::string_view name) {
  const std::string plain = lowercase(trim(name));
  if (plain == "bf16" || plain == "bfloat16") return DType::bf16;
  if (plain == "e4m3" || plain == "fp8") return DType::e4m3;
  fail("a cache's dtype: expected bf16 or e4m3, got {}", quote(name));
}

}  // namespace kjit
