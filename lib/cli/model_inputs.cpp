#include "cli/model_inputs.hpp"

#include <unistd.h>

#include <csignal>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "engine/model_state.hpp"
#include "generate/settings.hpp"
#include "model/checkpoint.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::cli {
namespace {

/// Each rank has all of a draft model. A bundle has no kernels for an MTP head.
void add_drafts(Options options, auto& how, bool by_default = true) {
  how.drafts = chosen_drafts(options);
  how.draft_format = options.draft_format;
  how.always_draft = options.always_draft;
  if (by_default && !how.drafts && !options.draft_model && !options.ranks &&
      !environment_flag("KJIT_NO_COMPILE") && models::Checkpoint{options.model}.config().mtp_files)
    how.drafts = 3;
  options.ranks.reset();
  if (options.draft_model) how.draft_model = load_model(options, chosen_model(*options.draft_model));
}

}  // namespace

ProgressLine::ProgressLine(const Options& options)
    : on_terminal_{!options.follows() && ::isatty(STDERR_FILENO) != 0} {}

void ProgressLine::show(const std::string& text) const {
  if (on_terminal_) std::fprintf(stderr, "\x1b[K%s\r", text.c_str());
}

LoadProgress ProgressLine::hearer() const {
  return [this](std::size_t done, std::size_t total) {
    show(done < total ? fmt::format("loading {}: {}%", format_bytes(total), 100 * done / total) : "");
  };
}

models::Recipe chosen_recipe(const Options& options) {
  return {options.format.value_or("int4"),
          options.group_size ? std::optional{parse_int("--group-size", *options.group_size)} : std::nullopt,
          options.head};
}

std::optional<int> chosen_drafts(const Options& options) {
  if (!options.drafts) return {};
  const int drafts = parse_int("--drafts", *options.drafts);
  ops::require_range("--drafts", drafts, options.draft_model ? 1 : 0, device::max_drawn_tokens - 1);
  return drafts;
}

SchedulerOptions chosen_scheduling(const Options& options) {
  const auto count = [](std::string_view flag, const std::optional<std::string>& text) -> std::optional<int> {
    if (!text) return {};
    const int value = parse_int(flag, *text);
    ops::require_range(flag, value, 1, models::max_model_positions);
    return value;
  };
  return {.sequences = count("--batch", options.batch),
          .max_context = count("--max-context", options.max_context),
          .tokens = count("--cache-tokens", options.cache_tokens),
          .chunk = count("--chunk", options.chunk),
          .batch_invariant = options.batch_invariant,
          .reuse_prefixes = !options.no_prefix_reuse,
          .dtype = models::parse_cache_dtype(options.cache_dtype),
          .engine = options.engine ? std::optional{models::parse_engine(*options.engine)} : std::nullopt,
          .gpu_memory_utilization = options.gpu_memory_utilization,
          .host_cache_bytes = blaming("--host-cache", [&] {
            return static_cast<std::int64_t>(parse_bytes(options.host_cache.value_or("0")));
          })};
}

fs::path chosen_model(const std::string& name) {
  std::error_code ignored;
  if (!fs::is_directory(name, ignored))
    fail("{} is no folder; hub names need the Python package's command", quote(name));
  return name;
}

void require_context(const models::ModelConfig& config, std::int64_t tokens) {
  if (tokens <= config.max_positions) return;
  fail("the context would be full: {} tokens are needed, and the model's max_position_embeddings is {}",
       tokens, config.max_positions);
}

Model load_model(const Options& options, const fs::path& folder) {
  const ProgressLine line{options};
  if (options.ranks && options.cpu) return Model::load_reference(folder, *options.ranks, line.hearer());
  if (options.ranks)
    return Model::load(Compiler{Context{options.device}}, folder, *options.ranks, line.hearer());
  return options.cpu ? Model::load_reference(folder, line.hearer())
                     : Model::load(Compiler{Context{options.device}}, folder, line.hearer());
}

void check_scheduling(const Options& options) {
  SchedulerOptions how = chosen_scheduling(options);
  how.drafts = chosen_drafts(options);
  how.draft_format = options.draft_format;
  models::Settings::check(models::Checkpoint{options.model}.config(), how, !options.cpu);
}

Scheduler load_scheduler(const Options& options) {
  const ProgressLine line{options};
  SchedulerOptions how = chosen_scheduling(options);
  add_drafts(options, how);
  if (options.cpu || options.ranks) return Scheduler{load_model(options, options.model), how};
  how.progress = line.hearer();
  return Scheduler::load(Compiler{Context{options.device}}, options.model, how);
}

void follow_scheduler(const Options& options) {
  SchedulerOptions how = chosen_scheduling(options);
  add_drafts(options, how);
  const Model model = load_model(options, options.model);
  // torchrun signals every rank, and the first needs the others while its requests end.
  for (const int ending : {SIGTERM, SIGINT, SIGPIPE}) std::signal(ending, SIG_IGN);
  Scheduler::follow(model, how);
}

Decoder load_decoder(const Options& options, const fs::path& folder, std::int64_t max_context,
                     std::optional<DecoderEngine> usual) {
  require_context(models::Checkpoint{folder}.config(),
                  max_context);  // so bad files are named even with no GPU
  const ProgressLine line{options};
  DecoderOptions how{.max_context = static_cast<int>(max_context), .progress = line.hearer()};
  add_drafts(options, how, !usual);
  if (!options.cpu) how.engine = options.engine ? models::parse_engine(*options.engine) : usual;
  if (options.ranks) return Decoder{load_model(options, folder), how};
  if (options.cpu) return Decoder::load_reference(folder, how);
  return Decoder::load(Compiler{Context{options.device}}, folder, how);
}

int parse_int(std::string_view flag, std::string_view text) {
  const std::int64_t value = blaming(flag, [&] { return parse_count(text); });
  if (!std::in_range<int>(value)) fail("{}: {} is out of range", flag, value);
  return static_cast<int>(value);
}

}  // namespace kjit::cli
