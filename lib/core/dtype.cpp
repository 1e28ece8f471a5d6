#include "core/dtype.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/small_float.hpp"
#include "core/text.hpp"

namespace kjit {

std::string_view to_string(DType dtype) noexcept {
  return static_cast<std::size_t>(dtype) < dtype_table.size() ? info_of(dtype).name : "unknown";
}

std::optional<DType> find_dtype(std::string_view name) {
  const std::string text = lowercase(trim(name));
  for (const DTypeInfo& info : dtype_table) {
    if (text == info.name || std::ranges::count(split(info.aliases, ' '), text) > 0) return info.dtype;
  }
  return std::nullopt;
}

DType parse_dtype(std::string_view name, std::span<const DType> allowed) {
  const std::optional<DType> found = find_dtype(name);
  if (found && (allowed.empty() || std::ranges::count(allowed, *found) > 0)) return *found;
  std::vector<std::string_view> names;
  for (const DTypeInfo& info : dtype_table) {
    if (allowed.empty() || std::ranges::count(allowed, info.dtype) > 0) names.push_back(info.name);
  }
  fail("expected one of {}; got {}", join(names), quote(name));
}

bf16::bf16(double value) noexcept : bits{SmallFloat<8, 7>::encode(value)} {}
bf16::operator float() const noexcept { return static_cast<float>(SmallFloat<8, 7>::decode(bits)); }

f16::f16(double value) noexcept : bits{SmallFloat<5, 10>::encode(value)} {}
f16::operator float() const noexcept { return static_cast<float>(SmallFloat<5, 10>::decode(bits)); }

// An e4m3 over 256 has the same exponent and mantissa in a format with one more exponent bit.
e4m3::e4m3(double value) noexcept {
  const unsigned magnitude =
      std::isnan(value) ? 0x7f : SmallFloat<5, 3>::encode(std::min(std::abs(value), 448.0) / 256);
  bits = static_cast<std::uint8_t>(magnitude | (std::signbit(value) ? 0x80U : 0));
}

e4m3::operator float() const noexcept {
  const auto magnitude = static_cast<std::uint16_t>(bits & 0x7fU);
  if (magnitude == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  return static_cast<float>(SmallFloat<5, 3>::decode(magnitude) * (bits == magnitude ? 256 : -256));
}

}  // namespace kjit
