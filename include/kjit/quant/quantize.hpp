#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <kjit/models/ranks.hpp>
#include <kjit/runtime/compiler.hpp>

namespace kjit::quant {

struct QuantizeOptions {
  std::string format = "int4";        ///< int4, int6, int8, fp8, nvfp4, mxfp4, or an integer one and "-2:4".
  std::optional<int> group_size{};    ///< 32, 64, 128, or 0 for a row. By default the largest that fits.
  std::optional<std::string> head{};  ///< The output head's format. By default it stays as it is.
  std::function<void(int done, int layers)> progress{};

  /// Each gives the same calibration, runs its share, and they sum what they saw. Rank 0 rounds and writes.
  std::optional<Ranks> ranks{};
};

struct QuantizeSummary {
  /// Relative, for each of the model's layers: of its output on the held-out tokens or, with none, of its
  /// weights.
  std::vector<double> layer_errors;

  // With calibration.
  std::int64_t calibration_tokens = 0;
  std::int64_t held_out_tokens = 0;
  double perplexity_before = 0;
  double perplexity_after = 0;
  /// For each layer, the experts that so few tokens reached that they were rounded to nearest.
  std::vector<std::vector<int>> seldom_experts{};
};

/// From a Hugging Face folder to a new one, by rounding to nearest on the CPU. `out` appears only when it is
/// whole, and must not hold anything yet.
KJIT_API QuantizeSummary quantize(const std::filesystem::path& model, const std::filesystem::path& out,
                                  const QuantizeOptions& options = {});

/// The same by GPTQ on the Compiler's GPU, which holds one block of weights at a time. Each sequence of token
/// ids starts from an empty context, and may have 16,384. The last sixteenth, up to 16,384 tokens, is held
/// out.
KJIT_API QuantizeSummary quantize(const Compiler& compiler, const std::filesystem::path& model,
                                  const std::filesystem::path& out,
                                  const std::vector<std::vector<int>>& calibration,
                                  const QuantizeOptions& options = {});

}  // namespace kjit::quant
