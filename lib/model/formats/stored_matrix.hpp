// A quantised matrix in a checkpoint's files, whatever its format: weight = scale * (number - zero point).
#pragma once

#include "kernels_src/quant/stored.h"
#include "model/shards.hpp"
#include "model/steps.hpp"
#include "ops/quant/packed_shape.hpp"

namespace kjit::models {

/// A linear layer of a checkpoint.
struct StoredModule {
  /// `weight` is the name that its plain weight would have. A shape of three axes is a stack of experts.
  StoredModule(const std::string& weight, const Dims& shape, const Shards* its_files = nullptr);

  std::string operator/(std::string_view tensor) const { return name + "." + std::string{tensor}; }

  /// Null if there is none, or if there are no files.
  const StoredTensor* find(std::string_view tensor) const;

  std::string name;
  int stack;
  int rows;  // of them all
  int inputs;
  const Shards* files;
};

bool is_quantized(const Shards& files, const std::string& weight);

struct StoredMatrix {
  /// With a scale for each group of each row, and no tensors yet. A group of all the inputs has the size 0.
  StoredMatrix(const StoredModule& module, int bits, int its_group_size);

  int rows() const { return values.rows; }
  int groups() const;

  /// Bytes of [rows, inputs], with a scale for each of so many rows.
  void hold_bytes(const StoredModule& module, ops::WeightType type, std::string_view scale_name,
                  int rows_to_a_scale);

  /// FP4's codes, two to a byte, and a byte for each group. The names follow the module's.
  void hold_fp4(const StoredModule& module, ops::WeightType type, std::string_view codes_ending,
                std::string_view scales_ending);

  /// What the config alone says.
  Packing declared_packing() const;

  /// Throws unless the tensors are as described. It takes the scales' dtype from them.
  Packing check(const Shards& files);

  std::vector<std::string> names(const Shards& files) const;

  /// The rows and inputs that a part has of it, which the members below then read. Throws if those do not
  /// start on whole words and groups.
  StoredMatrix share_of(const Source::Part& part) const;

  /// Appends the scales and any zero points, for each row and each group of a size that divides the stored
  /// one.
  void read_grids(const Shards& files, int size, ops::LooseWeights& grids) const;

  /// Into [rows, inputs].
  void dequantize(const Shards& files, std::span<const int> order, float* weights) const;

  [[noreturn]] void refuse_values(const Shards& files) const;

  /// GPTQ's first version stores each zero point less 1, and its writers differ in how they took that off.
  enum class Lowered { no, by_word, by_field };

  std::string module_name;
  bool is_fused = false;  // it has other parts' rows too
  int inputs;
  int group_size;
  int block_rows = 1;
  device::StoredValues values;
  StoredTensor words{};
  std::optional<StoredTensor> places{};

  StoredTensor scales{};
  bool scales_by_group = false;  // they are [groups, rows]
  bool rounds_weights = false;   // to the scales' dtype

  std::string global_scale{};  // the tensor of NVFP4's
  bool divides = false;        // by that
  float global = 1;

  std::optional<StoredTensor> zeros{};
  device::Fields zero_fields{};  // by row and group
  Lowered lowered = Lowered::no;

  std::string group_index{};  // the tensor that has each input's group, if it is there
  std::string shape{};        // likewise, of the rows and the inputs
  std::string passed_over{};  // likewise, one that says nothing new

  std::optional<InputRounding> rounding{};
  std::string input_scale{};  // if it is fixed
  std::string input_zero{};

  // Of a share.
  Region words_region{};
  Region places_region{};
  Region zeros_region{};
  Region scales_region{};  // in elements
  int row_in_block = 0;    // its first's

 private:
  void check_scales(const Shards& files);
  static float read_factor(const Shards& files, const std::string& name);
  std::vector<int> read_order(const Shards& files) const;
  std::vector<float> read_scales(const Shards& files) const;
  std::vector<unsigned> read_zeros(const Shards& files) const;
};

}  // namespace kjit::models
