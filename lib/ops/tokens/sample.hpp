#pragma once

#include <cmath>

#include <kjit/ops/sample.hpp>

#include "kernels_src/tokens/sample_params.h"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

/// What a row gives whose logits are all NaN or minus infinity.
inline constexpr int no_token = -1;

/// How a token is drawn, as in SampleSpec's Args.
struct Draw {
  /// Throws unless these are in range.
  Draw(double heat, std::int64_t k, double p, std::int64_t noise_seed, double least_share = 0);

  /// In float64, but for the ranks.
  int choose(std::span<const float> logits, std::int64_t position, std::int64_t row) const;

  double temperature;
  float inverse_temperature;  // 0 for the argmax
  int top_k;
  float top_p;
  std::int64_t seed;
  float min_p;
};

/// As in SampleSpec's Args.
struct Penalties {
  bool operator==(const Penalties&) const = default;

  /// In f32, as it decides ranks.
  float applied(float logit, int count) const;

  float repetition = 1;
  float presence = 0;
  float frequency = 0;
};

/// A row's softmax, in float64. The logits must outlive it.
class LogProbs {
 public:
  explicit LogProbs(std::span<const float> logits);

  double of(int token) const;

  /// With `no_token` past the possible ones.
  std::vector<int> likeliest(int count) const;

 private:
  std::span<const float> logits_;
  double highest_ = -HUGE_VAL;
  double log_mass_ = 0;
};

struct SampleCall {
  static constexpr auto kernels = std::to_array<std::string_view>(
      {"sample_groups", "sample_groups_by_warps", "sample_choose", "sample_log_probs"});

  void enqueue(Queue& queue);

  device::SampleParams params;
  std::int64_t rows;
  int parts;
  int threads;
  bool wants_log_probs;
  bool by_warps;
  std::size_t workspace_bytes;
};

/// The part of a Definition that `argmax` and `sample` share.
template <class Spec>
struct TokenChoice : WarpTuned {
  static constexpr auto kernels = SampleCall::kernels;

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "of the logits: f32, bf16 or f16");
    visit("vocabulary", spec.vocabulary, "1 to 1048576");
  }

  struct Plan {
    Spec spec;
    int threads;
  };

  static Sizes check_sizes() { return {{"rows", 9}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"rows", 1}}, {{"rows", 64}}}; }
};

template <>
struct Definition<ArgmaxSpec> : TokenChoice<ArgmaxSpec> {
  using Spec = ArgmaxSpec;

  static constexpr std::string_view name = "argmax";
  static constexpr std::string_view summary = "the token of each row's highest logit";

  KJIT_ARGUMENTS(logits, tokens, workspace);

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static SampleCall bind(const Plan& plan, const Spec::Args& args, const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

template <>
struct Definition<SampleSpec> : TokenChoice<SampleSpec> {
  using Spec = SampleSpec;

  static constexpr std::string_view name = "sample";
  static constexpr std::string_view summary =
      "a seeded draw from each row, with its own cuts, penalties and mask";

  KJIT_ARGUMENTS(logits, tokens, temperature, top_k, top_p, seed, positions, start_position, workspace, min_p,
                 temperatures, top_ks, top_ps, min_ps, seeds, counts, repetition_penalties,
                 presence_penalties, frequency_penalties, mask, log_probs, top_tokens, top_log_probs, forced);

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static SampleCall bind(const Plan& plan, const Spec::Args& args, const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
