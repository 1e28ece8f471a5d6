#include "support/random_model.hpp"

#include <cstring>
#include <numeric>

#include "core/json.hpp"
#include "registry/operands.hpp"

namespace kjit::test {

void overwrite(const TempDir& folder, std::string_view tensor, std::int64_t first, std::int64_t count,
               const std::function<double(std::int64_t)>& value) {
  std::string bytes = read_text(folder / "model.safetensors");
  std::uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof header);
  const Json entry = Json::parse(bytes.substr(sizeof header, header)).at(tensor);
  auto* start = reinterpret_cast<std::byte*>(
      &bytes[sizeof header + header + entry.at("data_offsets").array()[0].integer()]);
  for (std::int64_t i = first; i < first + count; ++i)
    ops::write_element(DType::bf16, value(i), start + 2 * i);
  folder.write("model.safetensors", bytes);
}

void plant_nan(const TempDir& folder, std::string_view tensor, std::int64_t offset) {
  overwrite(folder, fmt::format("model.language_model.{}", tensor), offset, 1,
            [](std::int64_t /*i*/) { return NAN; });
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
