#include <fmt/format.h>

#include <atomic>
#include <csignal>

#include <kjit/quant/quantize.hpp>

#include "cli/model_inputs.hpp"
#include "core/interrupt.hpp"
#include "core/json.hpp"
#include "core/text.hpp"

namespace kjit::cli {
namespace {

Json json_of(const quant::QuantizeSummary& summary) {
  Json::Object members{
      {"layer_errors", Json::Array(summary.layer_errors.begin(), summary.layer_errors.end())}};
  if (summary.calibration_tokens > 0) {
    members.insert(members.end(), {{"calibration_tokens", summary.calibration_tokens},
                                   {"held_out_tokens", summary.held_out_tokens},
                                   {"perplexity_before", summary.perplexity_before},
                                   {"perplexity_after", summary.perplexity_after}});
    Json::Array seldom;
    for (const std::vector<int>& experts : summary.seldom_experts)
      seldom.emplace_back(Json::Array(experts.begin(), experts.end()));
    members.emplace_back("seldom_experts", std::move(seldom));
  }
  return members;
}

void print(const quant::QuantizeSummary& summary, const std::string& out) {
  const bool calibrated = summary.calibration_tokens > 0;
  fmt::print("layer  relative error of its {}\n", calibrated ? "output, on held-out text" : "weights");
  for (std::size_t i = 0; i < summary.layer_errors.size(); ++i)
    fmt::print("{:>5}  {:.4f}\n", i, summary.layer_errors[i]);
  for (std::size_t i = 0; i < summary.seldom_experts.size(); ++i) {
    if (!summary.seldom_experts[i].empty())
      fmt::print("layer {}: calibration seldom reached these experts, so they were rounded to nearest: {}\n",
                 i, fmt::join(summary.seldom_experts[i], ", "));
  }
  if (calibrated) {
    fmt::print("GPTQ on {} tokens; perplexity on {} held-out ones: {:.4f} before, {:.4f} after\n",
               summary.calibration_tokens, summary.held_out_tokens, summary.perplexity_before,
               summary.perplexity_after);
  } else {
    fmt::print("rounded to nearest; --calibration gives a better model, and its perplexity\n");
  }
  fmt::print("wrote {}\n", quote(out));
}

/// While it lives, a signal that would end the command first unwinds it, so that no draft is left.
class CleanEnding {
 public:
  CleanEnding() {
    for (const int ending : {SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction action {};
      if (::sigaction(ending, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
      action.sa_handler = [](int number) { received_ = number; };
      action.sa_flags = SA_RESETHAND | SA_RESTART;  // so a second one ends it at once
      ::sigaction(ending, &action, nullptr);
      taken_.push_back(ending);
    }
  }
  CleanEnding(const CleanEnding&) = delete;
  CleanEnding& operator=(const CleanEnding&) = delete;

  ~CleanEnding() {
    for (const int ending : taken_) std::signal(ending, SIG_DFL);
    if (received_ != 0) std::raise(received_);
  }

 private:
  static inline std::atomic<int> received_ = 0;
  std::vector<int> taken_;
  const InterruptScope scope_{[] { return received_ != 0; }};
};

}  // namespace

Status quantize(const Options& options) {
  const models::Recipe recipe = chosen_recipe(options);
  const fs::path folder = chosen_model(options.model);
  const ProgressLine line{options};
  const quant::QuantizeOptions how{
      recipe.format, recipe.group_size, recipe.head,
      [&](int done, int layers) { line.show(fmt::format("quantising: {} of {} layers", done, layers)); },
      options.ranks};
  quant::QuantizeSummary summary;
  if (options.calibration) {
    if (!options.sequences) need_python("--calibration");
    const CleanEnding ending;
    summary =
        quant::quantize(Compiler{Context{options.device}}, folder, options.out, *options.sequences, how);
  } else {
    const CleanEnding ending;
    summary = quant::quantize(folder, options.out, how);
  }
  line.show("");
  if (options.json) {
    fmt::print("{}\n", json_of(summary).dump(true));
  } else {
    print(summary, options.out);
  }
  return success;
}

}  // namespace kjit::cli
