#include "cli/inputs.hpp"
#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/text.hpp"
#include "engine/model_state.hpp"
#include "eval/rates.hpp"
#include "generate/settings.hpp"
#include "model/formats/scheme.hpp"
#include "ops/spec_checks.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::cli {
namespace {

models::Workload chosen_workload(const Options& options) {
  const auto count = [](std::string_view flag, std::string_view text, int least = 1) {
    const int value = parse_int(flag, text);
    ops::require_range(flag, value, least,
                       flag == "--batch" ? models::max_sequences : models::max_model_positions);
    return value;
  };
  models::Workload workload{count("--batch", options.batch.value_or("1")),
                            count("--prompt", options.prompt_tokens, options.score ? 2 : 1),
                            count("--generate", options.generated_tokens)};
  workload.cache_dtype = models::parse_cache_dtype(options.cache_dtype);
  if (options.engine) workload.engine = models::parse_engine(*options.engine);
  constexpr int most = device::megakernel::max_tokens;
  const int tokens = workload.batch * (1 + chosen_drafts(options).value_or(0));
  if (workload.engine == DecoderEngine::megakernel && !options.requests && tokens > most)
    fail("--engine: the megakernel takes a batch of up to {}, got {}", most, tokens);
  return workload;
}

models::ModelConfig random_config(const Options& options, const fs::path& folder) {
  models::ModelConfig config = models::ModelConfig::load(folder);
  if (options.format)
    config.scheme = models::parse_scheme(chosen_recipe(options).scheme_for(config), config.unused);
  config.pack_as_declared();
  return config;
}

Model model_to_time(const Options& options, const Context& gpu, const fs::path& folder,
                    const models::ModelConfig& config) {
  if (!options.random_weights) return load_model(options, folder);
  return models::random_model(
      options.arch.empty() ? Compiler{gpu} : compiler_for_older(chosen_arch(options), gpu), config);
}

std::optional<Model> drafter_to_time(const Options& options, const models::ModelConfig& config) {
  if (options.draft_model) return load_model(options, chosen_model(*options.draft_model));
  if (!options.random_drafter) return {};
  const std::string kind = lowercase(trim(*options.random_drafter));
  const auto state = std::make_shared<detail::ModelState>();
  state->drafter = {.json = kind == "mtp" ? Json{} : blaming("--drafter", [&] {
                      return models::usual_drafter(kind, config);
                    })};
  return detail::Access::make<Model>(state);
}

Status bench_scheduler(const Options& options, const fs::path& folder, const models::ModelConfig& config,
                       const models::Workload& workload) {
  const int requests = parse_int("--requests", *options.requests);
  ops::require_range("--requests", requests, 1, models::max_model_positions / workload.prompt);
  require_context(config, std::int64_t{workload.prompt} + workload.generate);
  SchedulerOptions how = chosen_scheduling(options);
  how.max_context = workload.prompt + workload.generate;
  how.drafts = chosen_drafts(options);
  how.draft_model = drafter_to_time(options, config);
  how.draft_format = options.draft_format;
  how.always_draft = options.always_draft;
  models::Settings::check(config, how, true);

  const Context gpu{options.device};
  Scheduler scheduler{model_to_time(options, gpu, folder, config), how};
  const double seconds = models::measure_load(scheduler, workload, requests);
  const double output = 1.0 * requests * workload.generate / seconds;
  const std::int64_t preemptions = scheduler.counts().set_aside;
  if (options.json) {
    fmt::print("{}\n", Json{Json::Object{{"device", gpu.device().name},
                                         {"requests", requests},
                                         {"batch", scheduler.sequences()},
                                         {"prompt", workload.prompt},
                                         {"generate", workload.generate},
                                         {"batch_invariant", how.batch_invariant},
                                         {"cache_tokens", scheduler.tokens()},
                                         {"set_aside", preemptions},
                                         {"drafts_checked", scheduler.draft_counts().checked},
                                         {"drafts_accepted", scheduler.draft_counts().accepted},
                                         {"seconds", seconds},
                                         {"output_tokens_per_second", output}}}
                           .dump(true));
    return success;
  }
  fmt::print("{}: {} requests of {} tokens in and {} out, up to {} at once in a cache of {}\n",
             gpu.device().name, requests, workload.prompt, workload.generate, scheduler.sequences(),
             scheduler.tokens());
  fmt::print("  output  {:>10.1f} tokens/s, in {:.2f} s; {} preemptions\n", output, seconds, preemptions);
  return success;
}

}  // namespace

Status bench_model(const Options& options) {
  const models::Workload workload = chosen_workload(options);
  const int drafts = chosen_drafts(options).value_or(0);
  const fs::path folder = chosen_model(options.model);
  const auto config =
      options.random_weights ? random_config(options, folder) : models::Checkpoint{folder}.config();
  if (options.requests) return bench_scheduler(options, folder, config, workload);
  require_context(config, std::int64_t{workload.prompt} + workload.generate + 1 + drafts);

  const models::TimedDrafter drafter{drafter_to_time(options, config), options.draft_format};
  const Context gpu{options.device};
  const Model model = model_to_time(options, gpu, folder, config);
  const std::size_t weight_bytes = gpu.pool().used_bytes();
  const models::Rates rates = models::measure_rates(model, workload);
  const double scoring = options.score ? models::measure_scoring_rate(model, workload.prompt) : 0;
  const double checking =
      drafts > 0 ? models::measure_rates(model, workload, drafts).decode / workload.batch : 0;
  const double cycle =
      drafter.model ? 1e3 * workload.batch / models::measure_rates(model, workload, drafts, drafter).decode
                    : 0;

  if (options.json) {
    Json::Object result{{"device", gpu.device().name},
                        {"engine", to_string(rates.engine)},
                        {"batch", workload.batch},
                        {"prompt", workload.prompt},
                        {"generate", workload.generate},
                        {"cache_dtype", to_string(workload.cache_dtype)},
                        {"weight_bytes", weight_bytes},
                        {"prefill_tokens_per_second", rates.prefill},
                        {"decode_tokens_per_second", rates.decode}};
    if (options.score) result.emplace_back("score_tokens_per_second", scoring);
    if (drafts > 0) result.emplace_back("checks_per_second", checking);
    if (drafter.model) result.emplace_back("cycle_milliseconds", cycle);
    fmt::print("{}\n", Json{result}.dump(true));
    return success;
  }
  fmt::print("{}, engine {}: a batch of {}, with {} tokens of prompt and {} steps\n", gpu.device().name,
             to_string(rates.engine), workload.batch, workload.prompt, workload.generate);
  fmt::print("  prefill {:>10.0f} tokens/s\n  decode  {:>10.1f} tokens/s, {:.3f} ms a step\n", rates.prefill,
             rates.decode, 1e3 * workload.batch / rates.decode);
  if (options.score) fmt::print("  score   {:>10.0f} tokens/s\n", scoring);
  if (drafts > 0)
    fmt::print("  checking {} drafts costs {:.2f} steps\n", drafts, rates.decode / workload.batch / checking);
  if (drafter.model) fmt::print("  a cycle of drafting and checking takes {:.3f} ms\n", cycle);
  return success;
}

}  // namespace kjit::cli
