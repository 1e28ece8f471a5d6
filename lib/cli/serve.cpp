#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "models/checkpoint.hpp"
#include "ops/spec_checks.hpp"
#include "serving/settings.hpp"

namespace kjit::cli {
namespace {

std::optional<std::string> chosen_key(const Options& options) {
  const char* variable = std::getenv("KJIT_API_KEY");
  if (!options.api_key && variable == nullptr) return {};
  std::string key = options.api_key ? *options.api_key : variable;
  // An empty one is most likely a script's mistake, which would leave the server open.
  if (key.empty() || !std::ranges::all_of(key, [](char letter) { return letter > ' ' && letter <= '~'; }))
    fail("{}: expected printable ASCII with no spaces, and some of it",
         options.api_key ? "--api-key" : "KJIT_API_KEY");
  return key;
}

}  // namespace

Status serve(const Options& options) {
  if (options.language == nullptr)
    fail<Unavailable>("serve needs the kjit command of the Python package: pip install '.[serve]'");
  ServerSettings server{.name = options.name.value_or(options.model),
                        .host = options.host,
                        .port = parse_int("--port", options.port),
                        .api_key = chosen_key(options),
                        .max_queue = parse_int("--max-queue", options.max_queue),
                        .allow_special_tokens = options.allow_special_tokens,
                        .report_cached_tokens = options.report_cached_tokens,
                        .split = options.ranks.has_value()};
  ops::require_range("--port", server.port, 0, 65535);
  ops::require_range("--max-queue", server.max_queue, 0, 1 << 20);
  const SchedulerOptions how = chosen_scheduling(options);
  server.folder = chosen_model(options, options.model);
  const models::ModelConfig config = models::Checkpoint{server.folder}.config();
  serving::Settings::check(config, how, !options.cpu);
  server.vocabulary = config.vocabulary;
  server.end_tokens = config.end_tokens;

  if (options.follows()) {
    const Model model = load_model(options, server.folder);
    // torchrun signals every rank, and the first needs the others while its requests end.
    for (const int ending : {SIGTERM, SIGINT, SIGPIPE}) std::signal(ending, SIG_IGN);
    Scheduler::follow(model, how);
    return success;
  }
  server.load = [options, how, folder = server.folder] {
    if (options.cpu || options.ranks) return Scheduler{load_model(options, folder), how};
    const ProgressLine line{options};
    SchedulerOptions heard = how;
    heard.progress = line.hearer();
    return Scheduler::load(Compiler{Context{options.device}}, folder, heard);
  };
  options.language->serve(server);
  return success;
}

}  // namespace kjit::cli
