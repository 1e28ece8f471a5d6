#include "ops/spec_checks.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "core/text.hpp"

namespace kjit::ops {
namespace {

constexpr double max_float = std::numeric_limits<float>::max();

std::string aside(std::string_view why) { return why.empty() ? "" : fmt::format(" ({})", why); }

}  // namespace

void require_range(std::string_view field, int value, int least, int most, std::string_view why) {
  if (value < least || value > most)
    fail("{} must be {} to {}{}, got {}", field, least, most, aside(why), value);
}

void require_pow2(std::string_view field, int value, int least, int most, std::string_view why) {
  if (value < least || value > most || !is_pow2(value)) {
    fail("{} must be a power of two from {} to {}{}, got {}", field, least, most, aside(why), value);
  }
}

void require_multiple(std::string_view field, int value, int step) {
  if (value % step == 0) return;
  fail("{} must be {}, got {}", field, step == 2 ? "even" : fmt::format("a multiple of {}", step), value);
}

void require_groups(std::string_view field, int heads, std::string_view shared_field, int shared) {
  require_range(shared_field, shared, 1, 4096);
  require_range(field, heads, shared, 32768);
  if (heads % shared != 0)
    fail("{} must be a multiple of {} ({}), got {}", field, shared_field, shared, heads);
}

void require_positive(std::string_view field, double value) {
  if (value > 0 && value <= max_float) return;
  fail("{} must be positive and at most {:.3g}, got {}", field, max_float, value);
}

void require_not_negative(std::string_view field, double value) {
  if (value >= 0 && value <= max_float) return;
  fail("{} must be 0 to {:.3g}, got {}", field, max_float, value);
}

void require_dtype(std::string_view field, DType value, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, value) != allowed.end()) return;
  std::vector<std::string_view> names;
  for (const DType dtype : allowed) names.push_back(to_string(dtype));
  fail("{} must be one of {}; got {}", field, join(names), to_string(value));
}

}  // namespace kjit::ops
