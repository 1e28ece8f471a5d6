// A model's shape, from its folder's JSON files.
#pragma once

#include <string>
#include <vector>

#include <kjit/ops/rms_norm.hpp>

#include "core/files.hpp"

namespace kjit::models {

struct AttentionShape {
  /// With a gate, each head's query is followed by its gate.
  int query_rows() const { return query_heads * head_dim * (gated ? 2 : 1); }
  int key_rows() const { return kv_heads * head_dim; }
  int inputs() const { return query_rows() + 2 * key_rows(); }
  int outputs() const { return query_heads * head_dim; }

  int query_heads;
  int kv_heads;
  int head_dim;
  bool gated;
  bool head_norms;
  bool input_bias;
  bool output_bias;
  std::vector<double> frequencies;  // of each pair that turns
  double rotary_scale;
};

/// Gated DeltaNet. Its one projection gives q, k and v, which are the channels, and then z, a and b.
struct DeltaShape {
  int key_rows() const { return key_heads * key_dim; }
  int outputs() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_rows() + outputs(); }
  int first_a() const { return channels() + outputs(); }
  int inputs() const { return first_a() + 2 * value_heads; }

  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  int conv_width;
};

inline constexpr int max_model_positions = 1 << 30;

enum class Mixer { attention, delta };

struct ModelConfig {
  /// Errors name the file and the key.
  static ModelConfig load(const fs::path& folder);

  bool has(Mixer mixer) const;

  /// Throws unless there are some, and all are in the vocabulary.
  void require_tokens(std::span<const int> tokens) const;

  int vocabulary;
  int hidden;
  int intermediate;
  int max_positions;
  double epsilon;
  NormWeight norm;
  bool tied;
  bool mlp_bias;
  std::vector<Mixer> layers;
  AttentionShape attention;
  DeltaShape delta;
  std::vector<int> end_tokens;
  std::vector<std::string> unused;  // keys that transformers ignores too, quoted for a warning
};

}  // namespace kjit::models
