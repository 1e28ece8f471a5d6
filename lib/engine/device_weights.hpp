#pragma once

#include <map>

#include <kjit/models/model.hpp>

#include "engine/bf12_packer.hpp"
#include "model/checkpoint.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::models {

/// Of one matrix of a stack. Throws, naming the weight, unless `quant_linear` takes it.
ops::PackedShape packed_shape_of(const Source& source);

/// Weights on the GPU. Any stream may use them once they have been filled.
class DeviceWeights {
 public:
  /// It shares those that a `lender` has as they are, and fills those whose origin is there. The lender must
  /// outlive it. With none, origins are among its own.
  DeviceWeights(const Compiler& its_compiler, const std::vector<Weight>& weights,
                const DeviceWeights* lender = nullptr);

  void read(const Checkpoint& checkpoint, const LoadProgress& progress);
  void randomize();

  /// Calls `write(weight, its values in its own dtype)` for each, to queue a change on `stream()`, and waits.
  /// Those values are the old ones unless `is_whole` says that all are written.
  void rewrite(std::span<const Weight> weights, const std::function<bool(const Weight&)>& is_whole,
               const std::function<void(const Weight&, void*)>& write);

  /// A plain weight has only the first.
  struct Tensors {
    TensorView values;
    TensorView scales;
    TensorView zeros;
    TensorView order;
    TensorView input_scale;
    TensorView bounds;  // of a screen's rows
  };

  const Tensors& tensors(const Weight& weight) const { return tensors_.at(weight); }

  /// The same, with a first axis along a stack.
  Tensors stacked(const Weight& weight) const;

  /// An empty view for no weight.
  TensorView operator[](const Weight& weight) const { return weight ? tensors(weight).values : TensorView{}; }

  // All of its own lie in one block of memory.
  const void* start() const { return start_; }
  std::int64_t bytes() const { return arena_.bytes(); }
  std::int64_t offset_of(const TensorView& tensor) const {
    return static_cast<const std::byte*>(tensor.data) - static_cast<const std::byte*>(start());
  }

  const Context& context() const { return arena_.context; }
  const Stream& stream() const { return arena_.stream; }

  const Compiler compiler;

 private:
  using Fill = std::function<void(std::size_t first, std::span<std::byte> bytes)>;

  void upload(void* place, std::size_t bytes, const Fill& fill) const;
  void read_packed(const Checkpoint& checkpoint, const Weight& weight, int in_stack) const;
  void read_widened(const Checkpoint& checkpoint, const Weight& weight) const;
  void read_rounded(const Checkpoint& checkpoint, const Weight& weight, int in_stack) const;
  void fill_from(const Tensors& origin, const Weight& weight) const;

  /// From a matrix in bf16 on the GPU.
  void round(const void* plain, const Weight& weight, int in_stack, bool is_transposed = false) const;
  Buffer<std::byte> transposed(const Tensors& packed, const Source& source) const;
  Tensors one_of_stack(const Weight& weight, int index) const;
  void describe_inputs(const Weight& weight) const;

  Arena arena_;
  std::vector<Weight> weights_;  // that `read` or `randomize` fills
  const void* start_ = nullptr;
  std::map<Weight, Tensors> tensors_;
  std::map<Weight, Buffer<std::byte>> overflows_;  // of those in bf12
  Weight screen_;
};

}  // namespace kjit::models
