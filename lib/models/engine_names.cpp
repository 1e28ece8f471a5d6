#include "models/engine_names.hpp"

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

}  // namespace kjit
