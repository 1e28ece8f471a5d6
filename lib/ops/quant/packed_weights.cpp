// Where packed weights live: on the host, on a GPU, or in a file.

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "core/safetensors.hpp"
#include "core/text.hpp"
#include "ops/element.hpp"
#include "ops/matrix/product.hpp"
#include "ops/quant/known_format.hpp"
#include "ops/quant/packed_state.hpp"
#include "runtime/resource.hpp"

namespace kjit {
namespace {

using detail::PackedState;

constexpr const char* file_format = "kjit-packed-weights";
constexpr int file_version = 3;
constexpr std::array tensors{PackedState::words, PackedState::scales, PackedState::zeros};

std::vector<StoredTensor> stored_tensors(const ops::PackedShape& shape) {
  std::vector<StoredTensor> stored{{"weight", "I32", shape.weight()},
                                   {"scales", stored_name_of(shape.scale_dtype()), shape.scales()}};
  if (shape.format.zero_points) stored.push_back({"zeros", "I8", shape.zeros()});
  return stored;
}

ops::LooseWeights scales_in(const PackedState& state) {
  return state.shape.unpack_scales(state.on_host[PackedState::scales]);
}

/// Those of padding too.
void require_sound_scales(const PackedState& state, const SafetensorsReader& file) {
  const ops::PackedShape& shape = state.shape;
  const std::span bytes = state.bytes(PackedState::scales);
  for (std::size_t i = 0; i < bytes.size();) {
    const bool is_own =
        std::cmp_greater_equal(i % shape.tile_scale_bytes(), shape.layout.own_scales_offset(shape.inputs));
    const DType dtype = is_own ? DType::f32 : shape.scale_dtype();
    const double stored = ops::read_element(dtype, &bytes[i]);
    const std::size_t element = i / size_of(shape.scale_dtype());
    if (!std::isfinite(stored)) file.refuse(fmt::format("element {} of scales is not finite", element));
    if (dtype == DType::u8 && stored > ops::fp4_scale_byte(HUGE_VAL, shape.layout.type))
      file.refuse(fmt::format("element {} of scales is out of range", element));
    i += size_of(dtype);
  }
}

std::span<const std::uint32_t> words_of(const PackedState& state) {
  const TensorView view = state.view(PackedState::words);
  return {static_cast<const std::uint32_t*>(view.data), static_cast<std::size_t>(view.shape.elements())};
}

ops::PackedShape shape_in(const SafetensorsReader& file) {
  const auto is_first_of = [&](std::string_view key, std::string_view first, std::string_view second) {
    const std::string& text = file.text(key);
    if (text != first && text != second)
      file.refuse(fmt::format("{}: expected {} or {}, got {}", key, first, second, quote(text)));
    return text == first;
  };
  const auto count = [&](std::string_view key) {
    return static_cast<int>(file.integer(key, 0, ops::max_features));
  };
  WeightFormat format{is_first_of("dtype", "bf16", "f16") ? DType::bf16 : DType::f16, count("bits"),
                      is_first_of("sparsity", "2:4", "none") ? Sparsity::two_of_four : Sparsity::none,
                      count("group_size")};
  const auto version = file.integer("version", 1, file_version);
  format.fp4 = version > 2 && is_first_of("fp4", "true", "false");
  if (version > 1) {
    format.zero_points = is_first_of("zero_points", "true", "false");
    format.fp8 = is_first_of("fp8", "true", "false");
    format.gated = is_first_of("gated", "true", "false");
    if (!format.fp4) format.scale_dtype = dtype_named(file.tensor("scales").dtype).value_or(format.dtype);
  }
  const int outputs = count("out_features");
  const int inputs = count("in_features");
  try {
    return {format, outputs, inputs};
  } catch (const InvalidArgument& error) {
    file.refuse(error.what());
  }
}

/// Sparse tensor cores promise nothing unless the two places of each four ascend.
bool places_ascend(std::uint32_t places) {
  constexpr std::uint32_t ones = 0x11111111;
  return (((places >> 2 & 3 * ones) + 3 * ones - (places & 3 * ones)) & 4 * ones) == 4 * ones;
}

void require_sound(const PackedState& state, const SafetensorsReader& file) {
  const ops::PackedShape& shape = state.shape;
  const std::span words = words_of(state);
  const auto step = static_cast<std::size_t>(shape.layout.thread_words());
  for (std::size_t i = step - 1; shape.layout.sparse && i < words.size(); i += step) {
    if (!places_ascend(words[i])) file.refuse(fmt::format("word {} of weight is no 2:4 pattern", i));
  }
  for (std::size_t i = 0; shape.layout.type == ops::WeightType::e4m3 && i < words.size(); ++i) {
    if ((((words[i] & 0x7f7f7f7fU) + 0x01010101U) & 0x80808080U) != 0)
      file.refuse(fmt::format("word {} of weight has a NaN", i));
  }
  require_sound_scales(state, file);
  for (const std::byte zero : state.on_host[PackedState::zeros]) {
    if (const int value = static_cast<std::int8_t>(zero) + shape.layout.offset();
        value >> shape.layout.bits != 0)
      file.refuse(fmt::format("a zero point does not fit {} bits", shape.layout.bits));
  }
}

PackedWeights copied(const PackedState& from, PackedState to, const Stream& stream) {
  for (const PackedState::Tensor tensor : tensors)
    stream.copy(to.bytes(tensor).data(), from.bytes(tensor).data(), to.bytes(tensor).size());
  stream.synchronize();
  return std::move(to).finish();
}

}  // namespace

PackedState::PackedState(const ops::PackedShape& its_shape) : shape{its_shape} {
  for (const Tensor tensor : tensors) on_host.at(tensor).resize(bytes(tensor).size());
}

PackedState::PackedState(const ops::PackedShape& its_shape, const Pool& pool, const Stream& its_stream)
    : shape{its_shape}, stream{its_stream} {
  for (const Tensor tensor : tensors)
    on_device.at(tensor) = pool.allocate<std::byte>(*stream, bytes(tensor).size());
  known_format = ops::remember_format(on_device[words].data(), shape.format);
}

TensorView PackedState::view(Tensor tensor) const {
  return {const_cast<std::byte*>(stream ? on_device.at(tensor).data() : on_host.at(tensor).data()),
          std::array{DType::i32, shape.scale_dtype(), DType::i8}.at(tensor),
          stream ? state_of(*stream).context->device().ordinal : host_device,
          std::array{shape.weight(), shape.scales(), shape.zeros()}.at(tensor)};
}

std::span<std::byte> PackedState::bytes(Tensor tensor) const {
  const TensorView whole = view(tensor);
  return {static_cast<std::byte*>(whole.data), whole.shape.elements() * size_of(whole.dtype)};
}

PackedWeights PackedWeights::load(const fs::path& path) {
  const SafetensorsReader file{path};
  file.require_format(file_format, file_version);
  const ops::PackedShape shape = shape_in(file);
  const std::vector<StoredTensor> stored = stored_tensors(shape);
  for (const StoredTensor& tensor : stored) file.require(tensor);

  PackedState state{shape};
  for (std::size_t i = 0; i < stored.size(); ++i) file.read(stored[i].name, 0, state.on_host.at(i));
  require_sound(state, file);
  return std::move(state).finish();
}

void PackedWeights::save(const fs::path& path) const {
  const PackedWeights host = to_host();
  const ops::PackedShape& shape = state_->shape;
  const WeightFormat& format = shape.format;
  Metadata metadata{{"format", file_format},
                    {"version", "1"},
                    {"dtype", std::string{to_string(format.dtype)}},
                    {"in_features", std::to_string(shape.inputs)},
                    {"out_features", std::to_string(shape.outputs)},
                    {"bits", std::to_string(format.bits)},
                    {"sparsity", shape.layout.sparse ? "2:4" : "none"},
                    {"group_size", std::to_string(format.group_size)}};
  if (format != WeightFormat{format.dtype, format.bits, format.sparsity, format.group_size}) {
    metadata["version"] = std::to_string(format.fp4 ? 3 : 2);
    if (format.fp4) metadata.emplace("fp4", "true");
    metadata["zero_points"] = fmt::format("{}", format.zero_points);
    metadata["fp8"] = fmt::format("{}", format.fp8);
    metadata["gated"] = fmt::format("{}", format.gated);
  }
  write_safetensors(path, metadata, stored_tensors(shape), [&](const ByteSink& sink) {
    for (const auto& bytes : host.state_->on_host) sink(bytes);
  });
}

PackedWeights PackedWeights::to_device(const Pool& pool, const Stream& stream) const {
  return copied(*state_, {state_->shape, pool, stream}, stream);
}

PackedWeights PackedWeights::to_host() const {
  return state_->stream ? copied(*state_, PackedState{state_->shape}, *state_->stream) : *this;
}

PackedWeights::Unpacked PackedWeights::unpack() const {
  const PackedWeights host = to_host();
  const PackedState& state = *host.state_;
  return {state.shape.integers_of(words_of(state)), scales_in(state).scales};
}

std::vector<float> PackedWeights::unpack_row_scales() const {
  return scales_in(*to_host().state_).row_scales;
}

std::vector<std::int8_t> PackedWeights::unpack_zeros() const {
  const PackedWeights host = to_host();
  const ops::PackedShape& shape = state_->shape;
  std::vector<std::int8_t> zeros;
  for (int row = 0; shape.format.zero_points && row < shape.rows(); ++row) {
    for (int group = 0; group < shape.groups(); ++group)
      zeros.push_back(
          static_cast<std::int8_t>(host.state_->on_host[PackedState::zeros][shape.place_of(row, group)]));
  }
  return zeros;
}

QuantLinearSpec PackedWeights::spec() const { return state_->shape.spec(); }

ConstTensorView PackedWeights::weight() const { return state_->view(PackedState::words); }
ConstTensorView PackedWeights::scales() const { return state_->view(PackedState::scales); }

ConstTensorView PackedWeights::zeros() const {
  return state_->shape.format.zero_points ? state_->view(PackedState::zeros) : TensorView{};
}

}  // namespace kjit
