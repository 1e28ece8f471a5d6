#include <algorithm>
#include <cctype>
#include <utility>

#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "generate/task.hpp"
#include "model/config.hpp"
#include "model/generation.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::cli {
namespace {

std::vector<int> parse_tokens(const std::vector<std::string>& lists) {
  std::string all = join(lists, ",");
  std::ranges::replace_if(
      all, [](unsigned char letter) { return std::isspace(letter) != 0 || letter == '[' || letter == ']'; },
      ',');
  std::vector<int> tokens;
  for (const std::string_view piece : split(all, ',')) tokens.push_back(parse_int("--tokens", piece));
  return tokens;
}

}  // namespace

GenerateOptions chosen_draws(const Options& options, std::optional<int> end_token) {
  const auto config = models::ModelConfig::load(options.model);
  const auto theirs = models::SamplingDefaults::load(options.model);
  GenerateOptions how{.max_tokens = parse_int("--max-tokens", options.max_tokens),
                      .seed = blaming("--seed", [&] { return parse_count(options.seed); }),
                      .end_tokens = config.end_tokens};
  ops::require_range("--max-tokens", how.max_tokens, 1, INT32_MAX);
  if (end_token) how.end_tokens->push_back(*end_token);
  if (options.ignore_end) how.end_tokens->clear();

  models::SamplingOptions chosen = options.sampling;
  if (options.do_sample) chosen.merge(theirs.as_transformers());
  Request request;
  models::apply_options(chosen, how);
  models::apply_options(chosen, request);
  const bool is_greedy = models::Task{request, config}.draw.inverse_temperature == 0;  // which checks them

  std::vector<std::string> unused;
  for (const auto& [name, value] : theirs.do_sample ? theirs.as_transformers() : theirs.options) {
    const bool matters =
        name.ends_with("penalty") || (theirs.do_sample && !(is_greedy && chosen.contains("temperature")));
    if (matters && !chosen.contains(name)) unused.push_back(fmt::format("{} {}", name, value));
  }
  if (!unused.empty())
    log::warn("generation_config.json draws with {}; give --do-sample to use those", join(unused));
  if (!chosen.contains("temperature") &&
      std::ranges::any_of(chosen, [](const auto& each) { return !each.first.ends_with("penalty"); }))
    log::warn("the options that cut a draw down do nothing without --temperature or --do-sample");
  if (!theirs.unserved.empty())
    log::warn("these settings of generation_config.json are not applied: {}", quote(join(theirs.unserved)));
  return how;
}

std::optional<int> chosen_context(const Options& options) {
  if (!options.max_context) return {};
  const int tokens = parse_int("--max-context", *options.max_context);
  ops::require_range("--max-context", tokens, 2, models::ModelConfig::load(options.model).max_positions,
                     "the model's max_position_embeddings");
  return tokens;
}

Status generate(const Options& options) {
  if (options.prompt) need_python("--prompt");
  if (options.tokens.empty()) fail("give --prompt or --tokens; a chat needs the Python package's command");
  const char* comma = "";
  continue_prompt(options, parse_tokens(options.tokens), {}, [&](std::optional<int> token) {
    return token ? fmt::format("{}{}", std::exchange(comma, ","), *token) : "";
  });
  return success;
}

void continue_prompt(const Options& options, const std::vector<int>& prompt, std::optional<int> end_token,
                     const std::function<std::string(std::optional<int>)>& text_of) {
  const Stopwatch since_start;
  if (options.trace && options.trace->empty()) fail("--trace needs a file's name");
  const fs::path folder = chosen_model(options.model);
  const auto config = models::ModelConfig::load(folder);
  config.require_tokens(prompt);
  GenerateOptions how = chosen_draws(options, end_token);

  // By default it stops where the context ends.
  const std::optional<int> context = chosen_context(options);
  const std::int64_t other_tokens = std::ssize(prompt) + (options.trace ? 1 : 0);
  if (const auto room = context.value_or(config.max_positions) - other_tokens;
      room > 0 && options.max_tokens == Options{}.max_tokens)
    how.max_tokens = static_cast<int>(std::min<std::int64_t>(how.max_tokens, room));
  const std::int64_t needed = other_tokens + how.max_tokens;
  if (context && needed > *context)
    fail("the context would be full: {} tokens are needed, and --max-context is {}", needed, *context);
  Decoder decoder = load_decoder(options, folder, context ? *context : needed);
  if (options.trace) {
    if (decoder.engine() != DecoderEngine::megakernel)
      fail("--trace needs the megakernel, and the engine is {}", to_string(decoder.engine()));
    make_directories(fs::absolute(*options.trace).parent_path());
  }

  const double loaded = since_start.microseconds();
  std::vector<double> times;
  how.on_token = [&](int token) {
    times.push_back(since_start.microseconds());
    show(text_of(token));
    return true;
  };
  const int last = decoder.generate(prompt, how).back();
  show(text_of({}) + '\n');
  if (options.follows()) return;

  const auto rate = [](std::size_t tokens, double microseconds) {
    return static_cast<double>(tokens) / microseconds * 1e6;
  };
  fmt::print(stderr, "loaded in {:.2f} s; {} prompt tokens at {:.0f} tokens/s; {} generated{}; engine: {}\n",
             loaded / 1e6, prompt.size(), rate(prompt.size(), times[0] - loaded), times.size(),
             times.size() > 1
                 ? fmt::format(" at {:.1f} tokens/s", rate(times.size() - 1, times.back() - times[0]))
                 : "",
             to_string(decoder.engine()));
  if (const auto [checked, accepted] = decoder.draft_counts();
      checked > 0 || options.drafts || options.draft_model)
    fmt::print(stderr, "{} of {} drafts were accepted\n", accepted, checked);
  if (options.trace) write_file_atomically(*options.trace, decoder.trace_step(last));
}

}  // namespace kjit::cli
