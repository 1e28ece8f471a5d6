// Where packed weights live: on the host, on a GPU, or in a file.

#include <bit>
#include <cmath>

#include "core/fail.hpp"
#include "core/safetensors.hpp"
#include "core/text.hpp"
#include "ops/matrix/product.hpp"
#include "ops/quant/packed_state.hpp"
#include "runtime/resource.hpp"

namespace kjit {
namespace {

using detail::PackedState;

constexpr const char* file_format = "kjit-packed-weights";
constexpr int file_version = 1;

float scale_from(std::uint16_t bits, DType dtype) {
  return dtype == DType::bf16 ? float{std::bit_cast<bf16>(bits)} : float{std::bit_cast<f16>(bits)};
}

int device_of(const PackedState& state) {
  return state.device ? state_of(state.device->stream).context->device().ordinal : host_device;
}

std::vector<StoredTensor> stored_tensors(const ops::PackedShape& shape) {
  return {{"weight", "I32", shape.weight()},
          {"scales", shape.format.dtype == DType::bf16 ? "BF16" : "F16", shape.scales()}};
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
  const WeightFormat format{is_first_of("dtype", "bf16", "f16") ? DType::bf16 : DType::f16, count("bits"),
                            is_first_of("sparsity", "2:4", "none") ? Sparsity::two_of_four : Sparsity::none,
                            count("group_size")};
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

}  // namespace

PackedWeights PackedWeights::load(const fs::path& path) {
  const SafetensorsReader file{path};
  file.require_format(file_format, file_version);
  const ops::PackedShape shape = shape_in(file);
  for (const StoredTensor& tensor : stored_tensors(shape)) file.require(tensor);

  PackedState state = PackedState::on_host(shape);
  file.read("weight", 0, std::as_writable_bytes(std::span{state.words}));
  file.read("scales", 0, std::as_writable_bytes(std::span{state.scales}));
  const auto step = static_cast<std::size_t>(shape.layout.thread_words());
  for (std::size_t i = step - 1; shape.layout.sparse && i < state.words.size(); i += step) {
    if (!places_ascend(state.words[i])) file.refuse(fmt::format("word {} of weight is no 2:4 pattern", i));
  }
  for (std::size_t i = 0; i < state.scales.size(); ++i) {
    if (!std::isfinite(scale_from(state.scales[i], shape.format.dtype)))
      file.refuse(fmt::format("element {} of scales is not finite", i));
  }
  return std::move(state).finish();
}

void PackedWeights::save(const fs::path& path) const {
  const PackedWeights host = to_host();
  const ops::PackedShape& shape = state_->shape;
  const Metadata metadata{{"format", file_format},
                          {"version", std::to_string(file_version)},
                          {"dtype", std::string{to_string(shape.format.dtype)}},
                          {"in_features", std::to_string(shape.inputs)},
                          {"out_features", std::to_string(shape.outputs)},
                          {"bits", std::to_string(shape.format.bits)},
                          {"sparsity", shape.layout.sparse ? "2:4" : "none"},
                          {"group_size", std::to_string(shape.format.group_size)}};
  write_safetensors(path, metadata, stored_tensors(shape), [&](const ByteSink& sink) {
    sink(std::as_bytes(std::span{host.state_->words}));
    sink(std::as_bytes(std::span{host.state_->scales}));
  });
}

PackedWeights PackedWeights::to_device(const Pool& pool, const Stream& stream) const {
  PackedState::OnDevice copy{state_->shape, pool, stream};
  stream.copy(copy.words.data(), weight().data, copy.words.bytes());
  stream.copy(copy.scales.data(), scales().data, copy.scales.bytes());
  stream.synchronize();
  return PackedState{.shape = state_->shape, .device = std::move(copy)}.finish();
}

PackedWeights PackedWeights::to_host() const {
  const auto& device = state_->device;
  if (!device) return *this;
  return PackedState{state_->shape, device->words.to_host(device->stream),
                     device->scales.to_host(device->stream)}
      .finish();
}

PackedWeights::Unpacked PackedWeights::unpack() const {
  const PackedWeights host = to_host();
  const ops::PackedShape& shape = state_->shape;
  Unpacked unpacked{shape.integers_of(host.state_->words)};
  for (int row = 0; row < shape.outputs; ++row) {
    for (int group = 0; group < shape.groups(); ++group)
      unpacked.scales.push_back(
          scale_from(host.state_->scales[shape.scale_index(row, group)], shape.format.dtype));
  }
  return unpacked;
}

QuantLinearSpec PackedWeights::spec() const {
  const auto& [dtype, bits, sparsity, group_size] = state_->shape.format;
  return {dtype, state_->shape.inputs, state_->shape.outputs, bits, sparsity, group_size};
}

ConstTensorView PackedWeights::weight() const {
  return {state_->device ? state_->device->words.data() : state_->words.data(), DType::i32,
          device_of(*state_), state_->shape.weight()};
}

ConstTensorView PackedWeights::scales() const {
  return {state_->device ? state_->device->scales.data() : state_->scales.data(), state_->shape.format.dtype,
          device_of(*state_), state_->shape.scales()};
}

}  // namespace kjit
