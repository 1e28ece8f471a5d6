#include "engine/weight_update.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/embedded.hpp"
#include "model/formats/scheme.hpp"
#include "ops/element.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::models {
namespace {

constexpr std::string_view head_name = "lm_head.weight";

using formats::plain_name;

void require_dense(const ConstTensorView& tensor, const Dims& shape) {
  ops::require_dtype("dtype", tensor.dtype);
  if (tensor.shape != shape) fail("expected the shape {}, got {}", to_string(shape), to_string(tensor.shape));
  if (tensor.data == nullptr) fail("it has no data");
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] > 1 && tensor.strides[axis] != shape.dense_strides()[axis]) fail("it must be contiguous");
  }
}

std::size_t size_in_bytes(const ConstTensorView& tensor) {
  return tensor.shape.elements() * size_of(tensor.dtype);
}

/// With no stream, both are in host memory.
bool are_equal(const ConstTensorView& a, const ConstTensorView& b, const Stream* stream) {
  if (a.dtype != b.dtype || a.data == b.data) return a.dtype == b.dtype;
  if (stream == nullptr) return std::memcmp(a.data, b.data, size_in_bytes(a)) == 0;
  constexpr std::size_t most = 1 << 24;
  for (std::size_t first = 0; first < size_in_bytes(a); first += most) {
    const auto piece_of = [&](const ConstTensorView& tensor) {
      std::vector<std::byte> piece(std::min(most, size_in_bytes(a) - first));
      stream->copy(piece.data(), static_cast<const std::byte*>(tensor.data) + first, piece.size());
      stream->synchronize();
      return piece;
    };
    if (piece_of(a) != piece_of(b)) return false;
  }
  return true;
}

/// `holder` is the part itself, or the fused tensor that it is in.
WeightUpdate::Copy copy_for(const Weight& weight, std::int64_t first, const Source::Part& part,
                            const Source::Part& holder, const ConstTensorView& tensor) {
  const bool swapped = holder.has_inputs_first(tensor.shape);
  blaming(quote(holder.name), [&] { require_dense(tensor, swapped ? holder.swapped() : holder.shape); });
  device::WeightCopy how{.count = part.shape.elements(),
                         .first = first,
                         .rows = part.shape[0],
                         .columns = part.columns(),
                         .swapped_rows = weight->transposed ? weight->shape[0] : 0,
                         .swapped_columns = weight->transposed ? weight->shape[1] : 0};
  std::int64_t start = &holder == &part ? 0 : part.matrix * part.fused_rows() * how.columns;
  if (&holder != &part && (swapped || !part.rows.is_one_run())) {
    how.count = part.fused_rows() * how.columns;
    how.map = part.rows;
    how.given_rows = swapped ? part.fused_rows() : 0;
  } else if (&holder != &part) {
    start += part.rows.first * how.columns;
  }
  const ConstTensorView flat{tensor.data, tensor.dtype, tensor.device, {tensor.shape.elements()}};
  return {weight, how, flat.slice(0, start, start + how.count)};
}

}  // namespace

WeightUpdate::WeightUpdate(const ModelConfig& config, const std::map<std::string, ConstTensorView>& tensors) {
  std::map<std::string, ConstTensorView, std::less<>> given;
  for (const auto& [name, tensor] : tensors) {
    if (!given.emplace(plain_name(name), tensor).second) fail("{} is given under two names", quote(name));
  }
  if (const auto head = given.find(head_name); config.is_tied() && head != given.end()) {
    const Source::Part& table = config.lookup.table->parts[0];
    blaming(quote(head_name), [&] { require_dense(head->second, table.shape); });
    tied_.emplace(head->second, given.emplace(plain_name(table.name), head->second).first->second);
    given.erase(head);
  }

  std::set<std::string> taken;
  for (const Weight& weight : config.weights()) {
    std::int64_t first = 0;
    for (const Source::Part& part : weight->parts) {
      const std::int64_t count = part.shape.elements();
      const Source::Part& holder = part.fused && !given.contains(plain_name(part.name)) ? *part.fused : part;
      if (const auto found = given.find(plain_name(holder.name)); found != given.end()) {
        if (weight->packing) fail("{} is quantised, so it cannot be updated in place", quote(holder.name));
        copies_.push_back(copy_for(weight, first, part, holder, found->second));
        taken.insert(found->first);
      }
      first += count;
    }
  }
  for (const auto& [name, tensor] : given) {
    if (!taken.contains(name) && !is_of_no_use(name, config)) fail("the model has no weight {}", quote(name));
  }
}

void WeightUpdate::write(const detail::ModelState& model) const {
  const auto is_on_gpu = [](const Copy& copy) { return copy.from.device != host_device; };
  if (!model.on_gpu &&
      (std::ranges::any_of(copies_, is_on_gpu) || (tied_ && tied_->first.device != host_device)))
    fail("the reference takes tensors in host memory");
  if (tied_ && !are_equal(tied_->first, tied_->second, model.on_gpu ? &model.on_gpu->stream() : nullptr))
    fail("{} differs from the embeddings, to which this model ties it", quote(head_name));
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a Model is const to all else
  auto& own = const_cast<detail::ModelState&>(model);
  own.on_gpu ? write_on_gpu(*own.on_gpu) : write_on_cpu(own.on_cpu);
}

void WeightUpdate::write_on_cpu(HostWeights& weights) const {
  for (const auto& [weight, how, from] : copies_) {
    std::vector<float>& values = weights.at(weight);
    for (std::int64_t i = 0; i < how.count; ++i) {
      if (const std::int64_t place = how.place_of(i); place != device::RowMap::none)
        values[place] = static_cast<float>(ops::read_element(
            from.dtype, static_cast<const std::byte*>(from.data) + i * size_of(from.dtype)));
    }
  }
}

void WeightUpdate::write_on_gpu(DeviceWeights& weights) const {
  const Stream& stream = weights.stream();
  const int own = weights.context().device().ordinal;
  const auto is_plain = [](const Copy& copy) {
    return copy.from.dtype == copy.weight->dtype && !copy.weight->transposed && copy.how.map.is_one_run() &&
           copy.how.given_rows == 0;
  };
  std::optional<Kernel> convert;
  if (!std::ranges::all_of(copies_, is_plain))
    convert =
        weights.compiler.compile(jit::embedded_program("kjit/models/convert.cuh")).kernel("convert_weight");
  // What must be converted and is elsewhere comes in pieces, so that a full GPU fails before any write.
  constexpr std::int64_t piece = 1 << 22;
  const bool stages = std::ranges::any_of(
      copies_, [&](const Copy& copy) { return !is_plain(copy) && copy.from.device != own; });
  auto staged = weights.context().pool().allocate<float>(stream, {stages ? piece : 0});
  const auto write = [&](const Copy& copy, void* to) {
    const DType dtype = copy.weight->dtype;
    if (is_plain(copy))
      return stream.copy(static_cast<std::byte*>(to) + copy.how.first * size_of(dtype), copy.from.data,
                         size_in_bytes(copy.from));
    for (std::int64_t start = 0; start < copy.from.shape[0]; start += piece) {
      const ConstTensorView from = copy.from.slice(0, start, std::min(start + piece, copy.from.shape[0]));
      if (from.device != own) stream.copy(staged.data(), from.data, size_in_bytes(from));
      device::WeightCopy how = copy.how;
      how.start = start;
      how.count = from.shape[0];
      convert->launch(stream, {.grid = ceil_div(from.shape[0], 1024), .block = 256}, how,
                      from.device != own ? staged.data() : from.data, static_cast<int>(size_of(from.dtype)),
                      from.dtype == DType::f16, to, dtype == DType::f32);
    }
  };
  std::vector<Weight> changed;
  std::map<Weight, std::vector<const Copy*>> copies_of;
  for (const Copy& copy : copies_) {
    if (!copies_of.contains(copy.weight)) changed.push_back(copy.weight);
    copies_of[copy.weight].push_back(&copy);
  }
  weights.rewrite(
      changed, [&](const Weight& weight) { return copies_of[weight].size() == weight->parts.size(); },
      [&](const Weight& weight, void* to) {
        for (const Copy* copy : copies_of[weight]) write(*copy, to);
      });
}

}  // namespace kjit::models
