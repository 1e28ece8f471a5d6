#include "ops/quant/known_format.hpp"

#include <mutex>
#include <unordered_map>

#include "core/fail.hpp"

namespace kjit::ops {
namespace {

struct KnownFormats {
  /// It is never destroyed, since weights may outlive any static.
  static KnownFormats& instance() {
    static auto* const known = new KnownFormats;
    return *known;
  }

  std::mutex mutex;
  std::unordered_map<const void*, WeightFormat> by_address;
};

std::optional<WeightFormat> format_at(const void* words) {
  KnownFormats& known = KnownFormats::instance();
  const std::scoped_lock lock{known.mutex};
  const auto found = known.by_address.find(words);
  return found == known.by_address.end() ? std::nullopt : std::optional{found->second};
}

std::string fields_of(const WeightFormat& format) {
  return fmt::format("bits {}, sparsity {}{}{}", format.bits,
                     format.sparsity == Sparsity::none ? "none" : "2:4",
                     is_integer(type_of(format)) ? "" : fmt::format(", {}", element_of(type_of(format)).name),
                     format.gated ? ", a gate" : "");
}

}  // namespace

std::shared_ptr<const void> remember_format(const void* words, const WeightFormat& format) {
  KnownFormats& known = KnownFormats::instance();
  std::shared_ptr<const void> memory{words, [&known](const void* address) {
                                       const std::scoped_lock lock{known.mutex};
                                       known.by_address.erase(address);
                                     }};
  const std::scoped_lock lock{known.mutex};
  known.by_address[words] = format;
  return memory;
}

void require_format(std::string_view name, const ConstTensorView& words, const PackedShape& shape) {
  const WeightFormat& wanted = shape.format;
  WeightFormat given = wanted;
  if (const std::optional<WeightFormat> known = format_at(words.data)) {
    given = *known;
  } else if (words.shape.rank() > 0 && is_integer(shape.layout.type)) {
    device::WeightLayout other = shape.layout;
    other.sparse = !other.sparse;
    const std::int64_t width = shape.weight()[1] / shape.layout.thread_words() * other.thread_words();
    if (words.shape[words.shape.rank() - 1] == width)
      given.sparsity = other.sparse ? Sparsity::two_of_four : Sparsity::none;
  }
  const auto layout = [](const WeightFormat& format) {
    return std::tuple{type_of(format), format.sparsity, format.gated};
  };
  if (layout(given) == layout(wanted)) return;
  fail(
      "{}: these weights are packed for {}, and the spec has {}. Give the spec their format, as "
      "PackedWeights' `spec` does",
      name, fields_of(given), fields_of(wanted));
}

}  // namespace kjit::ops
