// What the commands that run a model make of their options.
#pragma once

#include <kjit/models/decoder.hpp>
#include <kjit/serving/scheduler.hpp>

#include "cli/commands.hpp"
#include "core/files.hpp"
#include "model/formats/recipe.hpp"

namespace kjit::cli {

/// On a terminal, a line that is gone once the work is done. What else is printed meanwhile overwrites it.
class ProgressLine {
 public:
  explicit ProgressLine(const Options& options);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { show(""); }

  void show(const std::string& text) const;
  LoadProgress hearer() const;

 private:
  bool on_terminal_;
};

models::Recipe chosen_recipe(const Options& options);
std::optional<int> chosen_drafts(const Options& options);
SchedulerOptions chosen_scheduling(const Options& options);

/// Throws unless it is a folder. The Python package's command puts one in the place of a hub name.
fs::path chosen_model(const std::string& name);

void require_context(const models::ModelConfig& config, std::int64_t tokens);

/// On the GPU of --device, or the reference with --cpu. A terminal shows the progress.
Model load_model(const Options& options, const fs::path& folder);

/// Likewise. `usual` is the GPU's engine if there is no --engine.
Decoder load_decoder(const Options& options, const fs::path& folder, std::int64_t max_context,
                     std::optional<DecoderEngine> usual = {});

/// A count as people type it, which must fit an int.
int parse_int(std::string_view flag, std::string_view text);

/// As it would be with all the room that it could want. Throws if it could not be, before any weight is read.
void check_scheduling(const Options& options);
Scheduler load_scheduler(const Options& options);
void follow_scheduler(const Options& options);

// The parts of `generate`, for a caller with a tokenizer.
GenerateOptions chosen_draws(const Options& options, std::optional<int> end_token);
std::optional<int> chosen_context(const Options& options);

/// `text_of` gives what a token adds to the output, and with none what is left.
void continue_prompt(const Options& options, const std::vector<int>& prompt, std::optional<int> end_token,
                     const std::function<std::string(std::optional<int>)>& text_of);

/// As `corpus build` feeds them.
std::vector<std::vector<int>> corpus_prompts(const Options& options);

}  // namespace kjit::cli
