#include "model/formats/stored_matrix.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "ops/element.hpp"
#include "ops/problem.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::models {
namespace {

constexpr std::string_view weight_suffix = ".weight";

bool is_exponent(const StoredTensor& scales) { return scales.dtype == "U8" || scales.dtype == "F8_E8M0"; }

struct Extent {
  std::size_t first;
  std::size_t count;
};

void require_start(std::string_view axis, std::size_t first, std::size_t multiple) {
  if (first % multiple != 0)
    fail("a rank's share of its {} would start at {}, and its format needs a multiple of {}", axis, first,
         multiple);
}

/// The bytes that hold these rows and columns. `fields` then describes those alone.
Region narrow(device::Fields& fields, Extent rows, Extent columns) {
  const auto [packed, lines] = fields.packs_rows ? std::pair{rows, columns} : std::pair{columns, rows};
  const std::size_t unit = fields.signed_bytes ? 8 : 32;
  require_start(fields.packs_rows ? "rows" : "inputs", packed.first, unit / std::gcd(unit, fields.bits));
  const std::size_t start = packed.first * fields.bits / 8;
  const std::size_t bytes = round_up(packed.count * fields.bits, unit) / 8;
  if (fields.line_bits == 32 && !fields.signed_bytes) {  // the lines' words alternate
    const std::size_t stride = std::exchange(fields.word_bits, 32 * lines.count) / 8;
    return {start / 4 * stride + 4 * lines.first, 4 * lines.count, stride, bytes / 4};
  }
  const std::size_t stride = std::exchange(fields.line_bits, 8 * bytes) / 8;
  return {lines.first * stride + start, bytes, stride, lines.count};
}

}  // namespace

StoredModule::StoredModule(const std::string& weight, const Dims& shape, const Shards* its_files)
    : name{weight.substr(0, weight.size() - (weight.ends_with(weight_suffix) ? weight_suffix.size() : 0))},
      stack{shape.rank() > 2 ? static_cast<int>(shape[0]) : 1},
      rows{stack * static_cast<int>(shape[shape.rank() - 2])},
      inputs{static_cast<int>(shape[shape.rank() - 1])},
      files{its_files} {}

const StoredTensor* StoredModule::find(std::string_view tensor) const {
  return files != nullptr && files->has(*this / tensor) ? &files->tensor(*this / tensor) : nullptr;
}

bool is_quantized(const Shards& files, const std::string& weight) {
  const StoredModule module{weight, {0, 0}, &files};
  const StoredTensor* plain = module.find("weight");
  return module.find("qweight") != nullptr || module.find("weight_packed") != nullptr ||
         files.has(module.name + "_blocks") ||
         (plain != nullptr &&
          (plain->dtype == "I8" || plain->dtype == "U8" || plain->dtype.starts_with("F8_")));
}

StoredMatrix::StoredMatrix(const StoredModule& module, int bits, int its_group_size)
    : module_name{module.name},
      inputs{module.inputs},
      group_size{its_group_size > 0 && its_group_size < inputs ? its_group_size : 0},
      values{{bits}, module.rows} {}

int StoredMatrix::groups() const { return group_size == 0 ? 1 : ceil_div(inputs, group_size); }

void StoredMatrix::hold_bytes(const StoredModule& module, ops::WeightType type, std::string_view scale_name,
                              int rows_to_a_scale) {
  values.element = type;
  values.fields = device::Fields::of_bytes(inputs);
  words = {module / "weight", is_integer(type) ? "I8" : "F8_E4M3", {rows(), inputs}};
  block_rows = rows_to_a_scale;
  scales = {module / scale_name, "BF16", {ceil_div(rows(), block_rows), groups()}};
}

void StoredMatrix::hold_fp4(const StoredModule& module, ops::WeightType type, std::string_view codes_ending,
                            std::string_view scales_ending) {
  group_size = element_of(type).group_size;
  ops::require_multiple("the inputs of " + module.name, inputs, group_size);
  values.element = type;
  values.fields = device::Fields::in_rows(4, 4LL * inputs);
  words = {module.name + std::string{codes_ending}, "U8", {rows(), inputs / 2}};
  scales = {module.name + std::string{scales_ending},
            type == ops::WeightType::nvfp4 ? "F8_E4M3" : "U8",
            {rows(), groups()}};
}

float StoredMatrix::read_factor(const Shards& files, const std::string& name) {
  const auto scale = static_cast<float>(files.numbers(name, 1)[0]);
  if (!std::isnormal(scale) || scale < 0)
    files.refuse(name, fmt::format("expected a positive, finite scale, got {}", scale));
  return scale;
}

Packing StoredMatrix::declared_packing() const {
  constexpr int largest_group = 128;
  const bool in_f32 = is_exponent(scales) || scale_kind(values.type(), group_size) == ops::ScaleKind::block;
  WeightFormat format{.sparsity = places ? Sparsity::two_of_four : Sparsity::none,
                      .group_size = group_size == 0 ? 0 : std::gcd(group_size, largest_group),
                      .zero_points = zeros.has_value(),
                      .scale_dtype = in_f32 ? DType::f32 : dtype_named(scales.dtype)};
  ops::set_type(format, values.type());
  if (format.fp4) format.scale_dtype.reset();
  return {format, {}, rounding};
}

Packing StoredMatrix::check(const Shards& files) {
  for (const auto& tensor : {std::optional{words}, places, zeros}) {
    if (tensor) files.file_of(tensor->name).require(*tensor);
  }
  check_scales(files);
  if (files.has(shape) && files.numbers(shape, 2) != std::vector<double>{1.0 * rows(), 1.0 * inputs})
    files.refuse(shape, fmt::format("expected the numbers {} and {}", rows(), inputs));
  if (!input_scale.empty()) rounding->scale = read_factor(files, input_scale);
  if (!global_scale.empty()) global = read_factor(files, global_scale);
  if (!input_zero.empty()) rounding->zero = static_cast<float>(files.numbers(input_zero, 1)[0]);
  Packing packing = declared_packing();
  packing.order = read_order(files);
  return packing;
}

/// Writers leave out axes of 1.
void StoredMatrix::check_scales(const Shards& files) {
  if (is_fp4(values.type())) return files.file_of(scales.name).require(scales);
  const StoredTensor& found = files.tensor(scales.name);
  scales.dtype = is_exponent(found) ? found.dtype : stored_name_of(files.float_dtype(scales.name));
  const bool flat =
      found.shape.rank() < 2 && found.shape.elements() == scales.shape.elements() && groups() == 1;
  if (!flat) files.file_of(scales.name).require(scales);
}

std::vector<int> StoredMatrix::read_order(const Shards& files) const {
  if (!files.has(group_index)) return {};
  const std::vector<double> group_of = files.numbers(group_index, inputs);
  if (std::ranges::count(group_of, -1) == inputs)
    return {};  // as older compressed-tensors wrote for no order
  const int size = group_size == 0 ? inputs : group_size;
  std::vector<int> order(inputs);
  std::vector<int> counts(groups());
  for (int input = 0; input < inputs; ++input) {
    const double group = group_of[input];
    if (!(group >= 0 && group < groups()))
      files.refuse(group_index, fmt::format("expected groups 0 to {}, got {}", groups() - 1, group));
    const int first = static_cast<int>(group) * size;
    const int place = first + counts[first / size]++;
    if (place >= std::min(first + size, inputs))
      files.refuse(group_index,
                   fmt::format("group {} has more than {} inputs", group, std::min(size, inputs - first)));
    order[place] = input;
  }
  return std::ranges::is_sorted(order) ? std::vector<int>{} : order;
}

std::vector<std::string> StoredMatrix::names(const Shards& files) const {
  std::vector<std::string> all{words.name,
                               scales.name,
                               places ? places->name : "",
                               zeros ? zeros->name : "",
                               group_index,
                               shape,
                               passed_over,
                               input_scale,
                               input_zero,
                               global_scale};
  std::erase_if(all, [&](const std::string& name) { return !files.has(name); });
  return all;
}

StoredMatrix StoredMatrix::share_of(const Source::Part& part) const {
  const Source::Cut cut = part.cut.value_or(Source::Cut{});
  Extent its_rows{static_cast<std::size_t>(cut.row), static_cast<std::size_t>(part.shape[0])};
  device::RowMap map;
  if (is_fused) {  // all of that matrix is read, and its rows are picked
    map = part.rows;
    if (!map.is_one_run()) require_start("rows", cut.row, map.run);
    map.first = map.place_of(cut.row);
    its_rows = {static_cast<std::size_t>(part.matrix * part.fused_rows()),
                static_cast<std::size_t>(part.fused_rows())};
    if (block_rows > 1 && block_rows < rows() && (map.first | map.run) % device::strip_rows != 0)
      fail("{}: its blocks of scales cut through the runs of {} rows that it has of each projection",
           quote(module_name), map.run);
  }
  const Extent its_inputs{static_cast<std::size_t>(cut.column), static_cast<std::size_t>(part.shape[1])};
  for (const int size : {group_size, rounding ? rounding->group_size : 0, places ? 4 : 0})
    require_start("inputs", its_inputs.first, std::max(size, 1));
  if (scale_kind(values.type(), group_size) == ops::ScaleKind::block)
    require_start("rows", its_rows.first, device::strip_rows);

  StoredMatrix own = *this;
  own.values.rows = static_cast<int>(part.shape[0]);
  own.values.row_map = map;
  own.inputs = static_cast<int>(its_inputs.count);
  const Extent kept = places ? Extent{its_inputs.first / 2, its_inputs.count / 2} : its_inputs;
  own.words_region = narrow(own.values.fields, its_rows, kept);
  if (places) own.places_region = narrow(own.values.place_fields, its_rows, kept);

  const Extent its_groups{group_size == 0 ? 0 : its_inputs.first / group_size,
                          static_cast<std::size_t>(own.groups())};
  if (zeros) own.zeros_region = narrow(own.zero_fields, its_rows, its_groups);
  own.row_in_block = static_cast<int>(its_rows.first % block_rows);
  const Extent blocks{its_rows.first / block_rows,
                      ceil_div<std::size_t>(own.row_in_block + its_rows.count, block_rows)};
  const auto [outer, inner] = scales_by_group ? std::pair{its_groups, blocks} : std::pair{blocks, its_groups};
  const auto stride = static_cast<std::size_t>(scales.shape[scales.shape.rank() - 1]);
  own.scales_region = {outer.first * stride + inner.first, inner.count, stride, outer.count};
  return own;
}

std::vector<float> StoredMatrix::read_scales(const Shards& files) const {
  std::vector<float> all(scales_region.size());
  if (is_exponent(scales) || is_fp4(values.type())) {
    const auto type = is_exponent(scales) ? ops::WeightType::mxfp4 : ops::WeightType::nvfp4;
    const auto bytes = files.read_all<std::uint8_t>(scales.name, scales_region);
    const std::uint8_t largest = std::ranges::max(bytes);
    if (is_fp4(values.type()) && largest > ops::fp4_scale_byte(HUGE_VAL, type))
      files.refuse(scales.name, fmt::format("expected {}, got {}", ops::fp4_scales_in_words(type),
                                            ops::fp4_scale_of(largest, type)));
    std::array<float, 256> of_byte{};
    for (int byte = 0; byte < 256; ++byte) of_byte.at(byte) = ops::fp4_scale_of(byte, type);
    std::ranges::transform(bytes, all.begin(), [&](std::uint8_t byte) { return of_byte[byte]; });
  } else {
    files.read_as(scales.name, scales_region, DType::f32, 0, std::as_writable_bytes(std::span{all}));
  }
  const auto bad = std::ranges::find_if_not(all, [](float scale) { return std::isfinite(scale); });
  if (bad != all.end()) files.refuse(scales.name, fmt::format("element {} is not finite", bad - all.begin()));
  return all;
}

std::vector<unsigned> StoredMatrix::read_zeros(const Shards& files) const {
  auto all = files.read_all<unsigned>(zeros->name, zeros_region);
  if (lowered == Lowered::no) return all;
  const unsigned ones = zero_fields.bits == 4 ? 0x11111111 : 0x01010101;
  const unsigned tops =
      lowered == Lowered::by_field ? ones << (zero_fields.bits - 1) : 0;  // which stop the carries
  for (unsigned& word : all) word = ((word & ~tops) + ones) ^ (word & tops);
  return all;
}

void StoredMatrix::read_grids(const Shards& files, int size, ops::LooseWeights& grids) const {
  const std::vector<float> all_scales = read_scales(files);
  const std::vector<unsigned> all_zeros = zeros ? read_zeros(files) : std::vector<unsigned>{};
  const std::size_t count = size == 0 ? 1 : ceil_div(inputs, size);
  const std::size_t first = grids.scales.size();
  grids.scales.resize(first + rows() * count);
  if (zeros) grids.zeros.resize(grids.scales.size());
  if (!global_scale.empty())
    grids.row_scales.insert(grids.row_scales.end(), rows(), divides ? 1 / global : global);
  const int limit = 1 << (values.fields.bits - 1);
  parallel_for(rows(), [&](std::size_t row) {
    const int stored = values.row_map.place_of(static_cast<int>(row));
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t group = group_size == 0 ? 0 : i * size / group_size;
      grids.scales[first + row * count + i] =
          all_scales[scales_by_group
                         ? group * scales_region.length + stored
                         : std::size_t{1} * (row_in_block + stored) / block_rows * groups() + group];
      if (!zeros) continue;
      const int zero = zero_fields.number_at(all_zeros.data(), stored, static_cast<int>(group));
      if (zero < -limit || zero >= limit)
        files.refuse(zeros->name, fmt::format("{} does not fit {} bits", zero, values.fields.bits));
      grids.zeros[first + row * count + i] = static_cast<std::int8_t>(zero);
    }
  });
}

void StoredMatrix::dequantize(const Shards& files, std::span<const int> order, float* weights) const {
  ops::LooseWeights grids;
  read_grids(files, group_size, grids);
  for (float& scale : grids.scales) scale = divides ? scale / global : scale * global;  // as their writers do
  const auto all_words = files.read_all<unsigned>(words.name, words_region);
  const auto all_places =
      places ? files.read_all<unsigned>(places->name, places_region) : std::vector<unsigned>{};
  device::StoredValues stored = values;
  stored.words = all_words.data();
  stored.places = places ? all_places.data() : nullptr;
  const DType dtype = rounds_weights ? dtype_named(scales.dtype).value_or(DType::f32) : DType::f32;
  parallel_for(rows(), [&](std::size_t row) {
    for (int place = 0; place < inputs; ++place) {
      const int input = order.empty() ? place : order[place];
      const int number = stored.at(static_cast<int>(row), input);
      if (number == device::StoredValues::flawed) refuse_values(files);
      const std::size_t grid = row * groups() + (group_size == 0 ? 0 : place / group_size);
      const double value =
          ops::number_of(static_cast<std::int8_t>(number), values.element) - (zeros ? grids.zeros[grid] : 0);
      weights[row * inputs + input] = static_cast<float>(ops::round_to(dtype, value * grids.scales[grid]));
    }
  });
}

void StoredMatrix::refuse_values(const Shards& files) const {
  if (places) files.refuse(places->name, "the two places of some four do not ascend");
  files.refuse(words.name, "it has a NaN");
}

}  // namespace kjit::models
