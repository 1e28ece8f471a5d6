#include "engine/device_weights.hpp"

#include <algorithm>
#include <cmath>

#include <kjit/ops/quant_linear.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "engine/weight_forms.hpp"
#include "jit/embedded.hpp"
#include "ops/definition.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/quant/repack.hpp"
#include "runtime/compiler_state.hpp"
#include "runtime/staging.hpp"

namespace kjit::models {
namespace {

bool always(const Weight& /*weight*/) { return true; }

}  // namespace

ops::PackedShape packed_shape_of(const Source& source) {
  return blaming(quote(source.parts[0].name), [&] {
    return ops::PackedShape::of_rows(source.packing->format, source.shape[0] / source.stack, source.shape[1]);
  });
}

DeviceWeights::DeviceWeights(const Compiler& its_compiler, const std::vector<Weight>& weights,
                             const DeviceWeights* lender)
    : compiler{its_compiler}, arena_{context_of(compiler, "a model")} {
  for (const Weight& weight : weights) {
    Tensors& own = tensors_[weight];
    // The megakernel finds packed weights by their place in the block, so those are copied.
    if (const Weight& lent = weight->origin && !weight->packing ? weight->origin : weight;
        lender != nullptr && lender->tensors_.contains(lent)) {
      own = lender->tensors(lent);
      continue;
    }
    weights_.push_back(weight);
    if (weight->bf12) {
      arena_.add(own.values, DType::i32, ops::bf12_shape(weight->shape[0], weight->shape[1]));
      continue;
    }
    if (!weight->is_packed_on_gpu()) {
      arena_.add(own.values, weight->dtype, weight->shape);
      continue;
    }
    const ops::PackedShape shape = packed_shape_of(*weight);
    const auto& [format, order, inputs, on_load] = *weight->packing;
    const auto all = [&](const Dims& one) { return Dims{weight->stack * one[0], one[1]}; };
    arena_.add(own.values, DType::i32, all(shape.weight()));
    arena_.add(own.scales, shape.scale_dtype(), all(shape.scales()));
    if (format.zero_points) arena_.add(own.zeros, DType::i8, all(shape.zeros()));
    if (!order.empty()) arena_.add(own.order, DType::i32, {order.size()});
    if (inputs && inputs->scale) arena_.add(own.input_scale, DType::f32, {1});
    if (weight->origin && lender == nullptr)
      arena_.add(own.bounds, DType::f32, {(screen_ = weight)->shape[0]});
  }
  arena_.allocate("the model's weights");
  start_ = (*this)[weights_[0]].data;
  for (const Weight& weight : weights_) {
    if (weight->origin && weight != screen_) fill_from(lender->tensors(weight->origin), weight);
  }
  std::erase_if(weights_, [](const Weight& weight) { return weight->origin != nullptr; });
}

void DeviceWeights::upload(void* place, std::size_t bytes, const Fill& fill) const {
  Staging::of(context())->upload(
      arena_.stream, bytes, 1,
      [&](std::size_t first, std::size_t count, std::byte* chunk) {
        fill(first, {chunk, count});
      },
      [&](std::size_t first, std::size_t count, std::byte* chunk) {
        arena_.stream.copy(static_cast<std::byte*>(place) + first, chunk, count);
      });
}

void DeviceWeights::rewrite(std::span<const Weight> weights,
                            const std::function<bool(const Weight&)>& is_whole,
                            const std::function<void(const Weight&, void*)>& write) {
  const bool changes_head = screen_ && std::ranges::count(weights, screen_->origin) > 0;
  {
    // What `round` will need, so that a full GPU fails before any write.
    const auto reserved =
        arena_.buffer(changes_head ? screen_->bytes() + 4 * screen_->shape[0] : 0, "the head's copy");
    Bf12Packer packer{compiler, arena_, weights};
    for (const Weight& weight : weights) {
      const TensorView values = (*this)[weight];
      if (weight->bf12 && !is_whole(weight)) packer.unpack(values);
      write(weight, weight->bf12 ? packer.plain() : values.data);
      if (weight->bf12) packer.pack(values, overflows_[weight]);
    }
    packer.finish();
  }
  if (changes_head) fill_from(tensors(screen_->origin), screen_);
  arena_.stream.synchronize();
  context().pool().trim();
}

void DeviceWeights::read(const Checkpoint& checkpoint, const LoadProgress& progress) {
  const auto kept_meanwhile = Staging::of(context());
  std::size_t total = 0;
  for (const Weight& weight : weights_) total += bytes_of((*this)[weight]);
  std::size_t done = 0;
  rewrite(weights_, always, [&](const Weight& weight, void* values) {
    if (weight->is_packed_on_gpu()) {
      for (int i = 0; i < weight->stack; ++i)
        weight->is_stored_packed() ? read_packed(checkpoint, weight, i) : read_rounded(checkpoint, weight, i);
    } else if (weight->packing) {
      read_widened(checkpoint, weight);
    } else {
      const std::size_t size = size_of(weight->dtype);
      upload(values, weight->shape.elements() * size, [&](std::size_t first, std::span<std::byte> bytes) {
        checkpoint.read(*weight, weight->dtype, first / size, bytes);
      });
    }
    if (progress) progress(done += bytes_of((*this)[weight]), total);
  });
}

DeviceWeights::Tensors DeviceWeights::stacked(const Weight& weight) const {
  Tensors own = tensors(weight);
  for (TensorView* array : {&own.values, &own.scales, &own.zeros}) {
    if (*array) *array = shaped(*array, {weight->stack, array->shape[0] / weight->stack, array->shape[1]});
  }
  return own;
}

DeviceWeights::Tensors DeviceWeights::one_of_stack(const Weight& weight, int index) const {
  Tensors own = stacked(weight);
  for (TensorView* array : {&own.values, &own.scales, &own.zeros}) {
    if (*array) *array = array->slice(0, index, index + 1);
  }
  return own;
}

void DeviceWeights::read_widened(const Checkpoint& checkpoint, const Weight& weight) const {
  const std::vector<float> floats = checkpoint.read_floats(*weight);
  std::vector<bf16> values(floats.size());
  std::ranges::transform(floats, values.begin(), [](float value) { return bf16{value}; });
  arena_.stream.copy((*this)[weight].data, values.data(), bytes_of((*this)[weight]));
}

void DeviceWeights::read_packed(const Checkpoint& checkpoint, const Weight& weight, int in_stack) const {
  const std::span stored = weight->parts_of(in_stack);
  const Shards& files = checkpoint.files();
  const ops::PackedShape shape = packed_shape_of(*weight);
  std::vector<Buffer<std::byte>> scratch;
  const auto as_stored = [&](const StoredTensor& tensor, const Region& region) {
    std::byte* place =
        scratch.emplace_back(arena_.buffer(static_cast<std::int64_t>(region.size()), quote(tensor.name)))
            .data();
    upload(place, region.size(), [&](std::size_t first, std::span<std::byte> bytes) {
      files.read(tensor.name, region, first, bytes);
    });
    return reinterpret_cast<const unsigned*>(place);
  };
  std::vector<device::StoredValues> parts;
  ops::LooseWeights grids;
  for (const Source::Part& part : stored) {
    const StoredMatrix matrix = checkpoint.matrix(part);
    parts.push_back(matrix.values);
    parts.back().words = as_stored(matrix.words, matrix.words_region);
    if (matrix.places) parts.back().places = as_stored(*matrix.places, matrix.places_region);
    matrix.read_grids(files, shape.format.group_size, grids);
  }

  const Tensors own = one_of_stack(weight, in_stack);
  describe_inputs(weight);
  arena_.stream.copy(own.scales.data, shape.pack_scales(grids.scales, grids.row_scales).data(),
                     bytes_of(own.scales));
  if (own.zeros)
    arena_.stream.copy(own.zeros.data, shape.pack_zeros(grids.zeros).data(), bytes_of(own.zeros));
  if (const auto flawed = ops::repack(compiler, arena_.stream, shape, parts,
                                      static_cast<const int*>(own.order.data), own.values.data))
    checkpoint.matrix(stored[*flawed]).refuse_values(files);
}

void DeviceWeights::read_rounded(const Checkpoint& checkpoint, const Weight& weight, int in_stack) const {
  const std::int64_t elements = weight->shape.elements() / weight->stack;
  Buffer<std::byte> plain = arena_.buffer(2 * elements, "a matrix to round");
  upload(plain.data(), plain.bytes(), [&](std::size_t first, std::span<std::byte> bytes) {
    checkpoint.read(*weight, DType::bf16, in_stack * elements + first / 2, bytes);
  });
  round(plain.data(), weight, in_stack);
}

void DeviceWeights::fill_from(const Tensors& origin, const Weight& weight) const {
  if (weight->packing->on_load) {
    const bool is_packed = weight->origin->is_packed_on_gpu();
    return round(is_packed ? transposed(origin, *weight->origin).data() : origin.values.data, weight, 0,
                 is_packed);
  }
  for (const auto array :
       {&Tensors::values, &Tensors::scales, &Tensors::zeros, &Tensors::order, &Tensors::input_scale}) {
    if (origin.*array)
      arena_.stream.copy((tensors(weight).*array).data, (origin.*array).data, bytes_of(origin.*array));
  }
}

/// Its product with the identity, which serves every format.
Buffer<std::byte> DeviceWeights::transposed(const Tensors& packed, const Source& source) const {
  const std::int64_t inputs = source.shape[1];
  std::vector<bf16> identity(inputs * inputs);
  for (std::int64_t i = 0; i < inputs; ++i) identity[i * inputs + i] = bf16{1.0F};
  Buffer<std::byte> x = arena_.buffer(2 * inputs * inputs, "an identity matrix");
  Buffer<std::byte> y = arena_.buffer(2 * source.shape.elements(), "a matrix to round");
  arena_.stream.copy(x.data(), identity.data(), x.bytes());
  QuantLinear::Args args{.x = {x.data(), DType::bf16, packed.values.device, {inputs, inputs}},
                         .weight = packed.values,
                         .scales = packed.scales,
                         .y = {y.data(), DType::bf16, packed.values.device, {inputs, source.shape[0]}}};
  args.zeros = packed.zeros;
  const auto product = QuantLinear::compile(compiler, packed_shape_of(source).spec());
  product.execute(arena_.stream, args);
  arena_.stream.synchronize();
  return y;
}

void DeviceWeights::round(const void* plain, const Weight& weight, int in_stack, bool is_transposed) const {
  const ops::PackedShape shape = packed_shape_of(*weight);
  const std::int64_t rows = weight->shape[0] / weight->stack;
  const Tensors own = one_of_stack(weight, in_stack);
  Buffer<std::byte> numbers = arena_.buffer(rows * shape.inputs, "a rounded matrix");
  auto scales = context().pool().allocate<float>(arena_.stream, {rows * shape.groups()});
  compiler.compile(round_program())
      .kernel("round_groups")
      .launch(arena_.stream, {.grid = ceil_div(rows * shape.groups(), 8), .block = 8 * ops::warp_size}, plain,
              rows, shape.groups(), shape.inputs / shape.groups(), is_transposed, shape.layout.type,
              numbers.data(), scales.data(), own.bounds.data);
  arena_.stream.copy(own.scales.data, shape.pack_scales(scales.to_host(arena_.stream)).data(),
                     bytes_of(own.scales));
  const device::StoredValues stored{.fields = device::Fields::of_bytes(shape.inputs),
                                    .rows = static_cast<int>(rows),
                                    .words = reinterpret_cast<const unsigned*>(numbers.data())};
  ops::repack(compiler, arena_.stream, shape, {&stored, 1}, nullptr, own.values.data);
}

void DeviceWeights::describe_inputs(const Weight& weight) const {
  const Tensors& own = tensors(weight);
  if (own.order) arena_.stream.copy(own.order.data, weight->packing->order.data(), bytes_of(own.order));
  if (own.input_scale)
    arena_.stream.copy(own.input_scale.data, &*weight->packing->inputs->scale, sizeof(float));
}

void DeviceWeights::randomize() {
  const Module module = compiler.compile(jit::embedded_program("kjit/models/random.cuh"));
  const LaunchConfig config{.grid = 8 * context().device().multiprocessors, .block = 256};
  unsigned seed = 0;
  const auto fill = [&](const TensorView& view, float mean, float spread) {
    module.kernel(fmt::format("random_{}", to_string(view.dtype)))
        .launch(arena_.stream, config, view.data, view.shape.elements(), ++seed, mean, spread);
  };
  rewrite(weights_, always, [&](const Weight& weight, void* values) {
    // A matrix keeps its input's size, and a vector is near one.
    const Tensors& own = tensors(weight);
    const bool matrix = weight->shape.rank() > 1;
    const float spread = matrix ? std::sqrt(3.0F / static_cast<float>(weight->shape[1])) : 0.25F;
    if (!weight->is_packed_on_gpu())
      return fill({values, weight->dtype, own.values.device, weight->shape}, matrix ? 0.0F : 1.0F, spread);
    const device::WeightLayout layout = packed_shape_of(*weight).layout;
    module.kernel("random_words")
        .launch(arena_.stream, config, own.values.data, own.values.shape.elements(), ++seed, layout);
    const float scale = spread / static_cast<float>(is_integer(layout.type) ? layout.offset() : 1);
    if (is_fp4(layout.type)) {
      module.kernel("random_fp4_scales")
          .launch(arena_.stream, config, own.scales.data, own.scales.shape.elements() / 4, ++seed, layout,
                  static_cast<int>(weight->shape[1]), scale / 5);
    } else {
      fill(own.scales, scale, scale / 4);
    }
    if (own.zeros) arena_.stream.fill(own.zeros.data, std::byte{0}, bytes_of(own.zeros));
    describe_inputs(weight);
  });
}

}  // namespace kjit::models
