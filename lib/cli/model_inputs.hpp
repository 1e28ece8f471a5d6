// What the commands that run a model make of their options.
#pragma once

#include <kjit/models/decoder.hpp>

#include "cli/commands.hpp"
#include "cli/language.hpp"
#include "models/formats/recipe.hpp"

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

/// Throws, naming `what` needs it, in the command that is built without Python.
Language& language_for(const Options& options, std::string_view what);

/// `name` if it is a folder, or else that model of the hub. Without `whole` it may have only the config.
fs::path chosen_model(const Options& options, const std::string& name, bool whole = true);

void require_context(const models::ModelConfig& config, std::int64_t tokens);

/// On the GPU of --device, or the reference with --cpu. A terminal shows the progress.
Model load_model(const Options& options, const fs::path& folder);

/// Likewise. `usual` is the GPU's engine if there is no --engine.
Decoder load_decoder(const Options& options, const fs::path& folder, std::int64_t max_context,
                     std::optional<DecoderEngine> usual = {});

/// A count as people type it, which must fit an int.
int parse_int(std::string_view flag, std::string_view text);

}  // namespace kjit::cli
