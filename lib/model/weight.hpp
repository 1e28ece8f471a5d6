// Where a model's weight is stored, and how it is kept.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <kjit/ops/packed_weights.hpp>

#include "kernels_src/common/row_map.h"
#include "kernels_src/matrix/bf12.h"

namespace kjit::models {

/// What a checkpoint has done to a quantised matrix's inputs.
struct InputRounding {
  bool operator==(const InputRounding&) const = default;

  DType dtype;         // i8 or e4m3
  int group_size = 0;  // of one token's inputs to a scale; 0 for all
  bool asymmetric = false;
  std::optional<float> scale{};  // if it is fixed, as the zero point then is
  float zero = 0;
  bool on_cpu = true;  // transformers rounds there too
};

/// A quantised matrix, as the GPU keeps it.
struct Packing {
  bool operator==(const Packing&) const = default;

  WeightFormat format;
  std::vector<int> order{};  // of the inputs, if theirs does not keep a group together
  std::optional<InputRounding> inputs{};
  bool on_load = false;  // it is stored plain, and rounded as it is loaded
};

/// The recipe for one weight: stored tensors, one after the other, and then zeros to fill the shape.
struct Source {
  /// Where a rank's share starts in a stored tensor.
  struct Cut {
    Dims whole;
    int row = 0;
    int column = 0;
  };

  /// Of the last two axes of a stored tensor.
  enum class Axes { outputs_first, inputs_first, by_shape };

  struct Part {
    const Dims& stored_shape() const { return cut ? cut->whole : shape; }
    std::int64_t columns() const { return stored_shape().elements() / stored_shape()[0]; }

    // Of the fused tensor.
    bool is_in_stack() const { return fused && fused->shape.rank() > shape.rank(); }
    std::int64_t fused_rows() const {
      return fused->shape.elements() / columns() / (is_in_stack() ? fused->shape[0] : 1);
    }

    /// For a tensor of this shape that holds it.
    bool has_inputs_first(const Dims& stored) const {
      return axes == Axes::inputs_first || (axes == Axes::by_shape && stored == swapped() && stored != shape);
    }
    Dims swapped() const { return {shape[0], shape[2], shape[1]}; }

    std::string name;
    Dims shape;
    bool delicate = false;  // too small and too weighty to be worth quantising

    // A checkpoint may keep it in one tensor with others instead: as some rows of one matrix of a stack.
    std::shared_ptr<const Part> fused{};
    int matrix = 0;
    device::RowMap rows{};

    std::optional<Cut> cut{};
    Axes axes = Axes::outputs_first;  // of a fused one, which then has three
  };

  bool is_stored_packed() const { return packing && !packing->on_load; }
  bool is_packed_on_gpu() const { return packing && !widened; }

  /// Of a matrix, without the zeros.
  int rows() const {
    std::int64_t count = 0;
    for (const Part& part : parts) count += part.shape[0];
    return static_cast<int>(count);
  }

  std::span<const Part> parts_of(int in_stack) const {
    return std::span{parts}.subspan(in_stack * parts.size() / stack, parts.size() / stack);
  }

  /// Of a matrix, without any scales.
  std::int64_t bytes() const {
    if (bf12)
      return shape[0] / device::Bf12::rows *
             device::Bf12::strip_bytes(static_cast<int>(shape[1] / device::Bf12::inputs));
    if (!is_packed_on_gpu()) return 2 * shape.elements();
    const WeightFormat& format = packing->format;
    return shape.elements() * (format.sparsity == Sparsity::none ? format.bits : format.bits / 2 + 1) / 8;
  }

  std::vector<Part> parts;
  Dims shape;
  DType dtype = DType::bf16;  // on the GPU
  bool transposed = false;    // the first and the last axis of its parts are swapped
  std::optional<Packing> packing{};
  bool widened = false;                    // the GPU keeps it in `dtype`, however it is stored
  int stack = 1;                           // so many matrices of one shape and format, each packed by itself
  std::shared_ptr<const Source> origin{};  // in place of stored tensors: a weight that is on the GPU
  bool bf12 = false;                       // the GPU keeps its bf16 in 12 bits
};

/// Null where a step has none. Steps that hold the same one share its memory.
using Weight = std::shared_ptr<const Source>;

/// `linear` takes outputs in multiples of 8, so other counts get rows of zeros.
constexpr int padded_rows(int rows) { return (rows + 7) / 8 * 8; }

}  // namespace kjit::models
